"""Reading an older format in place: temporary views show it as the present one.

They last for one transaction, and change nothing in the database. A column that it lacks shows its
default, and a table that it lacks is empty.
"""

from sqlalchemy import Connection, inspect
from sqlalchemy.engine import ObjectKind

from attnflow.db.schema import tables, views


def for_tables(connection: Connection) -> list[str]:
    found, statements = _columns(connection, list(tables.metadata.tables)), []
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
            # SQLite looks a name up at each use, and would find the stand-in itself.
            schema = "main." if connection.dialect.name == "sqlite" else ""
            source = f"FROM {schema}{name}" if present else "WHERE 1 = 0"
            statements.append(f"CREATE TEMP VIEW {name} AS SELECT {columns} {source}")
    return statements


def for_views(connection: Connection) -> list[str]:
    """None if its own views will do, since a reader may have the right to nothing else."""
    found = _columns(connection, list(views.NAMES))
    wanted = views.statements(connection.dialect.name, "CREATE TEMP")
    lacking = [wanted[name] for name in wanted if found.get(name) != {*views.VIEWS[name].columns}]
    return lacking and for_tables(connection) + lacking


def _columns(connection: Connection, names: list[str]) -> dict[str, set[str]]:
    found = inspect(connection).get_multi_columns(filter_names=names, kind=ObjectKind.ANY)
    return {name: {column["name"] for column in columns} for (_, name), columns in found.items()}
