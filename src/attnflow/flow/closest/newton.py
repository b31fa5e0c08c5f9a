"""The quick way to the closest flow's potentials: semismooth Newton steps.

The imbalances are the gradient of a convex function of the potentials, and its Hessian is the
Laplacian of the edges that are neither empty nor full. Each side of the cut takes about six steps
in an encoder, and about ten in a deep decoder. If the steps stall, `interior.py` takes over.
"""

import numpy as np

from attnflow.flow.closest.balance import Balance
from attnflow.flow.closest.band import cost_in_sweeps, solve_band
from attnflow.flow.closest.conjugate import FINE, MOST_SWEEPS, SWEEPS, solve
from attnflow.flow.closest.imbalance import drop_implied_bounds, measure_imbalance
from attnflow.flow.closest.laplacian import combine, depth, dot, inner
from attnflow.flow.closest.outline import draw_outline
from attnflow.flow.jit import kernel, routine
from attnflow.flow.simd.rows import size_of
from attnflow.flow.simd.vectors import is_set, load, store

# No potential moves farther than this in a step.
_REACH = 16.0
# The few networks that the rough steps leave unsolved get a more exact Hessian and solve.
_ROUGH_STEPS, _STEPS = 35, 300
_ROUGH_FLOOR, _FLOOR = 3e-4, 1e-6
_ACCURACY = 1e-4
# In place of a threshold for elimination: the direct solution in `band.py`, with no iterations.
_DIRECT = 2.0
# A step is expected to take this many iterations with sweeps, for each layer.
_SWEEPS_PER_LAYER = 0.7


@routine
def balance_quickly(state: Balance, goal: float) -> bool:
    """Move the potentials until the imbalances add up to `goal`. Returns whether they do."""
    system = state.system
    drop_implied_bounds(state)
    has_room = draw_outline(system, state.band.outline)
    cost = cost_in_sweeps(system, state.band) if has_room else np.inf
    threshold = _DIRECT if cost < _SWEEPS_PER_LAYER * depth(system) else SWEEPS
    error = measure_imbalance(state, _ROUGH_FLOOR)
    for step in range(_STEPS):
        if error <= goal or is_set(system.halt):
            break
        floor, accuracy = _ROUGH_FLOOR, _rough_accuracy(error, goal, depth(system))
        if step >= _ROUGH_STEPS:
            floor, accuracy, threshold = _FLOOR, _ACCURACY, min(threshold, FINE)
        _tie(state, error)
        threshold = _find_step(state, accuracy, threshold, cost)
        if threshold == _DIRECT:  # It needs no floor, and skips the tiles with no weight.
            floor = 0.0
        error = _search_line(state, goal, floor * min(error, 1.0))
    return error <= goal


@kernel
def _find_step(state: Balance, accuracy: float, threshold: float, cost: float) -> float:
    """Solve for the step, and return how to solve for the next.

    `cost` is the direct solution's, in iterations with sweeps. Once the sweeps need more than that,
    the direct solution takes over, unless sparse elimination is likely to be quicker.
    """
    system, right, step = state.system, state.imbalance, state.step
    if threshold != _DIRECT:
        following = solve(
            system, state.work, right, step, accuracy, threshold, min(cost, MOST_SWEEPS)
        )
        sweeps_failed = threshold == SWEEPS and following != SWEEPS
        if not sweeps_failed or cost > 2 * MOST_SWEEPS:
            return following
    solve_band(system, state.band, right, step)
    return _DIRECT


@kernel
def _rough_accuracy(error: float, goal: float, n_layers: int) -> float:
    """Early steps change which edges are full, so their systems deserve only a rough solution.

    In a deep network, too rough a solution costs more in extra steps than it saves.
    """
    if error > 1e-2:
        return min(max(1.2 / n_layers, 0.05), 0.1)
    return min(max(0.3 * goal / error, 0.01), 0.3)


@kernel
def _tie(state: Balance, error: float) -> None:
    """Hold each node back in proportion to its imbalance, which bounds its move.

    Otherwise rounding error on a node that hangs by an edge of 1e-40 would fling it to 1e30.
    """
    spread = 0.3 * error / state.system.starts[-1]
    for n in inner(state.system):
        store(state.system.tie, n, (size_of(load(state.imbalance, n)) + spread) * (1 / _REACH))


@kernel
def _search_line(state: Balance, goal: float, floor: float) -> float:
    """Move along the step until the slope has halved in size. Returns the error there."""
    combine(state.system, state.start, state.potential, 0.0, state.potential)
    initial = dot(state.system, state.imbalance, state.step)
    low, low_slope, high, high_slope = 0.0, initial, np.inf, 0.0
    length, error = 1.0, np.inf
    for _ in range(20):
        combine(state.system, state.potential, state.start, length, state.step)
        error = measure_imbalance(state, floor)
        slope = dot(state.system, state.imbalance, state.step)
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
