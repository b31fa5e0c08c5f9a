"""SVG's elements. All text is escaped here."""

from collections.abc import Iterable
from contextvars import ContextVar
from html import escape
from typing import Any

from markupsafe import Markup
from rich.cells import cell_len

from attnflow.helpers.text import printable

# Each colour has one meaning, in every picture.
FLOW, CUT, LIT = "#6b4fa8", "#d1392b", "#00806b"  # LIT is for the paths that the user chose.
# Of positive and of negative numbers. They differ in every common kind of colour blindness, and
# black reads on both.
FOR, AGAINST = "#f18f01", "#56a0e6"
ATTENTION = "#7b8794"
INK, FAINT, RULE = "#1d232a", "#5b6570", "#dde1e6"
LETTER = 7  # A generous width for one letter, at the font size of 12.
WHOLE_LABELS = ContextVar("whole_labels", default=False)  # A file has no tips to show the rest.
NOT_IN_XML = {0xFFFE: "\ufffd", 0xFFFF: "\ufffd"}


def element(name: str, *children: str, tip: str = "", **attributes: Any) -> str:
    """`children` are elements. An attribute's `_` is written as `-`, and None leaves it out."""
    listed = "".join(
        f' {key.replace("_", "-")}="{escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{listed}>{tip and f'<title>{escaped(tip)}</title>'}{''.join(children)}</{name}>"


def text(words: str, x: float, y: float, anchor: str | None = None, **attributes: Any) -> str:
    return element("text", escaped(words), x=x, y=y, text_anchor=anchor, **attributes)


def line(x1: float, y1: float, x2: float, y2: float, colour: str, **attributes: Any) -> str:
    return element("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, **attributes)


def box(x: float, y: float, width: float, height: float, fill: str, tip: str = "") -> str:
    return element("rect", x=x, y=y, width=width, height=height, fill=fill, tip=tip)


def link(address: str | None, *children: str, tip: str = "", tabbed: bool = True) -> str:
    """Pass `tabbed=False` where a picture has hundreds. The keyboard then uses a table or form."""
    if not address:
        return element("g", *children, tip=tip)
    return element("a", *children, tip=tip, href=address, tabindex=None if tabbed else -1)


def picture(width: float, height: float, label: str, parts: Iterable[str]) -> Markup:
    size: Any = {"width": round(width), "height": round(height)}
    return Markup(
        element(
            "svg",
            *parts,
            **size,
            viewBox="0 0 {width} {height}".format(**size),
            xmlns="http://www.w3.org/2000/svg",
            role="group",
            aria_label=label,
            font_family="sans-serif",
            font_size=12,
            fill=INK,
            style="background: white",
        )
    )


def tint(colour: str, depth: float) -> str:
    """
    >>> tint(FLOW, 0), tint(FLOW, 1)
    ('#ffffff', '#6b4fa8')
    """
    return "#" + bytes(round(255 - (255 - c) * depth) for c in bytes.fromhex(colour[1:])).hex()


def short(words: str, most: int = 18) -> str:
    shown = printable(words)
    return shown if len(shown) <= most or WHOLE_LABELS.get() else shown[: most - 1] + "…"


def widest(labels: Iterable[str]) -> int:
    return LETTER * max(map(cell_len, labels), default=0)


def escaped(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:.5g}"
    return escape(printable(str(value)).translate(NOT_IN_XML))
