"""Column types and SQL that differ between SQLite and PostgreSQL."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, Column, Double, Integer, TextClause, text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import UserDefinedType

# SQLite counts up, and never reuses a key, only in a column that is called INTEGER.
Id = BigInteger().with_variant(Integer(), "sqlite")

WRITER = "attnflow writer"  # The `application_name` of a PostgreSQL session while it writes.

Row = Mapping[str, Any]
# Rows, column by column: an array with an entry for each row, or one value for them all.
RowsByColumn = Mapping[str, Any]
# What a backend inserts: some of a table's columns, and rows of values in that order.
Columns = Sequence[Column[Any]]
Tuples = Iterable[Sequence[Any]]


class Encoded(NamedTuple):
    """Rows of a table, in the form that one kind of database inserts with no more work."""

    table: str
    names: Sequence[str]
    data: Any


class Flattened(NamedTuple):
    """Rows of a table, with all their series concatenated into one array."""

    keys: Sequence[Sequence[Any]]  # The other columns.
    lengths: Any
    numbers: Any  # (column, number), with NaN for NULL


def among(sentences: Sequence[int]) -> TextClause:
    """An SQL condition, with the numbers written out: binding thousands of values is slow."""
    return text(f"sentence IN ({', '.join(map(str, sentences))})")


def as_type(values: Sequence[Any], kind: type) -> Sequence[Any]:
    """A column's values, the same from either database."""
    if kind is bool:
        return [value if value is None else bool(value) for value in values]
    return [value and _as_utc(value) for value in values] if kind is datetime else values


def _as_utc(value: str | datetime) -> datetime:
    return datetime.fromisoformat(value + "Z") if isinstance(value, str) else value.astimezone(UTC)


def count_rows(columns: Iterable[Any]) -> int:
    return next(len(column) for column in columns if isinstance(column, np.ndarray))


def listed(table: str, names: Iterable[str]) -> str:
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"{table} ({quoted})"


def parse_series(texts: Iterable[bytes]) -> Any:
    """All the numbers of some series, in one flat array, from either database's text for them."""
    import pyarrow
    from pyarrow import csv

    lines = b",".join(texts).translate(bytes.maketrans(b",", b"\n"), b"[]{} ")
    doubles = csv.ConvertOptions(column_types={"number": "double"})
    found = csv.read_csv(pyarrow.py_buffer(b"number\n" + lines), convert_options=doubles)
    return found["number"].to_numpy()


class Series(UserDefinedType[Any]):
    """A few columns of float32 of equal length, which a view unnests into rows.

    PostgreSQL holds a real[] of shape (columns, length). SQLite holds JSON of shape (length,
    columns): it can walk an array quickly, but not index one. Both store NaN as NULL.
    """

    cache_ok = True


@compiles(Series)
def _series(element: Series, compiler: Any, **options: Any) -> str:
    return "REAL[]" if compiler.dialect.name == "postgresql" else "TEXT"


class Sums(Series):
    """A `Series` of finite doubles."""

    cache_ok = True


@compiles(Sums)
def _sums(element: Sums, compiler: Any, **options: Any) -> str:
    return "DOUBLE PRECISION[]" if compiler.dialect.name == "postgresql" else "TEXT"


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all workers share."""

    type = Double()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: Any, **options: Any) -> str:
    if compiler.dialect.name == "postgresql":
        return "date_part('epoch', statement_timestamp())"
    return "((julianday('now') - 2440587.5) * 86400)"
