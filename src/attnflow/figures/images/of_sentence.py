"""The maps of a sentence that was just computed: for a terminal, a plot and a notebook."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.images.cells import describe_cell
from attnflow.core.options.wording import head_name
from attnflow.figures.images.names import image_name
from attnflow.figures.images.overlay import ImageMap, usual_method
from attnflow.figures.svg.elements import short
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import count, printable

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

_TOP_CELLS, _LISTED_SINKS, _DRAWN_WORDS, _IN_A_ROW = 5, 8, 11, 4


def whole_map(analysis: SentenceFlows, index: int) -> ImageMap:
    scores = analysis.image_scores
    values = scores.get(usual_method(analysis.settings))
    sinks = np.flatnonzero(scores["sink"][index]).tolist() if "sink" in scores else []
    own = None if values is None else values[min(index, len(values) - 1)]
    return ImageMap(
        analysis.images, analysis.cells, own, analysis.settings.weighting.explains, sinks
    )


def map_name(analysis: SentenceFlows, index: int) -> str:
    """The score that `whole_map` shows, with its chain if each has a map of its own."""
    settings = analysis.settings
    if settings.of_patches and settings.chained:
        return f"{usual_method(settings)} in {head_name(settings, analysis.heads[index])}"
    return usual_method(settings)


def describe_sinks(sinks: Floats, cut_shares: Floats) -> str:
    """Both have a number for each cell."""
    if not sinks.any():
        return "No patch is a sink."
    return (
        f"Sinks are {sinks.mean():.1%} of the patches, and the keys of {sinks @ cut_shares:.1%} of "
        "the minimum cut."
    )


def image_lines(analysis: SentenceFlows, index: int) -> Iterator[str]:
    shown, method = whole_map(analysis, index), usual_method(analysis.settings)
    if shown.scores is None:
        return

    def named(cell: int) -> str:
        place = shown.cells[cell]
        if analysis.settings.of_patches:
            return f"{analysis.tokens[place['position']]} ({describe_cell(place)})"
        if len(shown.pictures) == 1:
            return describe_cell(place)
        name = image_name(analysis.text, shown.pictures[place["image"]])
        return printable(f"{name} ({describe_cell(place)})")

    title = f"The cells with most {map_name(analysis, index)}"
    yield f"\n{title}, in the image's pixels; --plot draws them all:"
    for cell in np.argsort(-shown.scores, kind="stable")[:_TOP_CELLS]:
        yield f"  {shown.scores[cell]:7.3g}  {named(cell)}"
    if "sink" in (scores := analysis.image_scores):
        listed = ", ".join(map(named, [*shown.sinks][:_LISTED_SINKS]))
        if more := max(len(shown.sinks) - _LISTED_SINKS, 0):
            listed += f", and {more} more"
        yield describe_sinks(scores["sink"][index], scores["cut-share"][index])
        if listed:
            yield f"The sinks: {listed}."
    for by_word in analysis.answer_image_scores.values():
        yield f"\nEach answer word's cell with most {method}:"
        for word, row in zip(analysis.answer_words, by_word, strict=True):
            if not np.isnan(row).all():
                yield printable(f"  {short(word.form):18} {row.max():7.3g}  {named(row.argmax())}")


class ImagePanel(NamedTuple):
    """The images with their map. With an answer, also those of the words that draw most on them."""

    maps: list[ImageMap]
    titles: list[str]
    heading: str
    width: float  # In inches.

    @classmethod
    def of(cls, analysis: SentenceFlows, index: int, inches: float) -> Self | None:
        if not analysis.images:
            return None
        whole, method = whole_map(analysis, index), map_name(analysis, index)
        maps, titles, heading = [whole], [method], whole.key()
        if whole.scores is not None:
            maps, titles = [whole._replace(scores=None, sinks=()), whole], ["", method]
        for by_word in analysis.answer_image_scores.values():
            sizes = np.nan_to_num(by_word).max(1)
            words = np.sort(np.argsort(-sizes, kind="stable")[: _DRAWN_WORDS - 1])
            titles[-1] = f"{method} for the whole answer"
            for n in words:
                maps.append(shown := whole._replace(scores=by_word[n]))
                form = short(analysis.answer_words[n].form)
                titles.append(f"“{form}” (deepest: {shown.largest:.2g})")
            heading += " Each word's map has its own scale."
            if len(words) < len(sizes):
                heading += f" These are the {count(len(words), 'word')} with the strongest cells."
        return cls(maps, titles, heading, inches)

    @property
    def texts(self) -> list[str]:
        return self.titles

    def translate(self, table: dict[int, str]) -> Self:
        return self._replace(titles=[title.translate(table) for title in self.titles])

    @property
    def inches(self) -> float:
        rows, columns = self._grid
        return 0.5 + rows * min(0.3 + 0.72 * self.width / columns, 5)

    @property
    def _grid(self) -> tuple[int, int]:
        size = len(self.maps) * len(self.maps[0].pictures)
        return -(-size // _IN_A_ROW), min(size, _IN_A_ROW)

    def draw(self, panel: "SubFigure") -> None:
        every = panel.subplots(*self._grid, squeeze=False).ravel()
        for axes in every:
            axes.set_axis_off()
        places = iter(every)
        for shown, title in zip(self.maps, self.titles, strict=True):
            for number, axes in zip(range(len(shown.pictures)), places, strict=False):
                axes.imshow(np.asarray(shown.draw(number, 1600 // self._grid[1])))
                axes.set_title(title, fontsize=9)
        panel.suptitle(self.heading, fontsize=9, wrap=True)
