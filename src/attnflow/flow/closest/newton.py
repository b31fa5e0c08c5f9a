"""The quick way to the closest flow's potentials: semismooth Newton steps.

The imbalances are the gradient of a convex function of the potentials, and its Hessian is the
Laplacian of the edges that are neither empty nor full. A step costs O(L T^2), and an encoder's
head takes about eight. On deep, sharply peaked networks conjugate gradients are slow, and the steps
turn to exact solves, at O(L T^3). If those stall too, `interior.py` takes over.
"""

import numpy as np

from attnflow.flow.closest.balance import Balance, measure_imbalance
from attnflow.flow.closest.elimination import new_band, solve_exactly
from attnflow.flow.closest.laplacian import combine, dot, solve_roughly
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import add_to, clip, inner, size_of
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums, store_tile
from attnflow.flow.simd.vectors import LANES, is_set, load, maximum, store, where

# No potential moves farther than this in a step.
_REACH = 100.0
_STEPS = 100


@entry
def balance_quickly(state: Balance, goal: float) -> bool:
    """Move the potentials until the imbalances add up to `goal`. Returns whether they do."""
    error, exactly, band = measure_imbalance(state), False, new_band(state.free[:1])
    for _ in range(_STEPS):
        if error <= goal or is_set(state.system.halt):
            break
        _tie(state, error)
        _weigh(state, (1e-3 if exactly else 1e-2) * min(error, 1.0))
        if exactly:
            solve_exactly(state.system, band, state.imbalance, state.step)
        elif not solve_roughly(state.system, state.imbalance, state.step, _accuracy(error, goal)):
            exactly, band = True, new_band(state.free)
        error = _search_line(state, goal)
    return error <= goal


@kernel
def _accuracy(error: float, goal: float) -> float:
    """Early steps change which edges are full, so their systems deserve only a rough solution."""
    return 0.1 if error > 1e-3 else min(max(0.3 * goal / error, 0.01), 0.1)


@kernel
def _tie(state: Balance, error: float) -> None:
    """Hold each node back in proportion to its imbalance, which bounds its move.

    Otherwise rounding error on a node that hangs by an edge of 1e-40 would fling it to 1e30.
    """
    spread = error / state.imbalance.size
    for n in inner(state.imbalance):
        store(state.system.tie, n, (size_of(load(state.imbalance, n)) + spread) * (1 / _REACH))


@kernel
def _weigh(state: Balance, floor: float) -> None:
    """Set the Hessian. An empty or full edge counts by a small `floor`, to keep nodes joined."""
    n_layers, width, _ = state.free.shape
    weights, degree = state.system.weight, state.system.degree
    for n in inner(degree):
        store(degree, n, load(state.system.tie, n))
    for layer in range(n_layers):
        low = state.potential[layer + 1]
        for i in range(0, width, LANES):
            high, sums = by_row(load(state.potential[layer], i)), by_row(0.0)
            for j in range(0, width, LANES):
                drop = high - by_column(load(low, j))
                stiffness = maximum(where(drop == clip(drop), 1.0, 0.0), floor)
                weight = load_tile(state.free[layer], i, j) * stiffness
                store_tile(weights[layer], i, j, weight)
                add_to(degree[layer + 1], j, column_sums(weight))
                sums += weight
            add_to(degree[layer], i, row_sums(sums))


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
