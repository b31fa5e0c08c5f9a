"""Small operations on padded arrays, for use in kernels."""

from attnflow.arrays import Floats, Ints
from attnflow.flow.jit import kernel
from attnflow.flow.simd import LANES, load, splat, total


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
