"""The quick way to the closest flow's potentials: semismooth Newton steps.

The imbalances are the gradient of a convex function of the potentials, and its Hessian is the
Laplacian of the edges that are neither empty nor full. A step costs O(L T^2), and an encoder's
head takes about ten. Deep, sharply peaked networks can stall; `interior.py` takes those.
"""

import numpy as np

from attnflow.flow.balance import Balance, measure_imbalance
from attnflow.flow.jit import entry, kernel
from attnflow.flow.laplacian import combine, dot, solve_roughly
from attnflow.flow.simd import LANES, load, maximum, minimum, splat, store, total, where

# No potential moves farther than this in a step.
_REACH = 100.0


@entry
def balance_quickly(state: Balance, goal: float) -> bool:
    """Move the potentials until the imbalances add up to `goal`. Returns whether they do."""
    error = measure_imbalance(state)
    # The sure method costs O(T^3) a step, so a larger network is worth more tries.
    for _ in range(40 + state.free.shape[1]):
        if error <= goal:
            break
        _tie(state, error)
        _weigh(state, 0.01 * min(error, 1.0))
        solve_roughly(state.system, state.imbalance, state.step, 0.1)
        error = _search_line(state, goal)
    return error <= goal


@kernel
def _tie(state: Balance, error: float) -> None:
    """Hold each node back in proportion to its imbalance, which bounds its move.

    Otherwise rounding error on a node that hangs by an edge of 1e-40 would fling it to 1e30.
    """
    spread = error / state.imbalance.size
    for level in range(1, len(state.free)):
        for j in range(0, state.free.shape[2], LANES):
            imbalance = load(state.imbalance[level], j)
            size = maximum(imbalance, 0.0 - imbalance) + spread
            store(state.system.tie[level], j, size * (1 / _REACH))


@kernel
def _weigh(state: Balance, floor: float) -> None:
    """Set the Hessian. An empty or full edge counts by a small `floor`, to keep nodes joined."""
    n_layers, n_tokens, width = state.free.shape
    for layer in range(n_layers):
        tails, heads = state.system.degree[layer], state.system.degree[layer + 1]
        low = state.potential[layer + 1]
        for j in range(0, width, LANES):
            store(heads, j, load(state.system.tie[layer + 1], j))
        for i in range(n_tokens):
            free, high, degree = state.free[layer, i], state.potential[layer, i], splat(0.0)
            for j in range(0, width, LANES):
                drop = high - load(low, j)
                weight = load(free, j) * where(minimum(drop, 1.0 - drop) < 0.0, floor, 1.0)
                store(state.system.weight[layer, i], j, weight)
                store(heads, j, load(heads, j) + weight)
                degree += weight
            tails[i] += total(degree)


@kernel
def _search_line(state: Balance, goal: float) -> float:
    """Move along the step until the slope has halved in size. Returns the error there."""
    combine(state.start, state.potential, 0.0, state.potential)
    initial = dot(state.imbalance, state.step)
    low, low_slope, high, high_slope = 0.0, initial, np.inf, 0.0
    length, error = 1.0, np.inf
    for _ in range(20):
        combine(state.potential, state.start, length, state.step)
        error = measure_imbalance(state)
        slope = dot(state.imbalance, state.step)
        if abs(slope) <= initial / 2 or error <= goal:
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
