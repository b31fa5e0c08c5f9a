"""The initial node potentials, from which the solver iterates."""

from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.laplacian import depth, tails_of
from attnflow.flow.jit import kernel
from attnflow.flow.maxflow.cut import SOURCE
from attnflow.flow.simd.vectors import load, splat, store, total


@kernel
def start_half_full(state: Balance, which: float) -> None:
    """Every free edge is half full."""
    n_layers = depth(state.system)
    for level in range(1, n_layers):
        _set_level(state, level, -level / 2 if which == SOURCE else (n_layers - level) / 2)


@kernel
def start_evenly(state: Balance, which: float) -> None:
    """A layer's free edges are as full as its whole flow makes them."""
    n_layers, height, carried = depth(state.system), 0.0, 0.0
    for level in range(1, n_layers):
        carried += _supply_of(state, level)
    if which == SOURCE:
        for level in range(1, n_layers):
            height -= _fill(state, level - 1, -carried)
            _set_level(state, level, height)
            carried -= _supply_of(state, level)
    else:
        for level in range(n_layers - 1, 0, -1):
            height += _fill(state, level, carried)
            _set_level(state, level, height)
            carried -= _supply_of(state, level)


@kernel
def _fill(state: Balance, layer: int, carried: float) -> float:
    """Never quite empty or full, so that every edge has a say in the first step."""
    return min(max(carried / (float(state.onward[layer]) + 1e-30), 1e-3), 0.9)


@kernel
def _supply_of(state: Balance, level: int) -> float:
    lanes = splat(0.0)
    for n in tails_of(state.system, level, level + 1):
        lanes += load(state.supply, n)
    return float(total(lanes))


@kernel
def _set_level(state: Balance, level: int, height: float) -> None:
    for n in tails_of(state.system, level, level + 1):
        store(state.potential, n, height)
