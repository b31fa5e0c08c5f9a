"""The top of an explanation's picture: the shaded text, with the prediction and route beside it."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple, Self

from matplotlib.figure import SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from attnflow.figures.explanation import (
    UNREAD,
    Piece,
    particulars,
    route_lines,
    shaded_text,
    sides,
    verdict,
)
from attnflow.figures.plots.fitting import DRAWN_IN_POINTS
from attnflow.figures.svg.elements import short
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

# In points. In a narrower figure, the notes stand below the text.
_BESIDE, _TEXT_WIDTH, _LINE, _SIZE, _PAD = 14 * 72, 560, 22, 12, 2
_LONGEST_WORD, _NOTE_LETTERS = 40, 72
_LONGEST_TEXT, _LEAST_DEPTH = 4000, 0.1


class ShadedPanel(NamedTuple):
    pieces: list[Piece]
    keys: list[Piece]
    notes: list[str]
    width: float  # of the figure

    @classmethod
    def of(cls, analysis: SentenceFlows, index: int, inches: float) -> Self | None:
        if not (pieces := shaded_text(analysis, index)):
            return None
        largest = max(abs(piece.score or 0) for piece in pieces)
        keys = [
            Piece(f"{side} (deepest: {sign * largest:+.2g})", sign, 1)
            for side, sign in zip(sides(analysis), (1, -1), strict=True)
        ]
        routes = [f"{share:.0%}   {line}" for share, line in route_lines(analysis, index)]
        notes = [textwrap.shorten(verdict(analysis), 400), *particulars(analysis)]
        notes += ["The route, with ─layer→ of each move:"] * bool(routes)
        is_long = len(analysis.text) > _LONGEST_TEXT
        return cls(
            [
                word._replace(text=_short(word.text))
                for piece in pieces
                for word in _words(piece, is_long)
            ],
            [key._replace(text=_short(key.text)) for key in keys],
            [
                part
                for line in notes + routes
                for part in textwrap.wrap(printable(line), min(_NOTE_LETTERS, int(11 * inches)))
            ],
            72 * inches,
        )

    @property
    def texts(self) -> list[str]:
        return [piece.text for piece in self.pieces + self.keys] + self.notes

    def translate(self, table: dict[int, str]) -> Self:
        pieces, keys = (
            [piece._replace(text=piece.text.translate(table)) for piece in part]
            for part in self[:2]
        )
        return type(self)(pieces, keys, [note.translate(table) for note in self.notes], self.width)

    @property
    def inches(self) -> float:
        return max(self._text_height, self._notes_corner[1] + 15 * len(self.notes)) / 72

    @property
    def _text_height(self) -> float:
        *_, (_, _, last, _) = self._placed()
        return (last + 2) * _LINE

    @property
    def _notes_corner(self) -> tuple[float, float]:
        return (_TEXT_WIDTH + 50, _LINE) if self.width >= _BESIDE else (30, self._text_height)

    def draw(self, panel: SubFigure) -> None:
        axes = panel.add_axes(
            (0, 0, 1, 1), xlim=(0, 72 * panel.figure.get_figwidth()), ylim=(72 * self.inches, 0)
        )
        axes.set_axis_off()
        axes.set_label(DRAWN_IN_POINTS)
        for piece, left, line, width in self._placed():
            x, y = left + 30, (line + 1) * _LINE
            if piece.score is not None:
                axes.add_patch(Rectangle((x, y - 14), width, 19, facecolor=piece.colour))
            if piece.unread:
                axes.plot([x, x + width], [y - 4, y - 4], color=UNREAD, linewidth=0.8)
            colour = UNREAD if piece.unread else "black"
            axes.text(x + _PAD, y, piece.text.strip(), size=_SIZE, color=colour, in_layout=False)
        x, y = self._notes_corner
        for number, note in enumerate(self.notes):
            axes.text(x, y + 15 * number, note, fontsize=9.5, in_layout=False)

    def _placed(self) -> Iterator[tuple[Piece, float, float, float]]:
        """Each piece with its left edge, line and width. The legend is below the text."""
        font, line = FontProperties(size=_SIZE), 0.0
        for pieces in (self.pieces, [self.keys[0], Piece(" "), self.keys[1]]):
            left = 0.0
            for piece in pieces:
                letters = piece.text.strip()
                width = text_to_path.get_text_width_height_descent(letters, font, False)[0]
                width += 2 * _PAD
                if left + width > min(_TEXT_WIDTH, self.width - 45) and letters:
                    left, line = 0, line + 1
                yield piece, left, line, width
                left += width
            line += 1.5


def _words(piece: Piece, shortens: bool) -> list[Piece]:
    """A span or an unread part is divided, so that lines can break within it. In a long text, only
    the spans that matter are whole.
    """
    if not piece.unread and (piece.score is None or (shortens and piece.depth < _LEAST_DEPTH)):
        return [piece]
    return [piece._replace(text=each) for each in re.split(r"(\s+)", piece.text) if each]


def _short(text: str) -> str:
    return short(text if text.strip() else "/" if "\n" in text else " ", _LONGEST_WORD)
