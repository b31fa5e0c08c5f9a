"""The quick way to the closest flow's potentials: semismooth Newton steps.

The imbalances are the gradient of a convex function of the potentials, and its Hessian is the
Laplacian of the edges that are neither empty nor full. An encoder's head takes about seven steps,
and a deep decoder's about twenty. If they stall, `interior.py` takes over.
"""

import numpy as np

from attnflow.flow.closest.balance import Balance, measure_imbalance
from attnflow.flow.closest.conjugate import FINE, SWEEPS, solve
from attnflow.flow.closest.laplacian import combine, dot
from attnflow.flow.jit import kernel, routine
from attnflow.flow.simd.rows import inner, size_of
from attnflow.flow.simd.vectors import is_set, load, store

# No potential moves farther than this in a step.
_REACH = 8.0
# The few networks that the rough steps leave unsolved get a more exact Hessian and solve.
_ROUGH_STEPS, _STEPS = 35, 300
_ROUGH_FLOOR, _FLOOR = 3e-4, 1e-6
_ACCURACY = 1e-4


@routine
def balance_quickly(state: Balance, goal: float) -> bool:
    """Move the potentials until the imbalances add up to `goal`. Returns whether they do."""
    system, threshold = state.system, SWEEPS
    error = measure_imbalance(state, _ROUGH_FLOOR)
    for step in range(_STEPS):
        if error <= goal or is_set(system.halt):
            break
        floor, accuracy = _ROUGH_FLOOR, _rough_accuracy(error, goal)
        if step >= _ROUGH_STEPS:
            floor, accuracy, threshold = _FLOOR, _ACCURACY, min(threshold, FINE)
        _tie(state, error)
        threshold = solve(system, state.work, state.imbalance, state.step, accuracy, threshold)
        error = _search_line(state, goal, floor * min(error, 1.0))
    return error <= goal


@kernel
def _rough_accuracy(error: float, goal: float) -> float:
    """Early steps change which edges are full, so their systems deserve only a rough solution."""
    return 0.05 if error > 1e-3 else min(max(0.3 * goal / error, 0.003), 0.3)


@kernel
def _tie(state: Balance, error: float) -> None:
    """Hold each node back in proportion to its imbalance, which bounds its move.

    Otherwise rounding error on a node that hangs by an edge of 1e-40 would fling it to 1e30.
    """
    spread = 0.3 * error / state.imbalance.size
    for n in inner(state.imbalance):
        store(state.system.tie, n, (size_of(load(state.imbalance, n)) + spread) * (1 / _REACH))


@kernel
def _search_line(state: Balance, goal: float, floor: float) -> float:
    """Move along the step until the slope has halved in size. Returns the error there."""
    combine(state.start, state.potential, 0.0, state.potential)
    initial = dot(state.imbalance, state.step)
    low, low_slope, high, high_slope = 0.0, initial, np.inf, 0.0
    length, error = 1.0, np.inf
    for _ in range(20):
        combine(state.potential, state.start, length, state.step)
        error = measure_imbalance(state, floor)
        slope = dot(state.imbalance, state.step)
        if abs(slope) <= initial / 2 or error <= goal or is_set(state.system.halt):
            break
        if slope > 0:
            low, low_slope = length, slope
        else:
            high, high_slope = length, slope
        if high == np.inf:
            length *= 2
        else:  # The secant's root, kept off the ends so that the bracket always shrinks.
            length = low + (high - low) * min(max(low_slope / (low_slope - high_slope), 0.1), 0.9)
    return error
