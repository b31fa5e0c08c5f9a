"""A shaded text, or a table, as a picture to download."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain

from markupsafe import Markup
from rich.cells import cell_len, chop_cells

from attnflow.core.text.unread import Part
from attnflow.figures.svg.elements import (
    FAINT,
    LETTER,
    RULE,
    box,
    line,
    picture,
    text,
    widest,
)

_WIDTH, _LINE = 720, 24
_LETTERS, _CELL_LETTERS = _WIDTH // LETTER - 2, 64


def shaded(
    text_parts: Sequence[Part], colours: Mapping[int, str], label: str, caption: str
) -> Markup:
    """`colours` are by word or span. What was not read is struck through."""
    parts, x, y = [], 4, 18
    for whole, unit, unread in text_parts:
        for letters, begins_line in _lines(whole, (_WIDTH - x) // LETTER):
            if begins_line:
                x, y = 4, y + _LINE
            width = widest([letters]) + 4
            if letters and unit is not None and unit in colours:
                parts.append(box(x, y - 14, width, 20, colours[unit]))
            if unread:
                parts.append(line(x, y - 4, x + width, y - 4, FAINT))
            parts.append(text(letters, x + width / 2, y, "middle", fill=FAINT if unread else None))
            x += width
    for words in textwrap.wrap(caption, _WIDTH // LETTER):
        parts.append(text(words, 4, y := y + _LINE, fill=FAINT))
    return picture(_WIDTH + 8, y + 12, label, parts)


def _lines(letters: str, room: int) -> Iterator[tuple[str, bool]]:
    """A text in lines, each with whether it is a new one. The first has `room` for so many letters.

    >>> [*_lines("one two\\nthree", 5)], [*_lines("long", 2)]
    ([('one', False), ('two', True), ('three', True)], [('long', True)])
    """
    for number, paragraph in enumerate(letters.split("\n")):
        shown, is_new = "", number > 0
        for word in (part for each in paragraph.split() for part in chop_cells(each, _LETTERS)):
            if cell_len(longer := f"{shown} {word}".lstrip()) <= (_LETTERS if is_new else room):
                shown = longer
                continue
            if shown:
                yield shown, is_new
            shown, is_new = word, True
        yield shown, is_new


def table(rows: Sequence[Sequence[str]], label: str) -> Markup:
    """The first row is the heading."""
    cells = [[wrapped(cell, _CELL_LETTERS) for cell in row] for row in rows]
    tops = [*accumulate((4 + 16 * max(map(len, row), default=1) for row in cells), initial=16)]
    parts, x = [], 4
    for column in zip(*cells, strict=True):
        for row, lines in enumerate(column):
            weight = None if row else "bold"
            parts += [
                text(s, x, tops[row] + 16 * n, font_weight=weight) for n, s in enumerate(lines)
            ]
        x += widest(chain.from_iterable(column)) + 20
    return picture(x, tops[-1] - 10, label, [*parts, line(0, 22, x, 22, RULE)])


def wrapped(letters: str, most: int) -> list[str]:
    """Lines that each fit the width of so many Latin letters. No letter or space is dropped."""
    lines = (
        textwrap.wrap(
            each, most, expand_tabs=False, replace_whitespace=False, drop_whitespace=False
        )
        for each in letters.split("\n")
    )
    return [
        part for each in lines for line in each or [""] for part in chop_cells(line, most) or [""]
    ]
