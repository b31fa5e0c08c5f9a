"""The network's own edges: what those across the cut supply, and the flow on each of them."""

from typing import Any

from attnflow.core.arrays import Floats
from attnflow.flow.jit import kernel, routine
from attnflow.flow.maxflow.cut import SINK, SOURCE
from attnflow.flow.simd.rows import add_to, clear, clip
from attnflow.flow.simd.vectors import (
    LANES,
    load,
    load_some,
    maximum,
    minimum,
    splat,
    store,
    store_some,
    total,
    where,
)

# In units of the flow's value: the cap on capacities, and the size above which they are shrunk.
MOST, _AMPLE = 1e7, 1e4


@kernel
def shrink(capacity: Any, value: float, largest: float) -> Any:
    """Bring vast capacities down, in proportion.

    Potentials have too few digits to steer a flow of 1 through an edge of 1e12. Such an edge is
    never full, so the maximum flows stay the same.
    """
    if largest <= MOST * value:
        return capacity
    return maximum(minimum(capacity, _AMPLE * value), capacity * (MOST * value / largest))


@routine
def find_supply(capacity: Floats, side: Floats, supply: Floats) -> None:
    """Set what the cut's edges bring to each node, less what they take."""
    n_layers, n_tokens, _ = capacity.shape
    clear(supply)
    for layer in range(n_layers):
        for i in range(n_tokens):
            if side[layer, i] != SOURCE:
                continue
            sent = splat(0.0)
            for j in range(0, n_tokens, LANES):
                amount = load_some(capacity[layer, i], j, n_tokens - j)
                full = where(load(side[layer + 1], j) == SINK, amount, 0.0)
                add_to(supply[layer + 1], j, full)
                sent += full
            supply[layer, i] -= total(sent)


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
            own, high = side[layer, i], potential[layer, i]
            row, crossed = (layer * n_tokens + i) * n_tokens, splat(0.0)
            for j in range(0, n_tokens, LANES):
                amount = load_some(capacity[layer, i], j, n_tokens - j)
                way, drop = own - load(side[layer + 1], j), high - load(potential[layer + 1], j)
                crossed += where(way > 0.0, amount, 0.0)
                carried = shrink(amount, value, largest) * clip(where(way == 0.0, drop, way))
                if row + j + LANES <= flow.size:  # The next rows overwrite what spills into them.
                    store(flow, row + j, carried)
                else:
                    store_some(flow, row + j, n_tokens - j, carried)
            leaving += crossed
        cut[layer] = total(leaving)
        whole += cut[layer]
    return whole
