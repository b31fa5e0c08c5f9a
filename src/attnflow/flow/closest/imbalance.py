"""Each node's inflow less its outflow at the present potentials, and the Hessian there."""

from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.laplacian import NEGLIGIBLE, depth, heads_of, inner, tails_of, tiles_from
from attnflow.flow.jit import routine
from attnflow.flow.simd.rows import add_to, clip, size_of
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums, store_tile
from attnflow.flow.simd.vectors import load, maximum, splat, store, total, where


@routine
def measure_imbalance(state: Balance, floor: float) -> float:
    """Set each node's imbalance, and return the sum of their sizes: the error.

    This also sets the Hessian's weights, where an empty or full edge counts by a small `floor`, to
    keep nodes joined. Doing the early steps in float32 costs as much in extra steps as it saves.
    """
    system, potential, imbalance = state.system, state.potential, state.imbalance
    for n in inner(system):
        store(imbalance, n, load(state.supply, n))
    for i in tails_of(system, 0, depth(system)):
        high, sent = by_row(load(potential, i)), by_row(0.0)
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            capacity, drop = load_tile(state.free, tile), high - by_column(load(potential, j))
            flow = capacity * clip(drop)
            weight = where(drop == clip(drop), capacity, capacity * floor)
            store_tile(system.weight, tile, maximum(weight, NEGLIGIBLE))
            add_to(imbalance, j, column_sums(flow))
            sent += flow
        add_to(imbalance, i, 0.0 - row_sums(sent))
    error = splat(0.0)
    for n in inner(system):
        error += size_of(load(imbalance, n))
    return float(total(error))
