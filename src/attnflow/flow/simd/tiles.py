"""Four rows by four columns of an edge matrix, for use in kernels.

A tile takes the arithmetic of a vector. One sum serves four rows, and so does one turn of a loop.
An array of tiles has the shape (N, CELLS).
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from attnflow.core.arrays import Floats
from attnflow.flow.jit import kernel
from attnflow.flow.simd.vectors import (
    LANES,
    Lanes,
    address,
    convert,
    lanes_of,
    load,
    load_some,
    multiply_add,
    shuffle,
    unary,
)

CELLS = LANES**2
_CELLS = range(CELLS)


def _address(context: Any, builder: Any, kind: Any, tiles: Any, index: Any) -> Any:
    return address(context, builder, kind, tiles, builder.mul(index, index.type(CELLS)), CELLS)


def _split(builder: Any, tile: Any) -> list[Any]:
    return [shuffle(builder, _CELLS[start : start + LANES], tile) for start in _CELLS[::LANES]]


@intrinsic
def load_tile(typing: Any, tiles: Any, index: Any) -> Any:
    """`tiles[index]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, tiles, *values), align=4)

    return lanes_of(tiles, CELLS)(tiles, types.intp), emit


@intrinsic
def store_tile(typing: Any, tiles: Any, index: Any, tile: Any) -> Any:
    """`tiles[index] = tile`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cells = convert(context, builder, values[2], tile, lanes_of(tiles, CELLS))
        builder.store(cells, _address(context, builder, tiles, *values[:2]), align=4)
        return context.get_dummy_value()

    return types.none(tiles, types.intp, tile), emit


@intrinsic
def from_rows(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, rows: Any) -> Any:
        halves = (shuffle(builder, range(2 * LANES), *pair) for pair in (rows[:2], rows[2:]))
        return shuffle(builder, _CELLS, *halves)

    return Lanes(a.element, CELLS)(a, a, a, a), emit


@kernel
def read_tile(matrix: Floats, i: int, j: int) -> Any:
    """From `[i, j]` of a square matrix with no padding. Cells beyond it are 0."""
    return from_rows(
        _read_row(matrix, i, j),
        _read_row(matrix, i + 1, j),
        _read_row(matrix, i + 2, j),
        _read_row(matrix, i + 3, j),
    )


@kernel
def _read_row(matrix: Floats, i: int, j: int) -> Any:
    size = len(matrix)
    return load_some(matrix, min(i, size - 1) * size + j, size - j if i < size else 0)


def _row_sums(builder: Any, tile: Any) -> Any:
    def fold(a: Any, b: Any, left: list[int], right: list[int]) -> Any:
        return builder.fadd(shuffle(builder, left, a, b), shuffle(builder, right, a, b))

    a, b, c, d = _split(builder, tile)
    upper, lower = (fold(x, y, [0, 4, 2, 6], [1, 5, 3, 7]) for x, y in ((a, b), (c, d)))
    return fold(upper, lower, [0, 1, 6, 7], [2, 3, 4, 5])


def _column_sums(builder: Any, tile: Any) -> Any:
    for count in (CELLS // 2, LANES):
        halves = range(count), range(count, 2 * count)
        tile = builder.fadd(*(shuffle(builder, half, tile) for half in halves))
    return tile


# From a vector with a number for each row, or for each column; or from one number for all.
by_row = unary(CELLS, lambda builder, v: shuffle(builder, (n // LANES for n in _CELLS), v))
by_column = unary(CELLS, lambda builder, v: shuffle(builder, (n % LANES for n in _CELLS), v))
row_sums = unary(LANES, _row_sums)
column_sums = unary(LANES, _column_sums)


_TRANSPOSED = [n % LANES * LANES + n // LANES for n in _CELLS]
transposed = unary(CELLS, lambda builder, tile: shuffle(builder, _TRANSPOSED, tile))


def _across(column: int) -> Any:
    """Fills each row with its number in `column`."""
    cells = [n - n % LANES + column for n in _CELLS]
    return unary(CELLS, lambda builder, tile: shuffle(builder, cells, tile))


_across_0, _across_1, _across_2, _across_3 = map(_across, range(LANES))


@kernel
def add_product(base: Any, left: Any, right: Any) -> Any:
    """`base + left @ right`, for `right` as four rows. Quickest in a loop that keeps `left`."""
    base = multiply_add(_across_0(left), by_column(right[0]), base)
    base = multiply_add(_across_1(left), by_column(right[1]), base)
    base = multiply_add(_across_2(left), by_column(right[2]), base)
    return multiply_add(_across_3(left), by_column(right[3]), base)


@kernel
def load_rows(tiles: Floats, index: int) -> Any:
    """`tiles[index]`, as four vectors."""
    start = index * CELLS
    return (
        load(tiles, start),
        load(tiles, start + LANES),
        load(tiles, start + 2 * LANES),
        load(tiles, start + 3 * LANES),
    )
