"""The check that every closest flow must pass."""

from attnflow.core.arrays import Floats
from attnflow.flow.jit import routine
from attnflow.flow.simd.rows import add_to, clear, row_sum, size_of
from attnflow.flow.simd.tiles import by_row, column_sums, read_tile, row_sums
from attnflow.flow.simd.vectors import LANES, load, splat, store, total

# A result may be off by this part of the cut's capacity, or of the largest capacity.
TOLERANCE_OF_CUT = 1e-6
TOLERANCE_OF_LARGEST = 1e-11


@routine
def is_proved(flow: Floats, value: float, cut: float, tolerance: float, through: Floats) -> bool:
    """Whether a flow is conserved and as large as the cut. Sets each node's throughput.

    `write_flow` gives the flow its form and keeps it within capacity, so one that passes is the
    closest maximum flow. This reads the flow alone, and trusts nothing from the solver.
    """
    n_layers, width = len(flow), through.shape[1]
    clear(through)
    leaks = splat(0.0)
    for layer in range(n_layers):
        for i in range(0, width, LANES):
            leaving = by_row(0.0)
            for j in range(0, width, LANES):
                tile = read_tile(flow[layer], i, j)
                add_to(through[layer + 1], j, column_sums(tile))
                leaving += tile
            if layer > 0:
                leaks += size_of(load(through[layer], i) - row_sums(leaving))
            store(through[layer], i, row_sums(leaving))
    leak, sent = float(total(leaks)), row_sum(through[0])
    return leak <= tolerance and abs(sent - cut) <= tolerance and abs(value - cut) <= tolerance
