"""Columns of the database as Arrow tables."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import pyarrow
from sqlalchemy import Connection, Table

from attnflow.db.columns import among, as_type
from attnflow.db.database import Database
from attnflow.helpers.text import plain_number

_TYPES = {
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    bool: pyarrow.bool_(),
    str: pyarrow.string(),
    bytes: pyarrow.binary(),
    datetime: pyarrow.timestamp("us", "UTC"),
}


def arrow_schema(types: Mapping[str, type]) -> pyarrow.Schema:
    return pyarrow.schema([(name, _TYPES[kind]) for name, kind in types.items()])


def read_table(
    database: Database,
    connection: Connection,
    run_id: int,
    sentences: Sequence[int],
    table: Table,
    names: Sequence[str],
) -> pyarrow.Table:
    """These sentences' rows of one of `tables.TEXTS`, in order. It reads no bytes."""
    types = {name: table.c[name].type.python_type for name in names}
    query = f"""SELECT {", ".join(names)} FROM {table.name}
        WHERE run_id = {run_id} AND {among(sentences).text}
        ORDER BY {", ".join(key.name for key in table.primary_key)}"""
    if float in types.values():  # SQLite's JSON would round them.
        return from_rows(types, connection.exec_driver_sql(query).all())
    found = database.read_columns(connection, names, query)
    return pyarrow.table([*map(pyarrow.array, found)], names).cast(arrow_schema(types))


def from_any_rows(names: Sequence[str], chunks: Iterable[Sequence[Any]]) -> pyarrow.Table:
    """From a user's query, whose types only its values tell. Names may repeat."""
    numbered = [*map(str, range(len(names)))]
    found = [
        pyarrow.table([*map(_inferred, zip(*rows, strict=True))], numbered) for rows in chunks
    ] or [pyarrow.table([pyarrow.nulls(0)] * len(names), numbered)]
    return pyarrow.concat_tables(found, promote_options="permissive").rename_columns([*names])


def _inferred(values: Sequence[Any]) -> pyarrow.Array:
    """PostgreSQL gives `numeric` for a sum of integers, or for their mean."""
    if any(isinstance(value, Decimal) for value in values):
        values = [each if each is None else plain_number(each) for each in values]
    return pyarrow.array(values)


def from_rows(types: Mapping[str, type], rows: Sequence[Sequence[Any]]) -> pyarrow.Table:
    """From rows as either database gives them."""
    schema = arrow_schema(types)
    if not rows:
        return schema.empty_table()
    return pyarrow.table([*map(as_type, zip(*rows, strict=True), types.values())], schema=schema)
