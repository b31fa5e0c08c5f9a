"""The direct solution of a narrow network's Laplacian: Cholesky's method on tiles.

The odd levels are eliminated first. No edge joins two of their nodes, so no pivot waits for
another. That leaves the even levels as a band, whose vectors are eliminated from the first to the
last. The work grows with the cube of the width, but for a deep network of a few dozen tokens it is
less than that of conjugate gradients.

As in `elimination.py`, a pivot is the sum of its node's remaining weights, so float32 is enough.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from attnflow.core.arrays import Floats
from attnflow.flow.closest.laplacian import (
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
from attnflow.flow.closest.outline import (
    Outline,
    empty_row,
    extend_row,
    neighbour_of,
    new_outline,
    rank_of,
    row_of,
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
    load_rows,
    load_tile,
    row_sums,
    store_tile,
    transposed,
)
from attnflow.flow.simd.vectors import (
    LANES,
    lane,
    load,
    maximum,
    multiply_add,
    single,
    store,
    to_bits,
    vector,
)

# The mean number of tiles in a row that there is room for. A longer row would never pay.
_LONGEST = 48


class Band(NamedTuple):
    """A tile holds weights, as `[neighbour, node]`. Once its row is eliminated, it holds those
    weights over the pivots, as `[node, neighbour]`, and an even row's first tile holds how its four
    nodes were mixed. Either way round, a product of tiles then needs the fewest shuffles.
    """

    outline: Outline
    tiles: Floats
    # Node arrays.
    tie: Floats
    right: Floats


@entry
def new_band(n_layers: int, width: int) -> Band:
    n_vectors = (n_layers + 1) * width // LANES
    tiles = np.empty((n_vectors * min(2 * width // LANES, _LONGEST), CELLS), np.float32)
    nodes = np.zeros((2, n_vectors * LANES), np.float32)
    return Band(new_outline(n_vectors, len(tiles)), tiles, nodes[0], nodes[1])


@kernel
def cost_in_sweeps(system: Laplacian, band: Band) -> float:
    """How many iterations with sweeps take as long as `solve_band`, by fitted counts of cycles."""
    direct, sweep = 0.0, 10.0 * count_tiles(system) + 40.0 * depth(system)
    for i in inner(system):
        first, stop = row_of(band.outline, i)
        direct += 4 * (stop - first) ** 2 + 30 * (stop - first) + 220
        sweep += 30
    return direct / sweep


@routine
def solve_band(system: Laplacian, band: Band, right: Floats, out: Floats) -> None:
    """Solve the system, after `draw_outline`."""
    _enter(system, band, right)
    for level in range(1, depth(system), 2):
        for i in tails_of(system, level, level + 1):
            _eliminate_odd(band, i)
    for level in range(2, depth(system), 2):
        for i in tails_of(system, level, level + 1):
            _eliminate_even(band, i)
    for level in range((depth(system) - 1) // 2 * 2, 0, -2):
        for i in range(system.starts[level + 1] - LANES, system.starts[level] - 1, -LANES):
            store(out, i, _solve_even(band, i))
    for level in range(1, depth(system), 2):
        for i in tails_of(system, level, level + 1):
            first, stop = row_of(band.outline, i)
            store(out, i, _substitute(band, i, first, stop))


@kernel
def _enter(system: Laplacian, band: Band, right: Floats) -> None:
    tie_to_ends(system, band.tie)
    for level in range(1, depth(system)):
        for i in tails_of(system, level, level + 1):
            store(band.right, i, load(right, i))
            if level % 2:
                empty_row(band.outline, i)
            else:
                first, stop = row_of(band.outline, i)
                for tile in range(first, stop):
                    store_tile(band.tiles, tile, NEGLIGIBLE)
    for level in range(1, depth(system) - 1):
        for i in tails_of(system, level, level + 1):
            for tile in tiles_from(system, i):
                weight, j = load_tile(system.weight, tile), heads_of(system, tile)
                if level % 2:
                    _enter_tile(band, i, j, transposed(weight))
                else:
                    _enter_tile(band, j, i, weight)


@kernel
def _enter_tile(band: Band, odd: int, even: int, weight: Any) -> None:
    """A tile whose edges are all empty or full is left out: in a deep decoder, nearly half."""
    kept = to_bits(weight > NEGLIGIBLE) != 0
    store_tile(band.tiles, extend_row(band.outline, odd, even, kept), weight)


@kernel
def _eliminate_odd(band: Band, i: int) -> None:
    first, stop = row_of(band.outline, i)
    inverse = 1.0 / _weight_out(band, i, first, stop)
    tie, right = load(band.tie, i), load(band.right, i)
    store(band.right, i, right * inverse)
    for tile in range(first, stop):
        weight = load_tile(band.tiles, tile)
        _pass_on(band, first, tile, weight, inverse, by_row(tie), by_row(right))


@kernel
def _eliminate_even(band: Band, i: int) -> None:
    own, stop = row_of(band.outline, i)
    mixing, inverse = _factor_diagonal(band.tiles[uint64(own)], _weight_out(band, i, own + 1, stop))
    store_tile(band.tiles, own, from_rows(mixing[0], mixing[1], mixing[2], mixing[3]))
    tie, right = _mix(load(band.tie, i), mixing), _mix(load(band.right, i), mixing)
    store(band.right, i, right * inverse)
    for tile in range(own + 1, stop):
        weight = add_product(0.0, load_tile(band.tiles, tile), mixing)
        _pass_on(band, own + 1, tile, weight, inverse, by_row(tie), by_row(right))


@kernel
def _weight_out(band: Band, i: int, first: int, stop: int) -> Any:
    """Each node's weight to the ground and to other vectors."""
    weight = by_row(single(0.0))
    for tile in range(first, stop):
        weight += load_tile(band.tiles, tile)
    return load(band.tie, i) + column_sums(weight)


@kernel
def _factor_diagonal(cells: Floats, weight_out: Any) -> Any:
    """Eliminate a vector's four nodes from each other's rows. `cells` are the weights among them.

    Returns four rows, whose `[a][b]` is the part of node `a`'s row that node `b`'s row takes on;
    and the inverses of the pivots.
    """
    a, b, c, d = lane(weight_out, 0), lane(weight_out, 1), lane(weight_out, 2), lane(weight_out, 3)
    ab, ac, ad, bc, bd, cd = cells[1], cells[2], cells[3], cells[6], cells[7], cells[11]
    one = float32(1)
    over_a = one / (a + (ab + ac + ad))
    a_b, a_c, a_d = ab * over_a, ac * over_a, ad * over_a
    b, c, d = b + a_b * a, c + a_c * a, d + a_d * a
    bc, bd, cd = bc + a_b * ac, bd + a_b * ad, cd + a_c * ad
    over_b = one / (b + bc + bd)
    b_c, b_d = bc * over_b, bd * over_b
    c, d, cd = c + b_c * b, d + b_d * b, cd + b_c * bd
    over_c = one / (c + cd)
    c_d = cd * over_c
    from_c = vector(0, 0, 1, c_d)
    from_b = vector(0, 1, 0, b_d) + from_c * b_c
    from_a = vector(1, 0, 0, a_d) + from_b * a_b + from_c * a_c
    from_a, from_b = maximum(from_a, NEGLIGIBLE), maximum(from_b, NEGLIGIBLE)
    mixing = from_a, from_b, maximum(from_c, NEGLIGIBLE), vector(0, 0, 0, one)
    return mixing, vector(over_a, over_b, over_c, one / (d + c_d * c))


@kernel
def _mix(amounts: Any, mixing: Any) -> Any:
    """`amounts @ mixing`"""
    upper = mixing[0] * lane(amounts, 0) + mixing[1] * lane(amounts, 1)
    return upper + (mixing[2] * lane(amounts, 2) + mixing[3] * lane(amounts, 3))


@kernel
def _pass_on(
    band: Band, first: int, tile: int, weight: Any, inverse: Any, tie: Any, right: Any
) -> None:
    """Give a neighbour its part of a vector's ties and right sides, and of the vector's edges to
    the neighbours so far, from the tile `first` on.
    """
    tiles, j = band.tiles, neighbour_of(band.outline, tile)
    parts = transposed(maximum(weight * by_column(inverse), NEGLIGIBLE))
    store_tile(tiles, tile, parts)
    add_to(band.tie, j, column_sums(parts * tie))
    add_to(band.right, j, column_sums(parts * right))
    rank = rank_of(band.outline, j)
    for earlier in range(first, tile + 1):
        joining = band.outline.origins[uint64(earlier)] + rank
        joined = add_product(load_tile(tiles, joining), weight, load_rows(tiles, earlier))
        store_tile(tiles, joining, joined)


@kernel
def _solve_even(band: Band, i: int) -> Any:
    """The solution also replaces the vector's right side, for its neighbours to read."""
    own, stop = row_of(band.outline, i)
    mixed = _substitute(band, i, own + 1, stop)
    solution = row_sums(load_tile(band.tiles, own) * by_column(mixed))
    store(band.right, i, solution)
    return solution


@kernel
def _substitute(band: Band, i: int, first: int, stop: int) -> Any:
    """A vector's solution, from those of the neighbours on these tiles."""
    pulls = by_row(single(0.0))
    for tile in range(stop - 1, first - 1, -1):
        solved = load(band.right, neighbour_of(band.outline, tile))
        pulls = multiply_add(load_tile(band.tiles, tile), by_column(solved), pulls)
    return load(band.right, i) + row_sums(pulls)
