"""The loops over a stack of networks.

A stack comes as `narrow` in float32 or as `wide` in float64, with the other one empty. So neither
is converted first, and the solver is compiled only once.
"""

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.flow.closest.balance import Balance, new_balance, start_from_cut, write_flow
from attnflow.flow.closest.interior import balance_surely
from attnflow.flow.closest.newton import balance_quickly
from attnflow.flow.closest.proof import TOLERANCE_OF_CUT, TOLERANCE_OF_LARGEST, is_proved
from attnflow.flow.jit import entry, kernel
from attnflow.flow.maxflow.cut import find_source_side, measure_cut
from attnflow.flow.maxflow.preflow import flood, new_preflow
from attnflow.flow.maxflow.rounds import push_relabel
from attnflow.flow.simd.rows import clear
from attnflow.flow.simd.vectors import (
    LANES,
    greatest,
    load,
    load_some,
    maximum,
    minimum,
    splat,
    store,
    where,
)

# Above this, sums of capacities could overflow.
LARGEST_CAPACITY = 1e150
# In units of the flow's value: the most that a capacity counts for, and the least that is shrunk.
_MOST, _AMPLE = 1e7, 1e4


@entry
def solve_values(narrow: Floats, wide: Floats, targets: Bools, values: Floats, halt: Ints) -> None:
    """Fill `values` for networks (N, L, T, T), with NaN where the capacities are invalid."""
    state = new_preflow(max(narrow.shape[1], wide.shape[1]), targets.shape[1])
    for n in range(len(values)):
        largest = _load_either(narrow, wide, n, targets[n], state.capacity)
        flood(state)
        values[n] = push_relabel(state, halt) if largest <= LARGEST_CAPACITY else np.nan


@entry
def solve_flows(
    narrow: Floats,
    wide: Floats,
    targets: Bools,
    values: Floats,
    edges: Floats,
    nodes: Floats,
    source_side: Bools,
    cuts: Floats,
    halt: Ints,
) -> None:
    """Fill in the closest flows, with a value of NaN where one is not proved right."""
    _, n_layers, n_tokens, _ = edges.shape
    state = new_preflow(n_layers, n_tokens)
    balance = new_balance(state.flow, halt)  # The preflow is spent once the cut is known.
    side, through = np.zeros(state.excess.shape), np.zeros(state.excess.shape)
    for n in range(len(values)):
        values[n] = np.nan
        largest = _load_either(narrow, wide, n, targets[n], state.capacity)
        if largest > LARGEST_CAPACITY:
            clear(edges[n])
            continue
        flood(state)
        value = push_relabel(state, halt)
        if halt[0]:
            return
        find_source_side(state, value, side)
        cut = measure_cut(state.capacity, side, cuts[n])
        if value > 0:
            largest = _shrink(state.capacity, value, largest)
            _find_potentials(balance, state.capacity, side, value, largest)
        else:
            clear(balance.potential)
        write_flow(balance.potential, state.capacity, side, state.flow)
        tolerance = max(TOLERANCE_OF_CUT * cut, TOLERANCE_OF_LARGEST * largest)
        if is_proved(state.flow, value, cut, tolerance, through):
            values[n] = value
        _unpad(state.flow, through, side, edges[n], nodes[n], source_side[n])


@kernel
def _shrink(capacity: Floats, value: float, largest: float) -> float:
    """Bring vast capacities down, in proportion, and return the largest.

    Potentials have too few digits to steer a flow of 1 through an edge of 1e12. Such an edge is
    never full, so the maximum flows stay the same.
    """
    if largest <= _MOST * value:
        return largest
    for n in range(0, capacity.size, LANES):
        old = load(capacity, n)
        store(capacity, n, maximum(minimum(old, _AMPLE * value), old * (_MOST * value / largest)))
    return _MOST * value


@entry
def _find_potentials(
    balance: Balance, capacity: Floats, side: Floats, value: float, largest: float
) -> None:
    """Aim ten times closer than the check demands."""
    unit = max(value, largest * (TOLERANCE_OF_LARGEST / TOLERANCE_OF_CUT))
    for sure in (False, True):
        start_from_cut(balance, capacity, side, unit)
        if sure and not balance.system.halt[0]:
            balance_surely(balance, TOLERANCE_OF_CUT / 10)
        elif balance_quickly(balance, TOLERANCE_OF_CUT / 10):
            return


@entry
def _load_either(narrow: Floats, wide: Floats, n: int, targets: Bools, padded: Floats) -> float:
    if len(narrow):
        return load_network(narrow[n], targets, padded)
    return load_network(wide[n], targets, padded)


@kernel
def load_network(capacities: Floats, targets: Bools, padded: Floats) -> float:
    """Copy a network in, closing the edges to ends that are no targets.

    Returns the largest capacity, or infinity if one is negative or NaN.
    """
    n_layers, n_tokens, _ = capacities.shape
    largest = splat(0.0)
    for layer in range(n_layers):
        for i in range(n_tokens):
            for j in range(0, n_tokens, LANES):
                capacity = load_some(capacities[layer, i], j, n_tokens - j)
                store(padded[layer, i], j, capacity)
                valid = maximum(capacity, 0.0) == capacity
                largest = maximum(largest, where(valid, capacity, np.inf))
    for j in range(n_tokens):
        if not targets[j]:
            for i in range(n_tokens):
                padded[-1, i, j] = 0.0
    return float(greatest(largest))


@kernel
def _unpad(
    flow: Floats, through: Floats, side: Floats, edges: Floats, nodes: Floats, source_side: Bools
) -> None:
    n_layers, n_tokens, _ = edges.shape
    for level in range(n_layers + 1):
        for i in range(n_tokens):
            nodes[level, i], source_side[level, i] = through[level, i], side[level, i] == 1
            if level < n_layers:
                for j in range(n_tokens):
                    edges[level, i, j] = flow[level, i, j]
