"""The panel that lists each sentence of an answer, with a bar for each of its sources."""

from typing import NamedTuple, Self

from matplotlib.figure import SubFigure
from matplotlib.patches import Rectangle

from attnflow.figures.citations import EFFECT, NO_CHECK, quoted
from attnflow.figures.plots.fitting import DRAWN_IN_POINTS
from attnflow.figures.svg.elements import FAINT, FOR
from attnflow.figures.svg.lettering import wrapped
from attnflow.flow.sentence import SentenceFlows

_MOST_SENTENCES = 12
_LINE, _SIZE, _LEFT, _BAR = 15, 10, 30, 70  # In points.


class _Line(NamedTuple):
    text: str
    kind: str  # answer, source or note
    share: float = 0


class CitationPanel(NamedTuple):
    lines: list[_Line]
    width: float  # In inches.

    @classmethod
    def of(cls, analysis: SentenceFlows, index: int, inches: float) -> Self:
        citations, lines = analysis.citations(head=analysis.heads[index]), []
        for n, citation in enumerate(citations[:_MOST_SENTENCES]):
            lines.append(_Line(f"{n}. {quoted(citation.text)}", "answer"))
            lines.append(_Line(citation.describe_chances(), "note"))
            lines += [
                _Line(f"{each.share:.0%} [{each.span}] {quoted(each.text)}", "source", each.share)
                for each in citation.sources
            ]
            lines.append(_Line("", "note"))
        if len(citations) > _MOST_SENTENCES:
            lines.append(
                _Line(f"The first {_MOST_SENTENCES} of {len(citations)} sentences.", "note")
            )
        lines.append(_Line(f"{EFFECT} {NO_CHECK}", "note"))
        letters = max(int((72 * inches - _LEFT - _BAR) / (0.6 * _SIZE)), 10)
        parts = [
            line._replace(text=text.strip(), share=0 if n else line.share)
            for line in lines
            for n, text in enumerate(wrapped(line.text, letters))
        ]
        return cls(parts, inches)

    @property
    def texts(self) -> list[str]:
        return [line.text for line in self.lines]

    def translate(self, table: dict[int, str]) -> Self:
        return self._replace(lines=[x._replace(text=x.text.translate(table)) for x in self.lines])

    @property
    def inches(self) -> float:
        return (len(self.lines) + 1) * _LINE / 72

    def draw(self, panel: SubFigure) -> None:
        axes = panel.add_axes((0, 0, 1, 1), xlim=(0, 72 * self.width), ylim=(72 * self.inches, 0))
        axes.set_axis_off()
        axes.set_label(DRAWN_IN_POINTS)
        for number, (text, kind, share) in enumerate(self.lines, 1):
            x, y = _LEFT + _BAR * (kind == "source"), _LINE * number
            axes.add_patch(Rectangle((x - 5, y - 9), -_BAR * share, 10, facecolor=FOR))
            weight, colour = "bold" if kind == "answer" else None, FAINT if kind == "note" else None
            axes.text(x, y, text, size=_SIZE, weight=weight, color=colour, in_layout=False)
