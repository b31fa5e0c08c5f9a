"""Reading an older format without migrating it: queries replace the changed tables and views.

A missing column shows its default, and a missing table is empty.
"""

from sqlalchemy import Connection, inspect
from sqlalchemy.engine import ObjectKind

from attnflow.db.schema import tables, views


def for_tables(connection: Connection) -> dict[str, str]:
    found, queries = _columns(connection, list(tables.metadata.tables)), {}
    for name, table in tables.metadata.tables.items():
        present = found.get(name, set())
        if not present >= {*table.c.keys()}:
            columns = ", ".join(
                f'"{column.name}"'
                if column.name in present
                else f"CAST({getattr(column.server_default, 'arg', 'NULL')} AS "
                f'{column.type.compile(connection.dialect)}) AS "{column.name}"'
                for column in table.c
            )
            # SQLite resolves a name at each use, so an unqualified one would refer to the
            # replacement.
            schema = "main." if connection.dialect.name == "sqlite" else ""
            source = f"FROM {schema}{name}" if present else "WHERE 1 = 0"
            queries[name] = f"SELECT {columns} {source}"
    return queries


def for_views(connection: Connection) -> dict[str, str]:
    found = _columns(connection, list(views.NAMES))
    return for_tables(connection) | {
        name: views.view(name, connection.dialect.name).query
        for name in views.NAMES
        if found.get(name) != {*views.view(name).columns}
    }


def _columns(connection: Connection, names: list[str]) -> dict[str, set[str]]:
    found = inspect(connection).get_multi_columns(filter_names=names, kind=ObjectKind.ANY)
    return {name: {column["name"] for column in columns} for (_, name), columns in found.items()}
