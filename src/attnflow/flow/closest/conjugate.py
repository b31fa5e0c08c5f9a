"""Conjugate gradients on the Laplacian, with a preconditioner as strong as the network needs."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.elimination import Factor, eliminate, new_factor, substitute
from attnflow.flow.closest.laplacian import Laplacian, combine, dot, inner, multiply
from attnflow.flow.closest.sweeps import Sweeps, new_sweeps, prepare, solve_by_sweeps
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.simd.vectors import is_set, store

# Thresholds for elimination. The first stands for none: sweeps alone.
SWEEPS, _COARSE, FINE = 1.0, 0.1, 0.005
# Beyond these, a stronger preconditioner is the quicker way.
MOST_SWEEPS, _ITERATIONS = 70.0, 50


class Conjugate(NamedTuple):
    """Work space."""

    sweeps: Sweeps
    factor: Factor
    residual: Floats
    direction: Floats
    product: Floats


@entry
def new_conjugate(n_layers: int, width: int) -> Conjugate:
    nodes = np.zeros((3, (n_layers + 1) * width))
    sweeps, factor = new_sweeps(n_layers, width), new_factor(n_layers, width)
    return Conjugate(sweeps, factor, nodes[0], nodes[1], nodes[2])


@routine
def solve(
    system: Laplacian,
    work: Conjugate,
    right: Floats,
    out: Floats,
    accuracy: float,
    threshold: float,
    most_sweeps: float,
) -> float:
    """Shrink the residual to `accuracy` of its size, and return the threshold for the next system.

    If that takes too long, `out` is as far as it came, and the next threshold is lower.
    """
    for n in inner(system):
        store(out, n, 0.0)
    prepare(system, work.sweeps, right)
    if threshold == SWEEPS:
        solved = solve_by_sweeps(system, work.sweeps, out, accuracy, int(most_sweeps))
        return SWEEPS if solved else _COARSE
    count = eliminate(system, work.sweeps, threshold, work.factor)
    combine(system, work.residual, right, 0.0, right)
    return threshold if _solve_by_factor(system, work, count, out, accuracy) else threshold / 4


@kernel
def _solve_by_factor(
    system: Laplacian, work: Conjugate, count: int, out: Floats, accuracy: float
) -> bool:
    _, factor, residual, direction, product = work
    substitute(system, factor, count, residual, direction)
    size = dot(system, residual, direction)
    goal = size * accuracy**2
    for _ in range(_ITERATIONS):
        multiply(system, direction, product)
        curvature = dot(system, direction, product)
        if is_set(system.halt) or not curvature > 0:
            break
        combine(system, out, out, size / curvature, direction)
        combine(system, residual, residual, -size / curvature, product)
        substitute(system, factor, count, residual, product)
        size, previous = dot(system, residual, product), size
        if size <= goal:
            break
        combine(system, direction, product, size / previous, direction)
    return size <= goal
