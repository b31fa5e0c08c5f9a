"""The loops over a stack of networks, and the check that every closest flow must pass.

A stack comes as `narrow` in float32 or as `wide` in float64, with the other one empty. So neither
is converted first, and the solver is compiled only once.
"""

import numpy as np

from attnflow.arrays import Bools, Floats
from attnflow.flow.balance import Balance, new_balance, start_from_cut, write_flow
from attnflow.flow.cut import find_source_side, measure_cut
from attnflow.flow.interior import balance_surely
from attnflow.flow.jit import entry, kernel
from attnflow.flow.newton import balance_quickly
from attnflow.flow.preflow import flood, new_preflow
from attnflow.flow.rounds import push_relabel
from attnflow.flow.rows import add_to, clear, row_sum, size_of
from attnflow.flow.simd import LANES, greatest, load, load_some, maximum, splat, store, total, where
from attnflow.flow.tiles import by_row, column_sums, load_tile, row_sums

# A result may be off by this part of the cut's capacity, or of the largest capacity.
TOLERANCE_OF_CUT = 1e-6
TOLERANCE_OF_LARGEST = 1e-11
# Above this, sums of capacities could overflow.
LARGEST_CAPACITY = 1e150


@entry
def solve_values(narrow: Floats, wide: Floats, targets: Bools, values: Floats) -> None:
    """Fill `values` for networks (N, L, T, T), with NaN where the capacities are invalid."""
    state = new_preflow(max(narrow.shape[1], wide.shape[1]), targets.shape[1])
    for n in range(len(values)):
        largest = _load_either(narrow, wide, n, targets[n], state.capacity)
        flood(state)
        values[n] = push_relabel(state) if largest <= LARGEST_CAPACITY else np.nan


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
) -> None:
    """Fill in the closest flows, with a value of NaN where one is not proved right."""
    _, n_layers, n_tokens, _ = edges.shape
    state = new_preflow(n_layers, n_tokens)
    balance = new_balance(state.flow)  # The preflow is spent once the cut is known.
    side, through = np.zeros(state.excess.shape), np.zeros(state.excess.shape)
    for n in range(len(values)):
        values[n] = np.nan
        largest = _load_either(narrow, wide, n, targets[n], state.capacity)
        if largest > LARGEST_CAPACITY:
            clear(edges[n])
            continue
        flood(state)
        value = push_relabel(state)
        find_source_side(state, value, side)
        cut = measure_cut(state.capacity, side, cuts[n])
        if value > 0:
            _find_potentials(balance, state.capacity, side, value, largest)
        else:
            clear(balance.potential)
        write_flow(balance.potential, state.capacity, side, state.flow)
        tolerance = max(TOLERANCE_OF_CUT * cut, TOLERANCE_OF_LARGEST * largest)
        if is_proved(state.flow, value, cut, tolerance, through):
            values[n] = value
        _unpad(state.flow, through, side, edges[n], nodes[n], source_side[n])


@entry
def _find_potentials(
    balance: Balance, capacity: Floats, side: Floats, value: float, largest: float
) -> None:
    """Aim ten times closer than the check demands."""
    unit = max(value, largest * (TOLERANCE_OF_LARGEST / TOLERANCE_OF_CUT))
    for sure in (False, True):
        start_from_cut(balance, capacity, side, unit)
        if sure:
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


@entry
def is_proved(flow: Floats, value: float, cut: float, tolerance: float, through: Floats) -> bool:
    """Whether a flow is conserved and as large as the cut. Sets each node's throughput.

    `write_flow` gives the flow its form and keeps it within capacity, so one that passes is the
    closest maximum flow. This reads the flow alone, and trusts nothing from the solver.
    """
    n_layers, width, _ = flow.shape
    clear(through)
    leaks = splat(0.0)
    for layer in range(n_layers):
        for i in range(0, width, LANES):
            leaving = by_row(0.0)
            for j in range(0, width, LANES):
                add_to(through[layer + 1], j, column_sums(load_tile(flow[layer], i, j)))
                leaving += load_tile(flow[layer], i, j)
            if layer > 0:
                leaks += size_of(load(through[layer], i) - row_sums(leaving))
            store(through[layer], i, row_sums(leaving))
    leak, sent = float(total(leaks)), row_sum(through[0])
    return leak <= tolerance and abs(sent - cut) <= tolerance and abs(value - cut) <= tolerance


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
