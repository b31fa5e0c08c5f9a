"""Queries on the views: read-only, and streamed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from attnflow.db.database import Database
from attnflow.db.files.location import files_of, folder_of
from attnflow.db.runs import Scope
from attnflow.db.schema import views
from attnflow.db.schema.dialects import Dialect, dialect_named
from attnflow.errors import QueryError, first_line

if TYPE_CHECKING:
    import pyarrow

_CHUNK_ROWS = 10_000


class QueryResult(NamedTuple):
    columns: list[str]
    chunks: Iterator[Sequence[tuple[Any, ...]]]

    def each(self) -> Iterator[tuple[Any, ...]]:
        for chunk in self.chunks:
            yield from chunk


class Fetched(NamedTuple):
    columns: list[str]
    rows: list[Any]
    sql: str


def users_dialect(database: Database) -> Dialect:
    """The SQL that `query` takes."""
    return dialect_named("duckdb" if folder_of(database) else database.dialect)


@contextmanager
def query(database: Database, statement: str, scope: Scope | None = None) -> Iterator[QueryResult]:
    """Run a statement as `attnflow sql` does: in the database or, if that has files, in DuckDB."""
    if not folder_of(database):
        with _in_database(database, statement) as rows:
            yield rows
        return
    with _in_files(database, statement, scope) as reader:
        yield QueryResult(reader.schema.names, map(_as_tuples, reader))


def query_table(database: Database, statement: str, scope: Scope | None = None) -> "pyarrow.Table":
    """All the rows that `query` gives."""
    import pyarrow

    from attnflow.db.arrow import from_any_rows

    if folder_of(database):
        with _in_files(database, statement, scope) as reader:
            return reader.read_all()
    with _in_database(database, statement) as rows:
        try:
            return from_any_rows(rows.columns, rows.chunks)
        except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
            raise QueryError(
                f"A column mixes kinds of value ({first_line(error)}); CAST it to one type."
            ) from error


def fetch(database: Database, statement: str, scope: Scope | None = None) -> Fetched:
    """All the rows of one of attnflow's own queries, together with its SQL for a page to show.

    Even with files, the database has the texts and the experiments, and indexes on them. So a
    statement that reads no results runs there.
    """
    of_results = views.named_in(statement) & {*views.OF_RESULTS}
    running = query(database, statement, scope) if of_results else _in_database(database, statement)
    with running as rows:
        return Fetched(rows.columns, list(rows.each()), statement)


@contextmanager
def _in_database(database: Database, statement: str) -> Iterator[QueryResult]:
    _require_text(statement)
    with database.own_errors():
        try:
            with database.query(statement) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                yield QueryResult(columns, iter(lambda: cursor.fetchmany(_CHUNK_ROWS), []))
        except database.backend.errors as error:
            if database.backend.is_temporary(error):
                raise
            cause, hint = first_line(error), views.LISTED
            if "user-defined aggregate" in cause:  # All that SQLite tells of our own functions.
                cause, hint = "a deviation or a variance met text", "Give it a column of numbers."
            raise QueryError(f"The query failed: {cause}. {hint}") from error


@contextmanager
def _in_files(
    database: Database, statement: str, scope: Scope | None
) -> Iterator["pyarrow.RecordBatchReader"]:
    from attnflow.db.files.query import query_files

    _require_text(statement)
    with query_files(database, files_of(database), statement, scope) as reader:
        yield reader


def _require_text(statement: str) -> None:
    if not statement.strip():
        raise QueryError(f"The query is empty; select from {', '.join(views.NAMES)}.")


def _as_tuples(batch: "pyarrow.RecordBatch") -> list[tuple[Any, ...]]:
    return [*zip(*(column.to_pylist() for column in batch.columns), strict=True)]
