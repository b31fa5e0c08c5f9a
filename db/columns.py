"""Column types and SQL that differ between SQLite and PostgreSQL."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from sqlalchemy import BigInteger, Column, Double, Integer, Text, cast, type_coerce
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import UserDefinedType

# SQLite counts up, and never reuses a key, only in a column that is called INTEGER.
Id = BigInteger().with_variant(Integer(), "sqlite")

Row = Mapping[str, Any]
# Rows, column by column: an array with an entry for each row, or one value for them all.
Block = Mapping[str, Any]
# What a backend inserts: some of a table's columns, and rows of values in that order.
Columns = Sequence[Column[Any]]
Tuples = Iterable[Sequence[Any]]


class Flattened(NamedTuple):
    """Rows of a table, with all their series concatenated into one array."""

    rows: Sequence[Sequence[Any]]
    lengths: Any
    numbers: Any  # (column, number), with NaN for NULL


def count_rows(columns: Iterable[Any]) -> int:
    return next(len(column) for column in columns if isinstance(column, np.ndarray))


def listed(columns: Columns) -> str:
    names = ", ".join(f'"{column.name}"' for column in columns)
    return f"{columns[0].table.name} ({names})"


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
    """A `Series` of finite doubles, which is fetched as text and parsed here."""

    cache_ok = True

    def column_expression(self, column: Any) -> Any:
        return type_coerce(cast(column, Text), self)

    def result_processor(self, dialect: Any, coltype: Any) -> Any:
        def as_array(text: str) -> Any:
            rows = np.array(orjson.loads(text.replace("{", "[").replace("}", "]")), float)
            return rows if dialect.name == "postgresql" else rows.T

        return as_array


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
