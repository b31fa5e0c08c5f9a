"""The Laplacian of a layered network whose first and last level are held at zero.

`weight[l, i, j]` joins node `i` of level `l` to node `j` of level `l + 1`. Node arrays are
(L + 1, W), and only their inner levels are unknown.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import add_to, inner
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
from attnflow.flow.simd.vectors import LANES, is_set, load, splat, store, total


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
    halt: Ints  # Once it is set, every method gives up.


@entry
def new_laplacian(weight: Floats, halt: Ints) -> Laplacian:
    nodes = np.zeros((7, weight.shape[0] + 1, weight.shape[2]))
    return Laplacian(
        weight, nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], nodes[5], nodes[6], halt
    )


@kernel
def dot(a: Floats, b: Floats) -> float:
    """The product of two node arrays over the inner levels."""
    lanes = splat(0.0)
    for n in inner(a):
        lanes += load(a, n) * load(b, n)
    return float(total(lanes))


@kernel
def combine(out: Floats, a: Floats, factor: float, b: Floats) -> None:
    """`out = a + factor * b` on the inner levels."""
    for n in inner(out):
        store(out, n, load(a, n) + load(b, n) * factor)


@kernel
def solve_roughly(system: Laplacian, right: Floats, out: Floats, accuracy: float) -> bool:
    """Conjugate gradients, until the residual has shrunk to `accuracy` of its size.

    The preconditioner is a Gauss-Seidel sweep down the levels and one back up. With Eisenstat's
    (1981) rearrangement the two sweeps replace the product with the matrix, so a step costs no
    more than with Jacobi's preconditioner, and far fewer are needed.

    Returns false if it has spent as long as an exact solve would take, and is not there yet.
    """
    _, _, degree, inverse, residual, direction, swept, product, halt = system
    for n in inner(out):
        store(inverse, n, 1.0 / load(degree, n))
        store(residual, n, load(right, n))
        store(direction, n, 0.0)
        store(out, n, 0.0)
    _sweep_forward(system, residual)
    size, previous = _residual_size(system), np.inf
    goal = size * accuracy**2
    for _ in range(10 + out.shape[1]):
        if is_set(halt) or not size > goal:
            break
        for n in inner(out):
            scaled = load(degree, n) * load(residual, n)
            store(direction, n, scaled + load(direction, n) * (size / previous))
        _sweep_back(system)
        _sweep_forward(system, product)
        combine(product, product, 1.0, swept)
        curvature = dot(direction, product)
        if not curvature > 0:
            break
        for n in inner(out):
            add_to(out, n, load(swept, n) * (size / curvature))
            add_to(residual, n, load(product, n) * (-size / curvature))
        size, previous = _residual_size(system), size
    return size <= goal


@kernel
def _residual_size(system: Laplacian) -> float:
    size = splat(0.0)
    for n in inner(system.residual):
        size += load(system.residual, n) * load(system.residual, n) * load(system.degree, n)
    return float(total(size))


@kernel
def _sweep_back(system: Laplacian) -> None:
    """Solve the upper triangle for `swept`, and keep in `product` what the next level added."""
    n_layers, width, _ = system.weight.shape
    for level in range(n_layers - 1, 0, -1):
        heads = system.swept[level + 1]
        for i in range(0, width, LANES):
            pulls = by_row(0.0)
            for j in range(0, width if level + 1 < n_layers else 0, LANES):
                pulls += load_tile(system.weight[level], i, j) * by_column(load(heads, j))
            pull, n = row_sums(pulls), level * width + i
            store(system.product, n, 0.0 - pull)
            store(system.swept, n, (load(system.direction, n) + pull) * load(system.inverse, n))


@kernel
def _sweep_forward(system: Laplacian, nodes: Floats) -> None:
    """Solve the lower triangle, in place."""
    n_layers, width, _ = system.weight.shape
    for level in range(1, n_layers):
        heads = nodes[level]
        for i in range(0, width if level > 1 else 0, LANES):
            tails = by_row(load(nodes[level - 1], i))
            for j in range(0, width, LANES):
                add_to(heads, j, column_sums(load_tile(system.weight[level - 1], i, j) * tails))
        for j in range(0, width, LANES):
            store(heads, j, load(heads, j) * load(system.inverse[level], j))
