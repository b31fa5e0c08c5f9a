"""What remains of the closest flow once the minimum cut is known.

The closest flow is the maximum flow that minimises `sum((capacity - flow)^2 / capacity)`. Every
maximum flow fills the edges that leave the cut's source side and leaves empty those that enter it.
On the other, free edges it is `capacity * clip(p[tail] - p[head], 0, 1)`, for node potentials `p`
that are zero on the first and last level. The task is to find potentials that balance every node.
"""

from typing import NamedTuple

import numpy as np

from attnflow.arrays import Floats
from attnflow.flow.jit import entry, kernel
from attnflow.flow.laplacian import Laplacian, new_laplacian
from attnflow.flow.simd import LANES, load, maximum, minimum, splat, store, total, where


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
def new_balance(weight: Floats) -> Balance:
    """Work space for networks of the shape of `weight`, an edge array that it overwrites."""
    nodes = np.zeros((5, weight.shape[0] + 1, weight.shape[2]))
    free, system = np.zeros(weight.shape), new_laplacian(weight)
    return Balance(free, nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], system)


@kernel
def start_from_cut(state: Balance, capacity: Floats, side: Floats, unit: float) -> None:
    """Fix the edges across the cut, and start every free edge half full."""
    n_layers, n_tokens, width = capacity.shape
    for layer in range(n_layers):
        heads = state.supply[layer + 1]
        for j in range(0, width, LANES):
            store(heads, j, 0.0)
        for i in range(n_tokens):
            sent = splat(0.0)
            for j in range(0, width, LANES):
                amount = load(capacity[layer, i], j) / unit
                crossing = side[layer, i] - load(side[layer + 1], j)
                store(state.free[layer, i], j, where(crossing == 0.0, amount, 0.0))
                full = where(crossing > 0.0, amount, 0.0)
                store(heads, j, load(heads, j) + full)
                sent += full
            state.supply[layer, i] -= total(sent)
            state.potential[layer, i] = (n_layers * (1 - side[layer, i]) - layer) / 2


@kernel
def measure_imbalance(state: Balance) -> float:
    """Set each node's imbalance at the present potentials, and return the sum of their sizes."""
    n_layers, n_tokens, width = state.free.shape
    error = splat(0.0)
    for layer in range(n_layers):
        tails, heads = state.imbalance[layer], state.imbalance[layer + 1]
        low = state.potential[layer + 1]
        for j in range(0, width, LANES):
            store(heads, j, load(state.supply[layer + 1], j))
        for i in range(n_tokens):
            free, high, sent = state.free[layer, i], state.potential[layer, i], splat(0.0)
            for j in range(0, width, LANES):
                flow = load(free, j) * minimum(maximum(high - load(low, j), 0.0), 1.0)
                store(heads, j, load(heads, j) + flow)
                sent += flow
            tails[i] -= total(sent)
        if layer > 0:
            for j in range(0, width, LANES):
                error += maximum(load(tails, j), 0.0 - load(tails, j))
    return float(total(error))


@kernel
def write_flow(potential: Floats, capacity: Floats, side: Floats, flow: Floats) -> None:
    """Set the edge array `flow` from the potentials and the cut."""
    n_layers, n_tokens, width = capacity.shape
    for layer in range(n_layers):
        for i in range(n_tokens):
            for j in range(0, width, LANES):
                crossing = side[layer, i] - load(side[layer + 1], j)
                drop = potential[layer, i] - load(potential[layer + 1], j)
                part = minimum(maximum(where(crossing == 0.0, drop, crossing), 0.0), 1.0)
                store(flow[layer, i], j, load(capacity[layer, i], j) * part)
