"""Column types and SQL that differ between SQLite and PostgreSQL."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from sqlalchemy import BigInteger, Column, Double, Integer
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import UserDefinedType

# SQLite counts up, and never reuses a key, only in a column that is called INTEGER.
Id = BigInteger().with_variant(Integer(), "sqlite")

Row = Mapping[str, Any]
# Rows, column by column: an array with an entry for each row, or one number or None for them all.
Block = Mapping[str, Any]
# How a backend gets either: some of a table's columns, and values in their order.
Columns = Sequence[Column[Any]]
Tuples = Iterable[Sequence[Any]]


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


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all workers share."""

    type = Double()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: Any, **options: Any) -> str:
    if compiler.dialect.name == "postgresql":
        return "date_part('epoch', statement_timestamp())"
    return "((julianday('now') - 2440587.5) * 86400)"
