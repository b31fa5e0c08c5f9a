"""A shaded text, or a table, as a picture to download."""

import textwrap
from collections.abc import Sequence

from markupsafe import Markup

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


def shaded(pieces: Sequence[tuple[str, str | None]], label: str, caption: str) -> Markup:
    """Each piece is its letters, and any colour."""
    parts, x, y = [], 4, 18
    for letters, colour in pieces:
        shown = short(letters.strip(), 90)
        width = widest([shown]) + 4
        if x + width > _WIDTH or "\n" in letters:
            x, y = 4, y + _LINE
        if colour:
            parts.append(box(x, y - 14, width, 20, colour))
        parts.append(text(shown, x + width / 2, y, "middle"))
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
