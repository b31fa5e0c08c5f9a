"""The loops over a stack of networks.

A stack comes as `narrow` in float32 or as `wide` in float64, with the other one empty, so that the
solver is compiled only once. A wide network is read where it lies.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.flow.closest.balance import Balance, new_balance
from attnflow.flow.closest.edges import MOST, find_supply, write_flow
from attnflow.flow.closest.gather import Divided, gather_side, scatter_potentials
from attnflow.flow.closest.interior import balance_surely
from attnflow.flow.closest.newton import balance_quickly
from attnflow.flow.closest.proof import TOLERANCE_OF_CUT, TOLERANCE_OF_LARGEST, is_proved
from attnflow.flow.closest.start import start_evenly, start_half_full
from attnflow.flow.jit import entry, routine
from attnflow.flow.maxflow.cut import SINK, SOURCE, find_source_side
from attnflow.flow.maxflow.preflow import Preflow, flood, new_preflow, on_network, survey
from attnflow.flow.maxflow.rounds import push_relabel
from attnflow.flow.simd.rows import clear

# Above this, sums of capacities could overflow.
LARGEST_CAPACITY = 1e150
# The stages of solving a network, as bits. The two sides of the cut are independent of each other.
CUT, SOURCE_SIDE, SINK_SIDE, FLOW, ALL_STAGES = 1, 2, 4, 8, 15


class Progress(NamedTuple):
    """What a network's stages pass on to each other. Node arrays are (L + 1, padded T)."""

    side: Floats
    supply: Floats
    potential: Floats
    through: Floats
    largest: Floats  # One number: the largest capacity.


@entry
def solve_values(narrow: Floats, wide: Floats, targets: Bools, values: Floats, halt: Ints) -> None:
    """Fill `values` for networks (N, L, T, T), with NaN where the capacities are invalid."""
    widened = np.empty(narrow.shape[1:])
    spare = new_preflow(np.empty(narrow.shape[1:] if len(narrow) else wide.shape[1:]))
    for n in range(len(values)):
        state = on_network(spare, _network(narrow, wide, n, widened))
        values[n], _ = _push(state, targets[n], halt)


@entry
def solve_flows(
    narrow: Floats,
    wide: Floats,
    targets: Bools,
    stages: int,
    progress: Progress,
    scratch: Floats,
    values: Floats,
    edges: Floats,
    nodes: Floats,
    source_side: Bools,
    cuts: Floats,
    halt: Ints,
) -> None:
    """Fill in the closest flows, with a value of NaN where one is not proved right.

    `scratch` is flat, with room for a padded network. It may overlap the last network's `edges`.
    A single network may go through its `stages` in separate calls, which share `progress`.
    """
    _, n_layers, n_tokens, _ = edges.shape
    spare = new_preflow(scratch[: n_layers * n_tokens**2].reshape(edges.shape[1:]))
    side, supply, potential, through, _ = progress
    balance = new_balance(n_layers, len(spare.ends), scratch, halt)  # The preflow is spent by then.
    widened = np.empty(narrow.shape[1:])
    for n in range(len(values)):
        capacity = _network(narrow, wide, n, widened)
        if stages & CUT:
            state = on_network(spare, capacity)
            values[n], progress.largest[0] = _push(state, targets[n], halt)
            if not (halt[0] or np.isnan(values[n])):
                find_source_side(state, values[n], side)
                find_supply(capacity, side, supply)
        if halt[0]:
            return
        value, largest = values[n], progress.largest[0]
        if np.isnan(value):
            clear(edges[n])
            continue
        unit = max(value, min(largest, MOST * value) * (TOLERANCE_OF_LARGEST / TOLERANCE_OF_CUT))
        network = Divided(capacity, side, supply, potential, value, largest, unit)
        for which, stage in ((SOURCE, SOURCE_SIDE), (SINK, SINK_SIDE)):
            if value > 0 and stages & stage:
                _find_potentials(balance, network, which)
        if not stages & FLOW:
            continue
        cut = write_flow(capacity, side, potential, value, largest, edges[n], cuts[n])
        if not is_proved(edges[n], value, cut, TOLERANCE_OF_CUT * unit, through):
            values[n] = np.nan
        for level in range(n_layers + 1):
            for i in range(n_tokens):
                nodes[n, level, i] = through[level, i]
                source_side[n, level, i] = side[level, i] == 1


@entry
def _network(narrow: Floats, wide: Floats, n: int, widened: Floats) -> Floats:
    if len(wide):
        return np.asarray(wide[n])
    given = narrow[n]
    for index in range(given.size):
        widened.flat[index] = given.flat[index]
    return widened


@routine
def _push(state: Preflow, targets: Bools, halt: Ints) -> tuple[float, float]:
    """Find a maximum preflow. Returns its value or NaN, and the largest capacity."""
    largest = survey(state, targets)
    if largest > LARGEST_CAPACITY:
        return np.nan, largest
    flood(state)
    return push_relabel(state, halt), largest


@entry
def _find_potentials(balance: Balance, network: Divided, which: float) -> None:
    """Set one side's potentials. The two sides aim ten times closer than the check demands."""
    goal = TOLERANCE_OF_CUT / 20
    gather_side(balance, network, which)
    start_evenly(balance, which)
    if not balance_quickly(balance, goal) and not balance.system.halt[0]:
        start_half_full(balance, which)
        balance_surely(balance, goal)
    scatter_potentials(balance, network)
