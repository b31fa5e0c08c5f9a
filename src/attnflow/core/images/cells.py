"""Cells: the rectangles of an image that a model reads as one token each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnflow.core.arrays import Floats

CORNERS = ("x0", "y0", "x1", "y1")  # In the pixels of the upright original.
# A model may read an image as several tiles, which may overlap. `position` is the cell's token.
CELL = np.dtype(
    [("image", int), ("tile", int), ("position", int), *((name, float) for name in CORNERS)]
)
Cells = NDArray[np.void]
NO_CELLS: Cells = np.zeros(0, CELL)
IMAGE_WORD = "<image>"  # An image's form among the words. Users may also type it, to place one.


class CellMap(NamedTuple):
    """A score for each cell of a prompt's images. It is computed beside the model."""

    method: str
    whole: Floats  # (cell,)
    steps: Floats | None = None  # (token of the answer, cell)


def corners(cells: Cells) -> Floats:
    """(cell, corner)"""
    return np.stack([cells[name] for name in CORNERS], -1)


def describe_cell(cell: np.void) -> str:
    return "x {:.0f}-{:.0f}, y {:.0f}-{:.0f}".format(*(cell[n] for n in ("x0", "x1", "y0", "y1")))
