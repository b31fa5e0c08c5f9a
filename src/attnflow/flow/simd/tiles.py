"""Four rows of an edge matrix at a time, for use in kernels.

A tile takes the arithmetic of a vector. One sum serves four rows, and so does one turn of a loop.
Its `rows` are four from an index, or any four in a tuple.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from attnflow.flow.simd.vectors import LANES, TILE, VECTOR, address, shuffle, unary

_CELLS = range(LANES**2)


def _addresses(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    matrix, rows, column = values[:3]
    width = builder.extract_value(context.make_array(kinds[0])(context, builder, matrix).shape, 1)
    if isinstance(kinds[1], types.Integer):
        rows = [builder.add(rows, rows.type(offset)) for offset in range(LANES)]
    else:
        rows = cgutils.unpack_tuple(builder, rows)
    starts = (builder.add(builder.mul(row, width), column) for row in rows)
    return [address(context, builder, kinds[0], matrix, start) for start in starts]


def _split(builder: Any, tile: Any) -> list[Any]:
    return [shuffle(builder, _CELLS[start : start + LANES], tile) for start in _CELLS[::LANES]]


@intrinsic
def load_tile(typing: Any, matrix: Any, rows: Any, column: Any) -> Any:
    """`matrix[rows, column : column + LANES]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _addresses(context, builder, signature.args, values)
        a, b, c, d = (builder.load(pointer, align=8) for pointer in pointers)
        half = _CELLS[: 2 * LANES]
        return shuffle(builder, _CELLS, shuffle(builder, half, a, b), shuffle(builder, half, c, d))

    return TILE(matrix, rows, types.intp), emit


@intrinsic
def store_tile(typing: Any, matrix: Any, rows: Any, column: Any, tile: Any) -> Any:
    """Where a row is named twice, the first stands."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _addresses(context, builder, signature.args, values)
        for row, pointer in reversed([*zip(_split(builder, values[3]), pointers, strict=True)]):
            builder.store(row, pointer, align=8)
        return context.get_dummy_value()

    return types.none(matrix, rows, types.intp, TILE), emit


@intrinsic
def gather(typing: Any, array: Any, rows: Any) -> Any:
    """The vector `array[rows]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        vector = VECTOR.in_llvm(None)
        for lane, row in enumerate(cgutils.unpack_tuple(builder, values[1])):
            number = builder.load(cgutils.gep_inbounds(builder, data, row))
            vector = builder.insert_element(vector, number, row.type(lane))
        return vector

    return VECTOR(array, rows), emit


def _row_sums(builder: Any, tile: Any) -> Any:
    def fold(a: Any, b: Any, left: list[int], right: list[int]) -> Any:
        return builder.fadd(shuffle(builder, left, a, b), shuffle(builder, right, a, b))

    a, b, c, d = _split(builder, tile)
    upper, lower = (fold(x, y, [0, 4, 2, 6], [1, 5, 3, 7]) for x, y in ((a, b), (c, d)))
    return fold(upper, lower, [0, 1, 6, 7], [2, 3, 4, 5])


def _column_sums(builder: Any, tile: Any) -> Any:
    a, b, c, d = _split(builder, tile)
    return builder.fadd(builder.fadd(a, b), builder.fadd(c, d))


# From a vector with a number for each row, or for each column; or from one number for all.
by_row = unary(TILE, lambda builder, v: shuffle(builder, (n // LANES for n in _CELLS), v))
by_column = unary(TILE, lambda builder, v: shuffle(builder, (n % LANES for n in _CELLS), v))
row_sums = unary(VECTOR, _row_sums)
column_sums = unary(VECTOR, _column_sums)
