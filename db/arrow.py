"""Columns of the database as Arrow tables."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import pyarrow
from sqlalchemy import Connection, Table

from attnflow.db.columns import among
from attnflow.db.database import Database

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
    """These sentences' rows of one of `tables.TEXTS`, in order. It reads no floats or bytes."""
    query = f"""SELECT {", ".join(names)} FROM {table.name}
        WHERE run_id = {run_id} AND {among(sentences).text}
        ORDER BY {", ".join(key.name for key in table.primary_key)}"""
    found = database.read_columns(connection, names, query)
    schema = arrow_schema({name: table.c[name].type.python_type for name in names})
    return pyarrow.table([*map(pyarrow.array, found)], names).cast(schema)
