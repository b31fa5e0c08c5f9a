"""Where in the original each cell lies, found by sending a ruler through the model's own processor.

In the ruler, red rises from left to right, green from top to bottom, and blue is full. Whatever the
processor scales, crops, pads or tiles, each pixel of its output then tells where it came from.
"""

from typing import TYPE_CHECKING

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.images.cells import CELL, Cells

if TYPE_CHECKING:
    from PIL import Image

_SNAP = 0.004  # An edge this near the image's, as a share of its side, is that edge.


def ruler(width: int, height: int) -> "Image.Image":
    from PIL import Image

    pixels = np.full((height, width, 3), 255, np.uint8)
    pixels[..., 0], pixels[..., 1] = _ramp(width), _ramp(height)[:, None]
    return Image.fromarray(pixels)


def extents(tiles: Floats) -> Floats:
    """From the processed ruler (tile, colour, y, x) to each tile's (left, top, right, bottom), as
    shares of the original's sides. With padding, they reach past 0 and 1.
    """
    found = []
    for red, green, blue in tiles:
        (left, right), (top, bottom) = _ends(red, blue > 250), _ends(green.T, blue.T > 250)
        found.append([left, top, right, bottom])
    shares = np.array(found)
    return np.where(abs(shares - shares.round()) < _SNAP, shares.round(), shares)


def cells_of(tiles: Floats, rows: int, columns: int, size: tuple[int, int]) -> Cells:
    """Divide each of those `extents` into a grid, row by row. `size` is the original's."""
    cells = np.zeros((len(tiles), rows, columns), CELL)
    for number, (left, top, right, bottom) in enumerate(tiles):
        xs = np.linspace(left, right, columns + 1).clip(0, 1) * size[0]
        ys = np.linspace(top, bottom, rows + 1).clip(0, 1)[:, None] * size[1]
        corners = {"x0": xs[:-1], "y0": ys[:-1], "x1": xs[1:], "y1": ys[1:]}
        for name, values in corners.items():
            cells[number][name] = values.round(2)
        cells[number]["tile"] = number
    return cells.ravel()


def _ramp(length: int) -> Floats:
    return np.asarray(np.round((np.arange(length) + 0.5) * 255 / length))


def _ends(ramp: Floats, inside: Bools) -> tuple[float, float]:
    """Fit a line along the last axis. Resampling blurs the borders, so they are left out."""
    places = np.flatnonzero(inside.any(0))
    places = places[len(places) // 10 : len(places) - len(places) // 10]
    if len(places) < 2:
        return 0, 1
    across = np.flatnonzero(inside.any(1))
    shares = ramp[across[len(across) // 2], places] / 255
    slope, start = np.polyfit((places + 0.5) / ramp.shape[1], shares, 1)
    return (start, start + slope) if slope > _SNAP else (0, 1)
