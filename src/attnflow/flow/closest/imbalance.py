"""Each node's inflow less its outflow at the present potentials, and the Hessian there."""

import numpy as np

from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.laplacian import NEGLIGIBLE, depth, heads_of, inner, tails_of, tiles_from
from attnflow.flow.jit import routine
from attnflow.flow.simd.rows import add_to, size_of
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums, store_tile
from attnflow.flow.simd.vectors import LANES, load, maximum, minimum, splat, store, total, where


@routine
def drop_implied_bounds(state: Balance) -> None:
    """Let a node's only edge in run backwards, if the node has no supply of its own.

    Once the node is balanced, that edge brings what the node sends on, which is never negative. So
    the solution is the same. But an encoder-decoder's bypass edges are wide and nearly empty, and
    each step that emptied one would take it out of the Hessian, and spoil the next.
    """
    system, edges_in = state.system, state.step
    for n in inner(system):
        store(edges_in, n, 0.0)
    for tile in range(system.firsts[system.starts[-2] // LANES]):
        present = where(load_tile(state.free, tile) > 0.0, 1.0, 0.0)
        add_to(edges_in, heads_of(system, tile), column_sums(present))
    for n in inner(system):
        implied = (load(edges_in, n) == 1.0) & (splat(0.0) >= load(state.supply, n))
        store(state.least_fill, n, where(implied, -np.inf, 0.0))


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
            fill = minimum(maximum(drop, by_column(load(state.least_fill, j))), 1.0)
            flow, weight = capacity * fill, where(drop == fill, capacity, capacity * floor)
            store_tile(system.weight, tile, maximum(weight, NEGLIGIBLE))
            add_to(imbalance, j, column_sums(flow))
            sent += flow
        add_to(imbalance, i, 0.0 - row_sums(sent))
    error = splat(0.0)
    for n in inner(system):
        error += size_of(load(imbalance, n))
    return float(total(error))
