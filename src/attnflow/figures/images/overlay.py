"""An image with a map laid over it. Every figure of an image shows these same pixels."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from attnflow.core.arrays import Floats
from attnflow.core.images.cells import Cells, corners
from attnflow.core.images.picture import Picture
from attnflow.core.options.settings import Settings
from attnflow.errors import SentenceError
from attnflow.figures.svg.elements import AGAINST, FLOW, FOR, INK, LIT

_MOST_OPAQUE = 0.85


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
        colours = "Purple shows the score"
        if self.explains:
            colours = "Orange speaks for it" + ", and blue against" * bool((self.scores < 0).any())
        notes = [f"{colours}; the largest is {np.nanmax(abs(self.scores), initial=0):.3g}."]
        notes += ["Overlapping tiles add up, by area."] * bool(self.cells["tile"].any())
        notes += ["A crossed cell is a sink."] * bool(self.sinks)
        if any(self._is_cropped(number) for number in range(len(self.pictures))):
            notes.append("The model did not see what is hatched.")
        return " ".join(notes)

    def draw(self, number: int, longest: int) -> Image.Image:
        """One image, with its longer side so many pixels. A missing file gives a grey ground."""
        picture = self.pictures[number]
        scale = longest / max(picture.width, picture.height)
        size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
        try:
            photo, is_there = picture.pixels(longest).resize(size, Image.Resampling.LANCZOS), True
        except SentenceError:
            photo, is_there = Image.new("RGB", size, "#999999"), False
        boxes = np.round(corners(self.cells) * scale).astype(int)
        if self.scores is not None:
            photo = self._shaded(photo, boxes, number)
        pen = ImageDraw.Draw(photo)
        for cell in np.flatnonzero(self.cells["image"] == number).tolist():
            x0, y0, x1, y1 = boxes[cell].tolist()
            if cell in self.sinks:
                pen.line([(x0, y0), (x1, y1), (x1, y0), (x0, y1), (x0, y0), (x1, y0)], INK)
                pen.line([(x0, y1), (x1, y1)], INK)
            if cell in self.chosen:
                pen.rectangle((x0, y0, x1, y1), outline=LIT, width=3)
        if not is_there:
            notice = "The file is gone,\nor has changed."
            pen.rectangle(pen.textbbox((4, 4), notice, font_size=14), "white", "white", 4)
            pen.text((4, 4), notice, "black", font_size=14)
        return photo

    def _shaded(self, photo: Image.Image, boxes: Floats, number: int) -> Image.Image:
        """The photo is grey, so that each colour has one meaning."""
        heat = np.full(photo.size[::-1], np.nan)
        density, own = self._density(), self.cells["image"] == number
        for (x0, y0, x1, y1), value in zip(boxes[own], density[own], strict=True):
            heat[y0:y1, x0:x1] = np.nan_to_num(heat[y0:y1, x0:x1]) + value
        unseen, heat = np.isnan(heat), np.nan_to_num(heat)[..., None]
        opacity = _MOST_OPAQUE * np.minimum(abs(heat) / (abs(density).max() or 1), 1)
        positive, negative = map(ImageColor.getrgb, (FOR if self.explains else FLOW, AGAINST))
        grey = 60 + 0.65 * np.asarray(photo.convert("L"))[..., None]
        pixels = (1 - opacity) * grey + opacity * np.where(heat > 0, positive, negative)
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

    def _is_cropped(self, number: int) -> bool:
        boxes, picture = corners(self.cells[self.cells["image"] == number]), self.pictures[number]
        seen = boxes[:, 2:].max(0) - boxes[:, :2].min(0)
        return bool((seen < np.array([picture.width, picture.height]) - 1).any())


def usual_method(settings: Settings) -> str:
    """The score that a run's images are shaded by."""
    if settings.of_patches:
        return "saliency" if "saliency" in settings.scores else "cut-share"
    return "saliency" if settings.weighting.explains else "mean-attention"
