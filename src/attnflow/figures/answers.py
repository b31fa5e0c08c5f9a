"""The attribution of an answer's words to its prompt's words, as text and as a heat map."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from rich.cells import cell_len

from attnflow.core.arrays import Floats
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import by_source
from attnflow.figures.charts.chart import shades_of
from attnflow.figures.images.names import word_names
from attnflow.figures.svg.elements import AGAINST, FLOW, FOR, short
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_SOURCES = 4
_LONGEST_WORD = 24
_MOST_WORDS = 120  # on an axis
_CELL = 0.2  # inches


def source_lines(analysis: SentenceFlows, index: int) -> Iterator[str]:
    """Each answer word with the prompt's words that score highest for it."""
    method, scores = _first_method(analysis, index)
    if not analysis.answer_words:
        yield "The answer has no word; --json gives its tokens' scores."
        return
    shares, template = analysis.answer_word_shares[method][index], template_name(analysis.settings)
    yield f"\nEach answer word's strongest sources in the prompt, by {method}."
    yield f"In brackets: the shares that came instead from {template} | the answer so far."
    forms = word_names(analysis.text, analysis.words, analysis.images)
    names = [f"{form}:{n}" if forms.count(form) > 1 else form for n, form in enumerate(forms)]
    written = [short(word.form, _LONGEST_WORD) for word in analysis.answer_words]
    width = max(map(cell_len, written), default=0)
    for word, row, share in zip(written, scores, shares, strict=True):
        best = [n for n in np.argsort(-row, kind="stable")[:_SOURCES] if row[n] > 0]
        sources = ", ".join(f"{names[n]} {row[n]:.2g}" for n in best) or "none speaks for it"
        sources = "part of another word's token" if np.isnan(row).all() else sources
        others = f"[{_other_shares(share)}]"
        yield printable(f"  {word}{' ' * (width - cell_len(word))}  {others} ← {sources}")
    whole = by_source(
        np.nansum(abs(analysis.answer_scores[method][index]), 0), analysis.flows.encodings[0]
    )
    yield f"Over the whole answer, {describe_shares(whole, analysis.settings)}"


def template_name(settings: Settings) -> str:
    return "the template" if settings.chat else "special tokens"


def describe_shares(shares: Floats, settings: Settings) -> str:
    prompt, template, answer = np.nan_to_num(shares)
    return (
        f"{prompt:.0%} of the scores' size is from the prompt's text, {template:.0%} from "
        f"{template_name(settings)}, and {answer:.0%} from the answer so far."
    )


def _other_shares(shares: Floats) -> str:
    """
    >>> _other_shares(np.array([0.5, 0.42, 0.08]))
    ' 42% |   8%'
    """
    return " | ".join("   -" if np.isnan(share) else f"{share:4.0%}" for share in shares[1:])


class AnswerPanel(NamedTuple):
    rows: list[str]
    columns: list[str]
    scores: Floats
    title: str
    signed: bool
    shares: Floats  # (row, source)
    template: str

    @classmethod
    def of(cls, analysis: SentenceFlows, index: int) -> Self | None:
        if not (analysis.answer_scores and analysis.answer_words and analysis.words):
            return None
        method, scores = _first_method(analysis, index)
        scores = np.nan_to_num(scores)[:_MOST_WORDS]
        scores /= np.maximum(abs(scores).max(1, keepdims=True), 1e-300)
        kept = np.sort(np.argsort(-abs(scores).max(0), kind="stable")[:_MOST_WORDS])
        title = f"Each answer word's {method} from each prompt word, relative to its row's largest"
        if len(scores) < len(analysis.answer_words):
            title += f"\nThe answer's first {_MOST_WORDS} words"
        if len(kept) < len(analysis.words):
            title += f"\nThe {_MOST_WORDS} words of the prompt that matter most, with their indices"
        rows = [short(word.form, _LONGEST_WORD) for word in analysis.answer_words[:_MOST_WORDS]]
        pruned = len(kept) < len(analysis.words)
        forms = word_names(analysis.text, analysis.words, analysis.images)
        columns = [short(forms[n], _LONGEST_WORD) + f":{n}" * pruned for n in kept]
        shares = analysis.answer_word_shares[method][index][:_MOST_WORDS]
        signed, template = SCORES[method].signed, template_name(analysis.settings)
        return cls(rows, columns, scores[:, kept], title, signed, shares, template)

    @property
    def texts(self) -> list[str]:
        return self.rows + self.columns

    def translate(self, table: dict[int, str]) -> Self:
        rows, columns = ([text.translate(table) for text in part] for part in self[:2])
        return self._replace(rows=rows, columns=columns)

    @property
    def inches(self) -> float:
        return 1.6 + 0.09 * max(13, *map(len, self.columns)) + max(1.5, self._cell * len(self.rows))

    @property
    def width(self) -> float:
        return max(14, 5 + _CELL * len(self.columns))

    def draw(self, panel: "SubFigure") -> None:
        axes = panel.subplots()
        image = axes.imshow(
            self.scores,
            cmap=shades_of(AGAINST, FOR) if self.signed else shades_of(FLOW),
            vmin=-1 if self.signed else 0,
            vmax=1,
            interpolation="nearest",
        )
        axes.set_xticks(range(len(self.columns)), self.columns, rotation=90)
        axes.set_yticks(range(len(self.rows)), self.rows)
        axes.set(xlabel="prompt", ylabel="answer")
        for axis, labels in ((axes.xaxis, self.columns), (axes.yaxis, self.rows)):
            axis.set_ticks(np.arange(len(labels)) - 0.5, minor=True)
        axes.grid(which="minor", color="#dddddd", linewidth=0.5)
        axes.tick_params(which="minor", length=0)
        inch = 1 / (self._cell * len(self.columns))
        self._draw_shares(axes.inset_axes((1 + 0.15 * inch, 0, 0.9 * inch, 1), sharey=axes))
        bar = axes.inset_axes((1 + 1.25 * inch, 0, 0.15 * inch, min(1, 8 / len(self.rows))))
        panel.colorbar(image, cax=bar)
        panel.suptitle(self.title)

    def _draw_shares(self, axes: "Axes") -> None:
        """Two columns of percentages, for the template and for the answer so far."""
        for row, column in np.ndindex(len(self.rows), 2):
            if not np.isnan(share := self.shares[row, 1 + column]):
                axes.text(column, row, f"{share:.0%}", ha="center", va="center")
        axes.set_xlim(-0.5, 1.5)
        axes.set_xticks([0, 1], [self.template.removeprefix("the "), "answer so far"], rotation=90)
        axes.tick_params(which="both", left=False, labelleft=False)
        axes.set_xlabel("row's share")

    @property
    def _cell(self) -> float:
        return float(np.clip(10.5 / max(len(self.columns), len(self.rows)), _CELL, 0.36))


def _first_method(analysis: SentenceFlows, index: int) -> tuple[str, Floats]:
    methods = analysis.answer_word_scores
    method = analysis.settings.signed_score or next(iter(methods))
    return method, methods[method][index]
