"""What remains of the closest flow once the minimum cut is known.

The closest flow is the maximum flow that minimises `sum((capacity - flow)^2 / capacity)`. Every
maximum flow fills the edges that leave the cut's source side and leaves empty those that enter it.
On the other, free edges it is `capacity * clip(p[tail] - p[head], 0, 1)`, for node potentials `p`
that are zero on the first and last level. The task is to find potentials that balance every node.
"""

from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.conjugate import Conjugate, new_conjugate
from attnflow.flow.closest.laplacian import Laplacian, depth, heads_of, tails_of, tiles_from
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.maxflow.cut import crossing
from attnflow.flow.simd.rows import add_to, clear, clip, inner, size_of
from attnflow.flow.simd.tiles import (
    CELLS,
    by_column,
    by_row,
    column_sums,
    load_tile,
    read_tile,
    row_sums,
    store_tile,
)
from attnflow.flow.simd.vectors import (
    LANES,
    load,
    load_some,
    maximum,
    minimum,
    splat,
    store,
    store_some,
    to_bits,
    total,
    where,
)

# In units of the flow's value: the cap on capacities, and the size above which they are shrunk.
MOST, _AMPLE = 1e7, 1e4
# Edges below this part of the value cannot unbalance a node.
_NEGLIGIBLE = 1e-18


class Balance(NamedTuple):
    """Amounts are scaled so that the flow's value is about 1."""

    free: Floats  # tiles, as in `system`: the capacity of the edges that do not cross the cut
    supply: Floats  # what the cut's edges bring to each node, less what they take
    onward: Floats  # the capacity of the free edges from each node
    potential: Floats
    imbalance: Floats  # inflow less outflow
    # Work space for the methods that move the potentials.
    step: Floats
    start: Floats
    system: Laplacian
    work: Conjugate


@entry
def new_balance(n_layers: int, width: int, scratch: Floats, halt: Ints) -> Balance:
    """Work space, around `scratch`: flat, with a number for each edge of a padded network."""
    free, nodes = scratch.reshape(-1, CELLS), np.zeros((7, n_layers + 1, width))
    firsts, heads = (
        np.zeros(n_layers * width // LANES + 1, np.int64),
        np.empty(len(free), np.uint32),
    )
    system = Laplacian(firsts, heads, np.empty(free.shape, np.float32), nodes[6], halt)
    work = new_conjugate(n_layers, width)
    return Balance(free, nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], nodes[5], system, work)


@kernel
def _shrink(capacity: Any, value: float, largest: float) -> Any:
    """Bring vast capacities down, in proportion.

    Potentials have too few digits to steer a flow of 1 through an edge of 1e12. Such an edge is
    never full, so the maximum flows stay the same.
    """
    if largest <= MOST * value:
        return capacity
    return maximum(minimum(capacity, _AMPLE * value), capacity * (MOST * value / largest))


@routine
def fix_cut(
    state: Balance, capacity: Floats, side: Floats, value: float, largest: float, unit: float
) -> None:
    """Turn the edges across the cut into supplies, and gather the rest."""
    n_layers, width, count = len(capacity), side.shape[1], 0
    scale = min(1 / unit, 1e300)
    clear(state.supply)
    for layer in range(n_layers):
        for i in range(0, width, LANES):
            sent, onward = by_row(0.0), by_row(0.0)
            for j in range(0, width, LANES):
                amount = _shrink(read_tile(capacity[layer], i, j), value, largest) * scale
                way = crossing(side, layer, i, j)
                free = (way == 0.0) & (amount > _NEGLIGIBLE)
                store_tile(state.free, count, where(free, amount, 0.0))
                state.system.heads[np.uint64(count)] = (layer + 1) * width + j
                onward += where(free, amount, 0.0)
                count += to_bits(free) != 0
                full = where(way > 0.0, amount, 0.0)
                add_to(state.supply[layer + 1], j, column_sums(full))
                sent += full
            add_to(state.supply[layer], i, 0.0 - row_sums(sent))
            store(state.onward[layer], i, row_sums(onward))
            state.system.firsts[(layer * width + i) // LANES + 1] = count


@kernel
def measure_imbalance(state: Balance, floor: float) -> float:
    """Set each node's imbalance at the present potentials, and return the sum of their sizes.

    This also sets the Hessian's weights. An empty or full edge counts by a small `floor`, to keep
    nodes joined, and none is so light that float32 would slow down on it.
    """
    system, potential, imbalance = state.system, state.potential, state.imbalance
    for n in inner(state.supply):
        store(imbalance, n, load(state.supply, n))
    for i in tails_of(system, 0, depth(system)):
        high, sent = by_row(load(potential, i)), by_row(0.0)
        for tile in tiles_from(system, i):
            j = heads_of(system, tile)
            capacity, drop = load_tile(state.free, tile), high - by_column(load(potential, j))
            flow = capacity * clip(drop)
            weight = where(drop == clip(drop), capacity, capacity * floor)
            store_tile(system.weight, tile, maximum(weight, _NEGLIGIBLE))
            add_to(imbalance, j, column_sums(flow))
            sent += flow
        add_to(imbalance, i, 0.0 - row_sums(sent))
    error = splat(0.0)
    for n in inner(imbalance):
        error += size_of(load(imbalance, n))
    return float(total(error))


@routine
def write_flow(
    capacity: Floats,
    side: Floats,
    potential: Floats,
    value: float,
    largest: float,
    flow: Floats,
    cut: Floats,
) -> float:
    """Set the edge array `flow`, and each layer's capacity in the `cut`. Returns the cut's sum."""
    whole = 0.0
    n_layers, n_tokens, _ = capacity.shape
    for layer in range(n_layers):
        leaving = splat(0.0)
        for i in range(n_tokens):
            row, own, high = flow[layer, i], side[layer, i], potential[layer, i]
            crossed = splat(0.0)
            for j in range(0, n_tokens, LANES):
                amount = load_some(capacity[layer, i], j, n_tokens - j)
                way, drop = own - load(side[layer + 1], j), high - load(potential[layer + 1], j)
                crossed += where(way > 0.0, amount, 0.0)
                carried = _shrink(amount, value, largest) * clip(where(way == 0.0, drop, way))
                if j + LANES <= n_tokens:
                    store(row, j, carried)
                else:
                    store_some(row, j, n_tokens - j, carried)
            leaving += crossed
        cut[layer] = total(leaving)
        whole += cut[layer]
    return whole
