"""The kinds of array in signatures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def read_only(array: Floats) -> Floats:
    """A contiguous view that cannot be written. Numba would compile each other kind apart."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
