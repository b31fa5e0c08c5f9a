"""The minimum cut with the smallest source side.

Every minimum cut keeps the source and all stranded excess on its source side, and no edge with
room leaves that side. So the smallest is what those nodes reach in a maximum preflow.
"""

from attnflow.arrays import Floats
from attnflow.flow.jit import kernel
from attnflow.flow.preflow import DUST, Preflow
from attnflow.flow.rows import clear
from attnflow.flow.simd import LANES, load, maximum, minimum, splat, store, total, where

# Room or flow is rounding error when it is dust, and also below this part of its edge's capacity.
_ROUNDING = 1e-9


@kernel
def find_source_side(state: Preflow, value: float, side: Floats) -> None:
    """Set `side`, a node array, to 1 on the source side and 0 on the sink side."""
    n_layers, n_tokens, _ = state.capacity.shape
    dust = DUST * value
    clear(side)
    for level in range(n_layers):
        for i in range(n_tokens):
            side[level, i] = level == 0 or state.excess[level, i] > dust
    grown = True
    while grown:
        grown = False
        for layer in range(1, n_layers - 1):
            grown |= _reach_heads(state, layer, dust, side)
        for layer in range(n_layers - 2, 0, -1):
            grown |= _reach_tails(state, layer, dust, side)


@kernel
def _reach_heads(state: Preflow, layer: int, dust: float, side: Floats) -> bool:
    heads, reached = side[layer + 1], splat(0.0)
    for i in range(state.capacity.shape[1]):
        if side[layer, i] == 1:
            for j in range(0, len(heads), LANES):
                capacity, old = load(state.capacity[layer, i], j), load(heads, j)
                room = capacity - load(state.flow[layer, i], j)
                new = maximum(old, where(room > minimum(capacity * _ROUNDING, dust), 1.0, 0.0))
                store(heads, j, new)
                reached += new - old
    return bool(total(reached) > 0)


@kernel
def _reach_tails(state: Preflow, layer: int, dust: float, side: Floats) -> bool:
    heads, grown = side[layer + 1], False
    for i in range(state.capacity.shape[1]):
        if side[layer, i] == 0:
            reached = splat(0.0)
            for j in range(0, len(heads), LANES):
                rounding = minimum(load(state.capacity[layer, i], j) * _ROUNDING, dust)
                reached += where(load(state.flow[layer, i], j) > rounding, load(heads, j), 0.0)
            if total(reached) > 0:
                side[layer, i] = 1.0
                grown = True
    return grown


@kernel
def measure_cut(capacity: Floats, side: Floats, cut: Floats) -> float:
    """Set `cut` to the capacity that leaves the source side in each layer. Returns the sum."""
    n_layers, n_tokens, width = capacity.shape
    whole = 0.0
    for layer in range(n_layers):
        crossing = splat(0.0)
        for i in range(n_tokens):
            for j in range(0, width, LANES):
                leaves = load(side[layer + 1], j) < side[layer, i]
                crossing += where(leaves, load(capacity[layer, i], j), 0.0)
        cut[layer] = total(crossing)
        whole += cut[layer]
    return whole
