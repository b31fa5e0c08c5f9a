"""The initial node potentials, from which the solver iterates."""

from attnflow.core.arrays import Floats
from attnflow.flow.closest.balance import Balance
from attnflow.flow.jit import kernel
from attnflow.flow.simd.vectors import LANES, load, splat, store, total, where

_SOURCE, _SINK = 1.0, 0.0


@kernel
def start_half_full(state: Balance, side: Floats) -> None:
    """Every free edge is half full."""
    n_layers = len(side) - 1
    for level in range(1, n_layers):
        _set_where(state.potential[level], side[level], _SOURCE, -level / 2)
        _set_where(state.potential[level], side[level], _SINK, (n_layers - level) / 2)


@kernel
def start_evenly(state: Balance, side: Floats) -> None:
    """On each side of the cut, a layer's free edges are as full as its whole flow makes them."""
    n_layers, height, carried = len(side) - 1, 0.0, 0.0
    for level in range(1, n_layers):
        carried -= _sum_where(state.supply[level], side[level], _SOURCE)
    for level in range(1, n_layers):
        height -= _fill(state, side, level - 1, _SOURCE, carried)
        _set_where(state.potential[level], side[level], _SOURCE, height)
        carried += _sum_where(state.supply[level], side[level], _SOURCE)
    height = carried = 0.0
    for level in range(1, n_layers):
        carried += _sum_where(state.supply[level], side[level], _SINK)
    for level in range(n_layers - 1, 0, -1):
        height += _fill(state, side, level, _SINK, carried)
        _set_where(state.potential[level], side[level], _SINK, height)
        carried -= _sum_where(state.supply[level], side[level], _SINK)


@kernel
def _fill(state: Balance, side: Floats, layer: int, which: float, carried: float) -> float:
    """Never quite empty or full, so that every edge has a say in the first step."""
    capacity = _sum_where(state.onward[layer], side[layer], which) + 1e-30
    return min(max(carried / capacity, 1e-3), 0.9)


@kernel
def _sum_where(amounts: Floats, side: Floats, which: float) -> float:
    lanes = splat(0.0)
    for i in range(0, len(side), LANES):
        lanes += where(load(side, i) == which, load(amounts, i), 0.0)
    return float(total(lanes))


@kernel
def _set_where(potential: Floats, side: Floats, which: float, height: float) -> None:
    for i in range(0, len(side), LANES):
        store(potential, i, where(load(side, i) == which, height, load(potential, i)))
