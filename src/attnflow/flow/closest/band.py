"""The direct solution of a narrow network's Laplacian: Cholesky's method on a band of tiles.

Vectors of nodes are eliminated from the first to the last. A vector's neighbours then lie among the
next few, so its row of tiles is short. The work grows with the cube of the width, but for a deep
network of a few dozen tokens it is less than that of conjugate gradients.

As in `elimination.py`, a pivot is the sum of its node's remaining weights, so float32 is enough.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from attnflow.core.arrays import Floats, Ints
from attnflow.flow.closest.laplacian import (
    GROUND,
    NEGLIGIBLE,
    Laplacian,
    count_tiles,
    depth,
    heads_of,
    inner,
    tails_of,
    tie_to_ends,
    tiles_from,
)
from attnflow.flow.jit import entry, kernel, routine
from attnflow.flow.simd.rows import add_to
from attnflow.flow.simd.tiles import (
    CELLS,
    add_product,
    by_column,
    by_row,
    column_sums,
    from_rows,
    load_tile,
    row_sums,
    store_tile,
)
from attnflow.flow.simd.vectors import LANES, load, maximum, single, store, vector

# The mean number of tiles in a row that there is room for. A longer row would never pay.
_LONGEST = 48


class Band(NamedTuple):
    """The upper triangle. A row's `k`th tile has its edges to the vector `k` places on."""

    firsts: Ints  # for each vector of nodes, its first tile; one more entry ends the last
    tiles: Floats  # Once a row is eliminated, its first tile holds how its four nodes were mixed.
    # Node arrays.
    tie: Floats
    inverse: Floats  # of the pivot
    right: Floats


@entry
def new_band(n_layers: int, width: int) -> Band:
    n_vectors = (n_layers + 1) * width // LANES
    tiles = np.empty((n_vectors * min(2 * width // LANES, _LONGEST), CELLS), np.float32)
    nodes = np.zeros((3, n_vectors * LANES), np.float32)
    return Band(np.zeros(n_vectors, np.int64), tiles, nodes[0], nodes[1], nodes[2])


@kernel
def outline(system: Laplacian, band: Band) -> bool:
    """Find how far each row reaches. Returns whether there is room for them all."""
    count = farthest = 0
    for i in inner(system):
        farthest = max(farthest, i)
        for tile in tiles_from(system, i):
            farthest = max(farthest, heads_of(system, tile))
        count += (farthest - i) // LANES + 1
        band.firsts[i // LANES + 1] = count
    return count <= len(band.tiles)


@kernel
def cost_in_sweeps(system: Laplacian, band: Band) -> float:
    """How many iterations with sweeps take as long as `solve_band`, by fitted counts of cycles."""
    direct, sweep = 0.0, 10.0 * count_tiles(system) + 40.0 * depth(system)
    for i in inner(system):
        first, stop = _row(band, i)
        direct += 5 * (stop - first) ** 2 + 32 * (stop - first) + 300
        sweep += 30
    return direct / sweep


@routine
def solve_band(system: Laplacian, band: Band, right: Floats, out: Floats) -> None:
    """Solve the system, after `outline`."""
    _enter(system, band, right)
    for i in inner(system):
        _mix_row(band, i, _factor_diagonal(band, i))
        _join_neighbours(band, i)
    for i in range(system.starts[-1] - LANES, GROUND, -LANES):
        _substitute(band, i)
        store(out, i, load(band.right, i))


@kernel
def _row(band: Band, i: int) -> tuple[int, int]:
    """The first tile of the vector from node `i`, and the end of its tiles."""
    return band.firsts[uint64(i >> 2)], band.firsts[uint64((i >> 2) + 1)]


@kernel
def _enter(system: Laplacian, band: Band, right: Floats) -> None:
    tie_to_ends(system, band.tie)
    for i in inner(system):
        store(band.right, i, load(right, i))
    for tile in range(band.firsts[system.starts[-1] // LANES]):
        store_tile(band.tiles, tile, NEGLIGIBLE)
    for i in tails_of(system, 1, depth(system) - 1):
        first, _ = _row(band, i)
        for tile in tiles_from(system, i):
            place = first + ((heads_of(system, tile) - i) >> 2)
            store_tile(band.tiles, place, load_tile(system.weight, tile))


@kernel
def _factor_diagonal(band: Band, i: int) -> Any:
    """Eliminate a vector's four nodes from each other's rows, and set their pivots.

    Returns a tile whose cell `[a, b]` is the part of node `a`'s row that node `b`'s row takes on.
    """
    first, stop = _row(band, i)
    onward = by_row(single(0.0))
    for tile in range(first + 1, stop):
        onward += load_tile(band.tiles, tile)
    store(band.inverse, i, load(band.tie, i) + row_sums(onward))
    # For the nodes a to d: the weights out of the vector, and those of the edges between them.
    a, b = band.inverse[uint64(i)], band.inverse[uint64(i + 1)]
    c, d = band.inverse[uint64(i + 2)], band.inverse[uint64(i + 3)]
    cells, one = band.tiles[uint64(first)], float32(1)
    ab, ac, ad, bc, bd, cd = cells[1], cells[2], cells[3], cells[6], cells[7], cells[11]
    over_a = one / (a + (ab + ac + ad))
    a_b, a_c, a_d = ab * over_a, ac * over_a, ad * over_a
    b, c, d = b + a_b * a, c + a_c * a, d + a_d * a
    bc, bd, cd = bc + a_b * ac, bd + a_b * ad, cd + a_c * ad
    over_b = one / (b + bc + bd)
    b_c, b_d = bc * over_b, bd * over_b
    c, d, cd = c + b_c * b, d + b_d * b, cd + b_c * bd
    over_c = one / (c + cd)
    c_d = cd * over_c
    store(band.inverse, i, vector(over_a, over_b, over_c, one / (d + c_d * c)))
    from_c = vector(0, 0, 1, c_d)
    from_b = vector(0, 1, 0, b_d) + from_c * b_c
    from_a = vector(1, 0, 0, a_d) + from_b * a_b + from_c * a_c
    return maximum(from_rows(from_a, from_b, from_c, vector(0, 0, 0, one)), NEGLIGIBLE)


@kernel
def _mix_row(band: Band, i: int, parts: Any) -> None:
    """Apply the diagonal's elimination to the rest of its row, and pass on ties and right sides."""
    first, stop = _row(band, i)
    store_tile(band.tiles, first, parts)
    inverse = load(band.inverse, i)
    tie = by_row(column_sums(parts * by_row(load(band.tie, i))) * inverse)
    right = column_sums(parts * by_row(load(band.right, i))) * inverse
    store(band.right, i, right)
    for tile in range(first + 1, stop):
        mixed, j = add_product(0.0, parts, band.tiles, tile), i + (tile - first) * LANES
        store_tile(band.tiles, tile, mixed)
        add_to(band.tie, j, column_sums(mixed * tie))
        add_to(band.right, j, column_sums(mixed * by_row(right)))


@kernel
def _join_neighbours(band: Band, i: int) -> None:
    """Replace a vector's nodes by edges between each two of their neighbours."""
    (first, stop), tiles = _row(band, i), band.tiles
    inverse = by_row(load(band.inverse, i))
    for near in range(first + 1, stop):
        parts = maximum(load_tile(tiles, near) * inverse, NEGLIGIBLE)
        offset = _row(band, i + (near - first) * LANES)[0] - near
        for far in range(near, stop):
            joined = add_product(load_tile(tiles, far + offset), parts, tiles, far)
            store_tile(tiles, far + offset, joined)


@kernel
def _substitute(band: Band, i: int) -> None:
    """Turn a vector's right side into its solution, from the solutions after it."""
    first, stop = _row(band, i)
    pulls = by_row(single(0.0))
    for tile in range(stop - 1, first, -1):
        pulls += load_tile(band.tiles, tile) * by_column(
            load(band.right, i + (tile - first) * LANES)
        )
    own = load(band.right, i) + row_sums(pulls) * load(band.inverse, i)
    store(band.right, i, row_sums(load_tile(band.tiles, first) * by_column(own)))
