"""PostgreSQL's binary formats, written from whole arrays with no Python step for each number."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psycopg
from psycopg.adapt import Dumper
from psycopg.pq import Format

from attnflow.core.arrays import Floats, Ints
from attnflow.db.columns import count_rows

COPY_START, COPY_END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"

_REAL, _DOUBLE = psycopg.postgres.types["float4"], psycopg.postgres.types["float8"]
_SIZED_DOUBLE = np.dtype([("size", ">i4"), ("value", ">f8")])
_NUMBERS = {"boolean": "?", "integer": ">i4", "bigint": ">i8", "double precision": ">f8"}
_HEADER_WORDS = 7
_NULL = -1  # in place of a size


class SeriesDumper(Dumper):
    """A two-dimensional array as a real[]."""

    format = Format.BINARY
    oid = _REAL.array_oid

    def dump(self, obj: Any) -> bytes:
        return _series(obj[None])[0, 1:].astype(">i4").tobytes()


class SumsDumper(Dumper):
    """A two-dimensional array as a double precision[]."""

    format = Format.BINARY
    oid = _DOUBLE.array_oid

    def dump(self, obj: Any) -> bytes:
        numbers = np.empty(obj.shape, _SIZED_DOUBLE)
        numbers["size"], numbers["value"] = 8, obj
        return struct.pack(">7i", 2, 0, _DOUBLE.oid, len(obj), 1, obj.shape[1], 1) + bytes(numbers)


def copy_rows(block: Sequence[Any], types: Sequence[str]) -> Iterator[bytes]:
    """A block's rows as part of a COPY stream. Their order may change."""
    for rows in _alike(block):
        part = [column[rows] if isinstance(column, np.ndarray) else column for column in block]
        count = count_rows(part)
        fields = [_field(column, kind, count) for column, kind in zip(part, types, strict=True)]
        start = np.full((count, 1), len(fields), ">i2")
        yield np.concatenate([each.view(np.uint8) for each in (start, *fields)], axis=1).tobytes()


def copy_columns(columns: Sequence[Any], types: Sequence[str]) -> bytes:
    """Rows as part of a COPY stream, from a list for each column of text, and otherwise arrays."""
    import pyarrow.compute

    count = len(columns[0])
    parts = [_as_binary(np.full(count, len(columns), ">i2"), np.full(count, 2))]
    for values, kind in zip(columns, types, strict=True):
        if kind == "text":
            field = pyarrow.array(values, "large_string").cast("large_binary")
            sizes = pyarrow.compute.binary_length(field).fill_null(_NULL).to_numpy()
        else:
            numbers = np.ma.compressed(values).astype(_NUMBERS[kind])
            sizes = np.where(np.ma.getmaskarray(values), _NULL, numbers.itemsize)
            field = _as_binary(numbers, np.maximum(sizes, 0))
        parts += [_as_binary(sizes.astype(">i4"), np.full(count, 4)), field]
    nothing = pyarrow.scalar(b"", "large_binary")
    rows = pyarrow.compute.binary_join_element_wise(*parts, nothing, null_handling="replace")
    return bytes(rows.buffers()[2][: rows.total_values_length])


def _as_binary(data: Any, sizes: Ints) -> Any:
    """An Arrow array that divides the bytes of `data` into strings of these sizes."""
    import pyarrow

    buffers = map(pyarrow.py_buffer, (np.append(0, sizes.cumsum()), data))
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(sizes), [None, *buffers])


def read_reals(arrays: Sequence[bytes], width: int) -> tuple[Ints, Floats]:
    """The lengths of real[]s of `width` columns and no NULL, and their numbers (column, number)."""
    sizes = np.fromiter(map(len, arrays), int, len(arrays)) // 4
    lengths = np.maximum(sizes - _HEADER_WORDS, 0) // (2 * width)  # Each number follows its size.
    firsts = sizes.cumsum() - sizes + _HEADER_WORDS + 1 - 2 * (lengths.cumsum() - lengths)
    places, steps = (
        firsts.repeat(lengths) + 2 * np.arange(lengths.sum()),
        2 * lengths.repeat(lengths),
    )
    words = np.frombuffer(b"".join(arrays), ">f4")
    return lengths, np.array([words.take(places + n * steps) for n in range(width)], float)


def _alike(block: Sequence[Any]) -> Iterator[Ints]:
    """Group rows by where their series have NaN, so that a group's rows have equal sizes."""
    series = [column for column in block if np.ndim(column) == 3]
    missing = np.concatenate([np.isnan(each).reshape(len(each), -1) for each in series], axis=1)
    rows = np.arange(len(missing))
    while len(rows):
        same = (missing[rows] == missing[rows[0]]).all(1)
        yield rows[same]
        rows = rows[~same]


def _field(column: Any, kind: str, count: int) -> Any:
    """For each row, the field's size and then its value."""
    if column is None:
        return np.full((count, 1), _NULL, ">i4")
    if kind == "real[]":
        return _series(column).astype(">i4")
    if kind == "text":  # The same in every row.
        value = column.encode()
        return np.tile(np.frombuffer(len(value).to_bytes(4) + value, np.uint8), (count, 1))
    values = np.full(count, column, _NUMBERS[kind])
    words = np.full((count, 1 + values.itemsize // 4), values.itemsize, ">i4")
    words[:, 1:] = values.view(">i4").reshape(count, -1)
    return words


def _series(series: Floats) -> Ints:
    count, n_columns, length = series.shape
    numbers = series.astype(np.float32, copy=False).reshape(count, -1)
    present = ~np.isnan(numbers[0])
    header = (2, 0, _REAL.oid, n_columns, 1, length, 1)
    ends = len(header) + np.cumsum(1 + present)
    layout = np.full(ends[-1] + 1, _NULL, np.int32)
    layout[: 1 + len(header)], layout[ends[present] - 1] = (4 * ends[-1], *header), 4
    words = np.tile(layout, (count, 1))
    words[:, ends[present]] = numbers.view(np.int32)[:, present]
    return words
