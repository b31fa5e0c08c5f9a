"""Users' queries: read-only, and streamed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from attnflow.db.database import Database
from attnflow.db.schema import views
from attnflow.errors import QueryError, first_line

_CHUNK_ROWS = 10_000


class QueryResult(NamedTuple):
    columns: list[str]
    chunks: Iterator[Sequence[tuple[Any, ...]]]

    def each(self) -> Iterator[tuple[Any, ...]]:
        for chunk in self.chunks:
            yield from chunk


@contextmanager
def query(database: Database, statement: str) -> Iterator[QueryResult]:
    if not statement.strip():
        raise QueryError(f"The query is empty; select from {', '.join(views.NAMES)}.")
    with database.own_errors():
        try:
            with database.query(statement) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                yield QueryResult(columns, iter(lambda: cursor.fetchmany(_CHUNK_ROWS), []))
        except database.backend.errors as error:
            if database.backend.is_temporary(error):
                raise
            cause, hint = first_line(error), f"The views are {', '.join(views.NAMES)}."
            if "user-defined aggregate" in cause:  # All that SQLite tells of our own functions.
                cause, hint = "a deviation or a variance met text", "Give it a column of numbers."
            raise QueryError(f"The query failed: {cause}. {hint}") from error


class Fetched(NamedTuple):
    columns: list[str]
    rows: list[Any]
    sql: str


def fetch(database: Database, statement: str) -> Fetched:
    """All of a query's rows, together with its SQL for a page to show."""
    with query(database, statement) as rows:
        return Fetched(rows.columns, list(rows.each()), statement)
