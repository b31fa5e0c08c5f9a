"""What remains of the closest flow once the minimum cut is known.

The closest flow is the maximum flow that minimises `sum((capacity - flow)^2 / capacity)`. Every
maximum flow fills the edges that leave the cut's source side and leaves empty those that enter it.
On the other, free edges it is `capacity * clip(p[tail] - p[head], 0, 1)`, for node potentials `p`
that are zero on the first and last level. The task is to find potentials that balance every node.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.laplacian import Laplacian, new_laplacian
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow.cut import crossing
from attnflow.flow.simd.rows import add_to, clear, clip, inner, size_of
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums, store_tile
from attnflow.flow.simd.vectors import LANES, load, splat, store, total, where


class Balance(NamedTuple):
    """Amounts are scaled so that the flow's value is about 1."""

    free: Floats  # the capacity of the edges that do not cross the cut
    supply: Floats  # what the cut's edges bring to each node, less what they take
    potential: Floats
    imbalance: Floats  # inflow less outflow
    # Work space for the methods that move the potentials.
    step: Floats
    start: Floats
    system: Laplacian


@entry
def new_balance(weight: Floats, halt: Ints) -> Balance:
    """Work space for networks of the shape of `weight`, an edge array that it overwrites."""
    nodes = np.zeros((5, weight.shape[0] + 1, weight.shape[2]))
    free, system = np.zeros(weight.shape), new_laplacian(weight, halt)
    return Balance(free, nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], system)


@kernel
def start_from_cut(state: Balance, capacity: Floats, side: Floats, unit: float) -> None:
    """Fix the edges across the cut, and start every free edge half full."""
    n_layers, width, _ = capacity.shape
    scale = min(1 / unit, 1e300)
    clear(state.supply)
    for layer in range(n_layers):
        for i in range(0, width, LANES):
            sent = by_row(0.0)
            for j in range(0, width, LANES):
                amount, way = load_tile(capacity[layer], i, j) * scale, crossing(side, layer, i, j)
                store_tile(state.free[layer], i, j, where(way == 0.0, amount, 0.0))
                full = where(way > 0.0, amount, 0.0)
                add_to(state.supply[layer + 1], j, column_sums(full))
                sent += full
            add_to(state.supply[layer], i, 0.0 - row_sums(sent))
            height = (1.0 - load(side[layer], i)) * n_layers - layer
            store(state.potential[layer], i, height * 0.5)


@kernel
def measure_imbalance(state: Balance) -> float:
    """Set each node's imbalance at the present potentials, and return the sum of their sizes."""
    n_layers, width, _ = state.free.shape
    for n in inner(state.supply):
        store(state.imbalance, n, load(state.supply, n))
    for layer in range(n_layers):
        low = state.potential[layer + 1]
        for i in range(0, width, LANES):
            high, sent = by_row(load(state.potential[layer], i)), by_row(0.0)
            for j in range(0, width, LANES):
                flow = load_tile(state.free[layer], i, j) * clip(high - by_column(load(low, j)))
                add_to(state.imbalance[layer + 1], j, column_sums(flow))
                sent += flow
            add_to(state.imbalance[layer], i, 0.0 - row_sums(sent))
    error = splat(0.0)
    for n in inner(state.imbalance):
        error += size_of(load(state.imbalance, n))
    return float(total(error))


@kernel
def write_flow(potential: Floats, capacity: Floats, side: Floats, flow: Floats) -> None:
    """Set the edge array `flow` from the potentials and the cut."""
    n_layers, width, _ = capacity.shape
    for layer in range(n_layers):
        for i in range(0, width, LANES):
            for j in range(0, width, LANES):
                way = crossing(side, layer, i, j)
                drop = by_row(load(potential[layer], i)) - by_column(load(potential[layer + 1], j))
                part = clip(where(way == 0.0, drop, way))
                store_tile(flow[layer], i, j, load_tile(capacity[layer], i, j) * part)
