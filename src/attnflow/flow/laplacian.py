"""The Laplacian of a layered network whose first and last level are held at zero.

`weight[l, i, j]` joins node `i` of level `l` to node `j` of level `l + 1`. Node arrays are
(L + 1, W), and only their inner levels are unknown.
"""

from typing import NamedTuple

import numpy as np

from attnflow.arrays import Floats
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd import LANES, load, splat, store, total


class Laplacian(NamedTuple):
    weight: Floats
    tie: Floats  # the weight that holds each node to zero; it must be positive
    degree: Floats  # the sum of a node's weights, its tie included
    # Work space for conjugate gradients.
    inverse: Floats
    residual: Floats
    direction: Floats
    swept: Floats
    product: Floats


@entry
def new_laplacian(weight: Floats) -> Laplacian:
    nodes = np.zeros((7, weight.shape[0] + 1, weight.shape[2]))
    return Laplacian(weight, nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], nodes[5], nodes[6])


@kernel
def dot(a: Floats, b: Floats) -> float:
    """The product of two node arrays over the inner levels."""
    lanes = splat(0.0)
    for level in range(1, len(a) - 1):
        for j in range(0, a.shape[1], LANES):
            lanes += load(a[level], j) * load(b[level], j)
    return float(total(lanes))


@kernel
def combine(out: Floats, a: Floats, factor: float, b: Floats) -> None:
    """`out = a + factor * b` on the inner levels."""
    for level in range(1, len(out) - 1):
        for j in range(0, out.shape[1], LANES):
            store(out[level], j, load(a[level], j) + load(b[level], j) * factor)


@kernel
def solve_roughly(system: Laplacian, right: Floats, out: Floats, accuracy: float) -> None:
    """Conjugate gradients, until the residual has shrunk to `accuracy` of its size.

    The preconditioner is a Gauss-Seidel sweep down the levels and one back up. With Eisenstat's
    (1981) rearrangement the two sweeps replace the product with the matrix, so a step costs no
    more than with Jacobi's preconditioner, and far fewer are needed.
    """
    _, _, degree, inverse, residual, direction, swept, product = system
    for level in range(1, len(out) - 1):
        for j in range(0, out.shape[1], LANES):
            store(inverse[level], j, 1.0 / load(degree[level], j))
            store(residual[level], j, load(right[level], j))
            store(direction[level], j, 0.0)
            store(out[level], j, 0.0)
    _sweep_forward(system, residual)
    size, previous = _residual_size(system), np.inf
    goal = size * accuracy**2
    for _ in range(10 + 4 * len(out)):
        if not size > goal:
            break
        for level in range(1, len(out) - 1):
            for j in range(0, out.shape[1], LANES):
                scaled = load(degree[level], j) * load(residual[level], j)
                store(direction[level], j, scaled + load(direction[level], j) * (size / previous))
        _sweep_back(system)
        _sweep_forward(system, product)
        combine(product, product, 1.0, swept)
        curvature = dot(direction, product)
        if not curvature > 0:
            break
        combine(out, out, size / curvature, swept)
        combine(residual, residual, -size / curvature, product)
        size, previous = _residual_size(system), size


@kernel
def _residual_size(system: Laplacian) -> float:
    size = splat(0.0)
    for level in range(1, len(system.weight)):
        for j in range(0, system.weight.shape[2], LANES):
            residual = load(system.residual[level], j)
            size += residual * residual * load(system.degree[level], j)
    return float(total(size))


@kernel
def _sweep_back(system: Laplacian) -> None:
    """Solve the upper triangle for `swept`, and keep in `product` what the next level added."""
    n_layers, n_tokens, width = system.weight.shape
    for level in range(n_layers - 1, 0, -1):
        swept, product, heads = system.swept[level], system.product[level], system.swept[level + 1]
        for i in range(n_tokens):
            pull, weight = splat(0.0), system.weight[level, i]
            if level + 1 < n_layers:
                for j in range(0, width, LANES):
                    pull += load(weight, j) * load(heads, j)
            product[i] = -total(pull)
        for j in range(0, width, LANES):
            pulled = load(system.direction[level], j) - load(product, j)
            store(swept, j, pulled * load(system.inverse[level], j))


@kernel
def _sweep_forward(system: Laplacian, nodes: Floats) -> None:
    """Solve the lower triangle, in place."""
    n_layers, n_tokens, width = system.weight.shape
    for level in range(1, n_layers):
        weight, tails = system.weight[level - 1], nodes[level - 1]
        for j in range(0, width, LANES):
            pull = load(nodes[level], j)
            if level > 1:
                for i in range(n_tokens):
                    pull += load(weight[i], j) * tails[i]
            store(nodes[level], j, pull * load(system.inverse[level], j))
