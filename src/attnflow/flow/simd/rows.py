"""Small operations on padded arrays, for use in kernels."""

from typing import Any

from numpy import uint64

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd.vectors import LANES, load, maximum, minimum, splat, store, total, vector


@kernel
def padded(count: int) -> int:
    """Rounded up to whole vectors."""
    return -(-count // LANES) * LANES


@kernel
def clear(array: Floats | Ints) -> None:
    """`array[:] = 0`, which takes Numba far longer to compile."""
    for index in range(array.size):
        array.flat[index] = 0


@kernel
def row_sum(row: Floats) -> float:
    lanes = splat(0.0)
    for j in range(0, len(row), LANES):
        lanes += load(row, j)
    return float(total(lanes))


@kernel
def load_column(matrix: Floats, i: int, j: int) -> Any:
    """`matrix[i : i + LANES, j]`. Unsigned indices spare Numba the test for negative ones."""
    a, b, c, d, column = uint64(i), uint64(i + 1), uint64(i + 2), uint64(i + 3), uint64(j)
    return vector(matrix[a, column], matrix[b, column], matrix[c, column], matrix[d, column])


@kernel
def add_to(array: Floats, start: int, lanes: Any) -> None:
    store(array, start, load(array, start) + lanes)


@kernel
def size_of(lanes: Any) -> Any:
    return maximum(lanes, 0.0 - lanes)


@kernel
def clip(lanes: Any) -> Any:
    """To the range from 0 to 1."""
    return minimum(maximum(lanes, 0.0), 1.0)
