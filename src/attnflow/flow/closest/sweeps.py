"""A cheap preconditioner for the Laplacian: one sweep back through the levels and one forward.

It is the factorisation that eliminates the last level first, and keeps of all the fill only what
falls on the diagonal. With Eisenstat's (1981) rearrangement its two sweeps replace the product with
the matrix. That is enough where attention is spread out, or the network shallow.

All of it is in float32, which is nearly twice as quick and enough for a step's direction.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.flow.closest.chain import Chain, link_levels, new_chain, shift, solve_chain
from attnflow.flow.closest.laplacian import Laplacian, depth, heads_of, inner, tails_of, tiles_from
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import add_to
from attnflow.flow.simd.tiles import by_column, by_row, column_sums, load_tile, row_sums
from attnflow.flow.simd.vectors import LANES, is_set, load, maximum, single, store, total


class Sweeps(NamedTuple):
    """Each is a node array, in float32."""

    received: Floats  # the weight of the edges in, and the tie
    pivot: Floats
    inverse: Floats  # of the pivot; 0 on the ground
    surplus: Floats  # twice the pivot, less the node's degree
    # Work space.
    pulls: Floats  # all 0 between sweeps
    back: Floats
    residual: Floats
    direction: Floats
    move: Floats
    product: Floats
    chain: Chain


@entry
def new_sweeps(n_layers: int, width: int) -> Sweeps:
    n = np.zeros((10, (n_layers + 1) * width), np.float32)
    return Sweeps(
        n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], new_chain(n_layers, width)
    )


@kernel
def prepare(system: Laplacian, sweeps: Sweeps, right: Floats) -> None:
    """Find the pivots, and sweep the right side back."""
    received, pivot, inverse, surplus, _, _, residual, _, _, _, _ = sweeps
    for n in inner(system):
        store(received, n, load(system.tie, n))
    for level in range(depth(system) - 1, 0, -1):
        for i in tails_of(system, level - 1, level):
            for tile in tiles_from(system, i):
                add_to(
                    received, heads_of(system, tile), column_sums(load_tile(system.weight, tile))
                )
        for i in tails_of(system, level, level + 1):
            sent = lost = pulls = by_row(single(0.0))
            for tile in tiles_from(system, i):
                weight, j = load_tile(system.weight, tile), heads_of(system, tile)
                sent += weight
                lost += weight * (weight * by_column(load(inverse, j)))
                pulls += weight * by_column(load(residual, j))
            own = load(received, i) + maximum(row_sums(sent - lost), 0.0)
            store(pivot, i, own)
            store(inverse, i, 1.0 / own)
            store(surplus, i, own - row_sums(lost))
            store(residual, i, (single(load(right, i)) + row_sums(pulls)) * load(inverse, i))


@kernel
def solve_by_sweeps(
    system: Laplacian, sweeps: Sweeps, out: Floats, accuracy: float, iterations: int
) -> bool:
    """Conjugate gradients, after `prepare`. Returns whether they reach the accuracy."""
    pivot, residual, chain = sweeps.pivot, sweeps.residual, sweeps.chain
    link_levels(system, chain, sweeps.received)
    size = solve_chain(system, chain, pivot, residual)
    goal = size * accuracy**2
    for n in inner(system):
        store(sweeps.direction, n, 0.0)
    kept = 0.0
    for _ in range(iterations):
        _turn(system, sweeps, kept)
        curvature = _sweep(system, sweeps)
        if is_set(system.halt) or not curvature > 0:
            break
        length = size / curvature
        for n in inner(system):
            add_to(out, n, load(sweeps.move, n) * length)
            store(residual, n, load(residual, n) - load(sweeps.product, n) * length)
        size, previous = solve_chain(system, chain, pivot, residual), size
        if size <= goal:
            return True
        kept = size / previous
    return False


@kernel
def _turn(system: Laplacian, sweeps: Sweeps, kept: float) -> None:
    """Set the next direction: the preconditioned residual, and a part of the last direction."""
    for level in range(1, depth(system)):
        for n in tails_of(system, level, level + 1):
            pivot = load(sweeps.pivot, n)
            new = pivot * load(sweeps.residual, n) + shift(sweeps.chain, level, n, pivot)
            store(sweeps.direction, n, new + load(sweeps.direction, n) * kept)


@kernel
def _sweep(system: Laplacian, sweeps: Sweeps) -> float:
    """Sweep `direction` forward into `move`, and the matrix times that back into `product`.

    Returns the product of `direction` and `product`.
    """
    _, _, inverse, surplus, pulls, back, _, direction, move, product, _ = sweeps
    last, curvature = system.starts[-2], single(0.0)
    for i in inner(system):
        moved = (load(direction, i) + load(pulls, i)) * load(inverse, i)
        store(move, i, moved)
        store(pulls, i, 0.0)
        if i < last:
            for tile in tiles_from(system, i):
                pull = column_sums(load_tile(system.weight, tile) * by_row(moved))
                add_to(pulls, heads_of(system, tile), pull)
    for i in range(system.starts[-1] - LANES, 0, -LANES):
        own = load(direction, i) - load(surplus, i) * load(move, i)
        if i < last:
            heads = by_row(single(0.0))
            for tile in tiles_from(system, i):
                pull = by_column(load(back, heads_of(system, tile)))
                heads += load_tile(system.weight, tile) * pull
            own += row_sums(heads)
        store(back, i, own * load(inverse, i))
        store(product, i, load(back, i) + load(move, i))
        curvature += load(direction, i) * load(product, i)
    return float(total(curvature))
