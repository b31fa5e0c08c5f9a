"""A shaded text, or a table, as a picture to download."""

import textwrap
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from attnflow.core.text.unread import Part
from attnflow.figures.svg.elements import (
    FAINT,
    LETTER,
    RULE,
    box,
    line,
    picture,
    short,
    text,
    widest,
)

_WIDTH, _LINE = 720, 24


def shaded(
    text_parts: Sequence[Part], colours: Mapping[int, str], label: str, caption: str
) -> Markup:
    """`colours` are by word or span. What was not read is struck through."""
    parts, x, y = [], 4, 18
    for letters, unit, unread in text_parts:
        shown = short(letters.strip(), 90)
        width = widest([shown]) + 4
        if x + width > _WIDTH or "\n" in letters:
            x, y = 4, y + _LINE
        if unit is not None and unit in colours:
            parts.append(box(x, y - 14, width, 20, colours[unit]))
        if unread:
            parts.append(line(x, y - 4, x + width, y - 4, FAINT))
        parts.append(text(shown, x + width / 2, y, "middle", fill=FAINT if unread else None))
        x += width
    for words in textwrap.wrap(caption, _WIDTH // LETTER):
        parts.append(text(words, 4, y := y + _LINE, fill=FAINT))
    return picture(_WIDTH + 8, y + 12, label, parts)


def table(rows: Sequence[Sequence[str]], label: str) -> Markup:
    """The first row is the heading."""
    cells = [[short(cell, 80) for cell in row] for row in rows]
    parts, x = [], 4
    for column in zip(*cells, strict=True):
        for n, cell in enumerate(column):
            parts.append(text(cell, x, 16 + 20 * n, font_weight=None if n else "bold"))
        x += widest(column) + 20
    return picture(x, 20 * len(rows) + 6, label, [*parts, line(0, 22, x, 22, RULE)])
