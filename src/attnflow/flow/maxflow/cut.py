"""The minimum cut with the smallest source side.

Every minimum cut keeps the source and all stranded excess on its source side, and no edge with
room leaves that side. So the smallest is what those nodes reach in a maximum preflow.
"""

from typing import Any

from attnflow.core.arrays import Floats
from attnflow.flow.jit import kernel
from attnflow.flow.maxflow.preflow import DUST, Preflow
from attnflow.flow.simd.rows import clear
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
from attnflow.flow.simd.vectors import (
    LANES,
    load,
    maximum,
    minimum,
    some,
    splat,
    store,
    total,
    where,
)

# Room or flow is rounding error when it is dust, and also below this part of its edge's capacity.
_ROUNDING = 1e-9


@kernel
def find_source_side(state: Preflow, value: float, side: Floats) -> None:
    """Set `side`, a node array, to 1 on the source side and 0 on the sink side."""
    n_layers, width, _ = state.capacity.shape
    dust = DUST * value
    clear(side)
    for level in range(n_layers):
        for i in range(width):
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
    for i in range(0, len(heads), LANES):
        tails = by_row(load(side[layer], i))
        for j in range(0, len(heads), LANES):
            capacity = load_tile(state.capacity[layer], i, j)
            room = capacity - load_tile(state.flow[layer], i, j)
            roomy = where(room > minimum(capacity * _ROUNDING, dust), tails, 0.0)
            reached += _join(heads, j, column_sums(roomy))
    return bool(total(reached) > 0)


@kernel
def _reach_tails(state: Preflow, layer: int, dust: float, side: Floats) -> bool:
    heads, reached = side[layer + 1], splat(0.0)
    for i in range(0, len(heads), LANES):
        if some(load(side[layer], i) == 0.0):
            carrying = by_row(0.0)
            for j in range(0, len(heads), LANES):
                rounding = minimum(load_tile(state.capacity[layer], i, j) * _ROUNDING, dust)
                flows = load_tile(state.flow[layer], i, j) > rounding
                carrying += where(flows, by_column(load(heads, j)), 0.0)
            reached += _join(side[layer], i, row_sums(carrying))
    return bool(total(reached) > 0)


@kernel
def _join(level: Floats, start: int, ways: Any) -> Any:
    """Put the nodes that are reached in some ways on the source side. Gives 1 for each new one."""
    old = load(level, start)
    store(level, start, minimum(old + ways, 1.0))
    return load(level, start) - old


@kernel
def crossing(side: Floats, layer: int, i: int, j: int) -> Any:
    """For a tile of edges: 1 where they leave the source side, -1 where they enter it, else 0."""
    return by_row(load(side[layer], i)) - by_column(load(side[layer + 1], j))


@kernel
def measure_cut(capacity: Floats, side: Floats, cut: Floats) -> float:
    """Set `cut` to the capacity that leaves the source side in each layer. Returns the sum."""
    n_layers, width, _ = capacity.shape
    whole = 0.0
    for layer in range(n_layers):
        leaving = by_row(0.0)
        for i in range(0, width, LANES):
            for j in range(0, width, LANES):
                leaves = maximum(crossing(side, layer, i, j), 0.0)
                leaving += load_tile(capacity[layer], i, j) * leaves
        cut[layer] = total(column_sums(leaving))
        whole += cut[layer]
    return whole
