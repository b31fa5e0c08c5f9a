"""An image with a map laid over it. Every figure of an image shows these same pixels."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from attnflow.core.arrays import Floats, Ints
from attnflow.core.images.cells import Cells, corners
from attnflow.core.images.picture import Picture
from attnflow.core.options.settings import Settings
from attnflow.errors import SentenceError
from attnflow.figures.svg.elements import AGAINST, FLOW, FOR, INK, LIT

_MOST_OPAQUE = 0.85
_DEEPEST_SHARE = 0.02  # Of the area of a map that explains nothing.
PLAIN_KEY = f"Purple marks scores above the median, and is deepest in the top {_DEEPEST_SHARE:.0%}."
UNSEEN_KEY, SINK_KEY = "The model did not see what is hatched.", "A crossed cell is a sink."


class ImageMap(NamedTuple):
    """The images of one sentence, and a score for each of their cells."""

    pictures: Sequence[Picture]
    cells: Cells
    scores: Floats | None = None  # None leaves the images as they are.
    explains: bool = True  # Whether the scores are for and against a prediction.
    sinks: Collection[int] = ()  # These two are numbers of cells.
    chosen: Collection[int] = ()

    def key(self) -> str:
        """How to read it."""
        if self.scores is None:
            return ""
        notes = [self._colour_key(self.scores)]
        if self.cells["tile"].any():
            notes.append("Overlapping tiles add up, by area.")
        if self.sinks:
            notes.append(SINK_KEY)
        if self.is_cropped:
            notes.append(UNSEEN_KEY)
        return " ".join(notes)

    @property
    def largest(self) -> float:
        """The largest score in size, of either sign."""
        assert self.scores is not None
        return float(abs(np.nan_to_num(self.scores)).max())

    @property
    def is_cropped(self) -> bool:
        for number, picture in enumerate(self.pictures):
            boxes = corners(self.cells[self.cells["image"] == number])
            seen = boxes[:, 2:].max(0) - boxes[:, :2].min(0)
            if (seen < np.array([picture.width, picture.height]) - 1).any():
                return True
        return False

    def draw(self, number: int, longest: int) -> Image.Image:
        """One image, with its longer side so many pixels. A missing file gives a grey ground."""
        picture = self.pictures[number]
        size, boxes = self._scaled(number, longest)
        try:
            photo, is_there = picture.pixels(longest).resize(size, Image.Resampling.LANCZOS), True
        except SentenceError:
            photo, is_there = Image.new("RGB", size, "#999999"), False
        if self.scores is not None:
            photo = self._shaded(photo, self._depths(number, longest))
        pen = ImageDraw.Draw(photo)
        for cell in np.flatnonzero(self.cells["image"] == number).tolist():
            x0, y0, x1, y1 = boxes[cell].tolist()
            if cell in self.sinks:
                x, y, arm = (x0 + x1) / 2, (y0 + y1) / 2, min(x1 - x0, y1 - y0) / 4
                pen.line([(x - arm, y - arm), (x + arm, y + arm)], INK)
                pen.line([(x - arm, y + arm), (x + arm, y - arm)], INK)
            if cell in self.chosen:
                pen.rectangle((x0, y0, x1, y1), outline=LIT, width=3)
        if not is_there:
            notice = "The file is gone,\nor has changed."
            pen.rectangle(pen.textbbox((4, 4), notice, font_size=14), "white", "white", 4)
            pen.text((4, 4), notice, "black", font_size=14)
        return photo

    def _colour_key(self, scores: Floats) -> str:
        lowest = float(np.nan_to_num(scores).min())
        if self.explains:
            against = ", and blue against" if lowest < 0 else ""
            return (
                f"Orange speaks for the output{against}; the colour deepens from 0 to "
                f"{self.largest:.3g}."
            )
        if lowest == self.largest:
            return f"Every cell has the score {lowest:.3g}."
        return f"{PLAIN_KEY} The scores range from {lowest:.3g} to {self.largest:.3g}."

    def _scaled(self, number: int, longest: int) -> tuple[tuple[int, int], Ints]:
        """One image's size as it is drawn, and the cells' corners at that scale."""
        picture = self.pictures[number]
        scale = longest / max(picture.width, picture.height)
        size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
        return size, np.round(corners(self.cells) * scale).astype(int)

    def _depths(self, number: int, longest: int) -> Floats:
        """(row, column): how deep each pixel's colour is, from -1 to 1. NaN where it is unseen.

        Plain attention gives every cell some flow, and a few cells far more. On a scale from 0 to
        the largest, nearly all would have one tint.
        """
        assert self.scores is not None
        if self.explains:
            deepest = abs(self._density()).max() or 1
            return np.asarray(np.clip(self._heat(number, longest) / deepest, -1, 1))
        heats = [self._heat(n, longest) for n in range(len(self.pictures))]
        seen = np.concatenate([heat[~np.isnan(heat)] for heat in heats])
        if not seen.size or np.ptp(self.scores) == 0:
            return 0 * heats[number]
        median = np.median(seen)
        above = seen[seen > median]  # Twice the share of this half is that share of the whole.
        reach = np.quantile(above, 1 - 2 * _DEEPEST_SHARE) - median if above.size else 1
        return np.asarray(np.clip((heats[number] - median) / reach, 0, 1))

    def _heat(self, number: int, longest: int) -> Floats:
        """(row, column): the sum over the cells that hold each pixel. NaN where none does."""
        size, boxes = self._scaled(number, longest)
        heat, own = np.full(size[::-1], np.nan), self.cells["image"] == number
        for (x0, y0, x1, y1), value in zip(boxes[own], self._density()[own], strict=True):
            heat[y0:y1, x0:x1] = np.nan_to_num(heat[y0:y1, x0:x1]) + value
        return heat

    def _shaded(self, photo: Image.Image, depths: Floats) -> Image.Image:
        """The photo is grey, so that each colour has one meaning."""
        unseen, depths = np.isnan(depths), np.nan_to_num(depths)[..., None]
        opacity = _MOST_OPAQUE * abs(depths)
        positive, negative = map(ImageColor.getrgb, (FOR if self.explains else FLOW, AGAINST))
        grey = 60 + 0.65 * np.asarray(photo.convert("L"))[..., None]
        pixels = (1 - opacity) * grey + opacity * np.where(depths > 0, positive, negative)
        pixels[unseen] *= 0.5
        pixels[unseen & (np.indices(unseen.shape).sum(0) % 8 < 2)] = 30
        return Image.fromarray(pixels.astype(np.uint8))

    def _density(self) -> Floats:
        """A score is spread over its cell. A cell that the image's edge cuts counts as whole."""
        assert self.scores is not None
        cells, sizes = self.cells, np.array([each.width * each.height for each in self.pictures])
        shares = (cells["x1"] - cells["x0"]) * (cells["y1"] - cells["y0"]) / sizes[cells["image"]]
        _, tiles = np.unique(cells[["image", "tile"]], return_inverse=True)
        np.maximum.at(whole := np.zeros(len(cells)), tiles, shares)
        return np.asarray(np.nan_to_num(self.scores) / np.maximum(whole[tiles], 1e-12))


def usual_method(settings: Settings) -> str:
    """The score that a run's images are shaded by."""
    if settings.of_patches:
        return "saliency" if "saliency" in settings.scores else "cut-share"
    return "saliency" if settings.weighting.explains else "mean-attention"
