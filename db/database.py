"""An open database, and its transactions."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import is_not, itemgetter
from pathlib import Path
from typing import Any, Self, TypeVar

import orjson
from sqlalchemy import Connection, Table, select, text
from sqlalchemy.exc import DBAPIError

from attnflow.core.retry import retry_for
from attnflow.db.backends.address import Address, find_backend
from attnflow.db.columns import Columns, Encoded, Row, RowsByColumn, Tuples
from attnflow.db.schema import formats, older_formats, tables
from attnflow.db.schema.dialects import dialect_named
from attnflow.errors import DatabaseError, DatabaseUnavailableError, first_line

log = logging.getLogger(__name__)

_MIGRATION_LOCK, NAMING_LOCK, DISPATCH_LOCK, FILING_LOCK = 1, 2, 3, 4
SUMMING_LOCKS = 0  # A run's lock for summing is this number minus the run's id.
_PATIENCE_SECONDS = 600
Result = TypeVar("Result")
Encoder = Callable[[Columns, Tuples], Any]
_is_given = partial(is_not, None)


class Database:
    """The constructor does not connect. Call `open` or `create` before anything else."""

    def __init__(self, db: Address = None) -> None:
        self.backend = find_backend(db)
        self.label = self.backend.label
        self.dialect = self.backend.engine.name
        self.encoder: Encoder = self.backend.encode
        self.files: Path | None = None  # Once known; see `db/files/location.py`.
        self._older = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.engine.dispose()

    def format(self) -> str | None:
        """The schema's revision, or None if the database is empty. Refuses a foreign database."""
        if not self.backend.exists():
            return None
        with self.read() as connection:
            return formats.identify(connection, self.label)

    def open(self) -> Self:
        """Prepare for reading. Readers never migrate: an older format is read as it is."""
        revision = self.format()
        if revision is None:
            raise DatabaseError(
                f"There is no attnflow database at {self.label}; start one with `attnflow run`, "
                "or point --db at yours."
            )
        self._older = revision != formats.REVISIONS[-1]
        return self

    def check_writable(self) -> None:
        """Raise any error that `create` would raise, without creating or changing anything."""
        self.format()
        self.backend.check_writable()

    def create(self) -> Self:
        """Prepare for writing, creating or upgrading the database if need be."""
        revision = self.format()
        self.backend.check_writable()
        with self.own_errors():
            self.backend.prepare_for_writing()
        if revision != formats.REVISIONS[-1]:
            formats.load_migrations()
            with self.write() as connection:
                self.backend.lock(connection, _MIGRATION_LOCK, wait=True)
                formats.upgrade(connection, self.label)
            if revision is not None:
                log.warning("Upgraded %s; an older attnflow can no longer use it.", self.label)
        self._older = False
        return self

    @cached_property
    def uuid(self) -> str:
        with self.read() as connection:
            return str(connection.scalar(select(tables.cluster.c.uuid)))

    @contextmanager
    def read(self, *, snapshot: bool = False) -> Iterator[Connection]:
        """A transaction that is rolled back. With `snapshot`, it sees no later commits."""
        with self.own_errors(), self.backend.engine.connect() as connection, _in_use(connection):
            self.backend.begin_reading(connection, snapshot=snapshot)
            if self._older:
                self.backend.substitute(connection, older_formats.for_tables(connection))
            yield connection

    @contextmanager
    def write(self, *, one_statement: bool = False) -> Iterator[Connection]:
        """A transaction. With `one_statement`, PostgreSQL commits each statement by itself."""
        with self.own_errors(), self.backend.engine.begin() as connection, _in_use(connection):
            self.backend.begin_writing(connection, one_statement=one_statement)
            yield connection

    def with_retries(self, work: Callable[[], Result]) -> Result:
        """Call `work`, and repeat it for some minutes while the database is unavailable."""
        return retry_for(DatabaseUnavailableError, _PATIENCE_SECONDS, work)

    def transact(
        self, action: Callable[..., Result], *arguments: Any, write: bool = True
    ) -> Result:
        """Call `action(connection, *arguments)` in a transaction, `with_retries`."""

        def attempt() -> Result:
            with self.write() if write else self.read() as connection:
                return action(connection, *arguments)

        return self.with_retries(attempt)

    @contextmanager
    def query(self, statement: str) -> Iterator[Any]:
        """Run a user's SQL read-only, and yield its cursor."""
        older = {}
        if self._older:
            with self.backend.engine.connect() as connection:
                older = older_formats.for_views(connection)
        with self.backend.query(statement, older) as cursor:
            yield cursor

    def insert(self, connection: Connection, table: Table, rows: Sequence[Row]) -> None:
        """Bulk-insert rows, which all have the same columns."""
        columns = {name: [row[name] for row in rows] for name in rows[0]} if rows else {}
        self.insert_columns(connection, table, columns)

    def insert_columns(
        self, connection: Connection, table: Table, columns: Mapping[str, Sequence[Any]]
    ) -> None:
        """Bulk-insert equally long lists. A column of NULLs is left out, since it costs time."""
        if used := {name: each for name, each in columns.items() if any(map(_is_given, each))}:
            self.backend.insert(connection, [*table.c[*used]], zip(*used.values(), strict=True))

    def encode_columns(self, table: Table, columns: Mapping[str, Any]) -> list[Encoded]:
        """Prepare many rows of numbers and text for `insert_encoded`. A column may be None."""
        used = {name: each for name, each in columns.items() if each is not None and len(each)}
        if not used:
            return []
        data = self.backend.encode_columns([*table.c[*used]], [*used.values()])
        return [Encoded(table.name, tuple(used), data)]

    def insert_encoded(self, connection: Connection, encoded: Iterable[Encoded]) -> None:
        parts = defaultdict(list)
        for table, names, data in encoded:
            parts[table, names].append(data)
        for (table, names), each in parts.items():
            self.backend.insert_encoded(connection, table, names, each)

    def read_columns(
        self, connection: Connection, names: Sequence[str], query: str, /, **values: Any
    ) -> list[list[Any]]:
        """A query's columns of integers, booleans or text. They arrive as JSON, in a single row,
        since fetching a row at a time is several times as slow.
        """
        gather = dialect_named(self.dialect).json_array
        statement = text(f"SELECT {', '.join(map(gather, names))} FROM ({query}) AS found")
        return [orjson.loads(each or "[]") for each in connection.execute(statement, values).one()]

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        """Raise the database driver's errors as attnflow's own, with advice."""
        errors: tuple[type[Exception], ...] = (DBAPIError, *self.backend.errors)
        try:
            yield
        except errors as error:
            if _follows_interrupt(error):  # Ctrl-C in mid-statement makes the rollback fail too.
                raise KeyboardInterrupt from None
            cause = getattr(error, "orig", None) or error
            kind = DatabaseUnavailableError if self.backend.is_temporary(cause) else DatabaseError
            advice = self.backend.advise(cause)
            raise kind(
                f"Cannot use the database {self.label}: {first_line(cause)}. {advice}."
            ) from cause


def encode_blocks(encoder: Encoder, table: Table, blocks: Sequence[RowsByColumn]) -> list[Encoded]:
    """Prepare NumPy columns for `insert_encoded`. It needs no connection, so any process can."""
    if not blocks:
        return []
    names = tuple(sorted(blocks[0], key=table.c.keys().index))
    data = encoder([table.c[name] for name in names], map(itemgetter(*names), blocks))
    return [Encoded(table.name, names, data)]


@contextmanager
def _in_use(connection: Connection) -> Iterator[None]:
    """Ctrl-C may leave the driver in mid-statement. Returning that connection to the pool would
    fail, and log a traceback, so it is closed instead.
    """
    try:
        yield
    except KeyboardInterrupt:
        connection.invalidate()
        raise


def _follows_interrupt(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__)
    )
