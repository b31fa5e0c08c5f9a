"""Small operations on padded arrays, for use in kernels."""

from typing import Any

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd.vectors import LANES, load, maximum, minimum, splat, store, total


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
def add_to(array: Floats, start: int, vector: Any) -> None:
    store(array, start, load(array, start) + vector)


@kernel
def size_of(lanes: Any) -> Any:
    return maximum(lanes, 0.0 - lanes)


@kernel
def clip(lanes: Any) -> Any:
    """To the range from 0 to 1."""
    return minimum(maximum(lanes, 0.0), 1.0)
