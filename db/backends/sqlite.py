"""What is particular to SQLite."""

import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine

from attnflow.core.arrays import Floats
from attnflow.db.backends.statistics import add_statistics
from attnflow.db.columns import Columns, Flattened, Series, Tuples, count_rows, listed, parse_series
from attnflow.errors import DatabaseError, QueryError
from attnflow.helpers.machine import is_on_network

log = logging.getLogger(__name__)

_OLDEST = (3, 34)  # As in RHEL 9. It has no RETURNING, so no statement here may.
_LOCK_SECONDS = 120
# Only these few sizes, because each size is a statement to prepare and keep.
_ROWS_AT_ONCE = (1024, 128, 16, 1)
_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_READING_PRAGMAS = {"table_info", "table_xinfo", "table_list", "integrity_check", "quick_check"}


class Sqlite:
    """A database in one file."""

    errors: tuple[type[Exception], ...] = (sqlite3.Error,)

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise DatabaseError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and attnflow needs 3.34 or "
                "later; use a Python from conda-forge or uv, or give --db a PostgreSQL URL."
            )
        self.path = path.resolve()
        self.label = str(path)
        self.address = str(self.path)
        self.engine: Engine = create_engine(
            URL.create("sqlite"), creator=self._connect, poolclass=QueuePool, max_overflow=-1
        )

    def exists(self) -> bool:
        """Whether the file exists. Refuses a path that SQLite would damage or cannot open."""
        try:
            size = self.path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise DatabaseError(f"Cannot open {self.label}: {error.strerror}.") from error
        # SQLite would take a file of one byte for an empty database, and overwrite it.
        if not self.path.is_file() or size == 1:
            raise DatabaseError(f"{self.label} is not a database file; choose another --db.")
        return True

    def check_writable(self) -> None:
        folder = self.path.parent
        if not folder.is_dir():
            raise DatabaseError(
                f"Cannot create {self.label}: there is no folder {folder}. Make it, or choose "
                "another --db."
            )
        for path in (folder, self.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise DatabaseError(
                    f"Cannot write to {self.label}: {path} is read-only. Change its permissions, "
                    "or choose another --db."
                )

    def prepare_for_writing(self) -> None:
        """Use a write-ahead log, except on a network file system: it needs shared memory."""
        shared = is_on_network(self.path)
        self.engine.dispose()  # Leaving WAL mode needs exclusive access to the file.
        with closing(self._connect()) as connection:
            if not shared:
                _execute_waiting(connection, "PRAGMA journal_mode = WAL", self.label)
                return
            connection.execute("PRAGMA busy_timeout = 2000")
            with suppress(sqlite3.OperationalError):
                connection.execute("PRAGMA journal_mode = DELETE")
            if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
                raise DatabaseError(
                    f"{self.label} is on a network file system, and cannot leave WAL mode; close "
                    "whatever has it open, or move it to a local disk."
                )

    def begin_reading(self, connection: Connection, *, snapshot: bool) -> None:
        self._begin(connection, "BEGIN")

    def begin_writing(self, connection: Connection, *, one_statement: bool = False) -> None:
        # A writer that took its lock only at its first write would act on stale reads.
        self._begin(connection, "BEGIN IMMEDIATE")

    def substitute(self, connection: Connection, queries: Mapping[str, str]) -> None:
        """Make each name refer to its query, until the transaction is rolled back."""
        _create_views(connection.connection.driver_connection, queries)

    def lock(
        self, connection: Connection, purpose: int, *, wait: bool, shared: bool = False
    ) -> bool:
        """Always succeeds: SQLite allows only one writer at a time anyway."""
        return True

    def evict_frozen_writers(self, connection: Connection) -> None:
        """Does nothing, because a file lock cannot be taken from its holder."""

    def insert(self, connection: Connection, columns: Columns, rows: Tuples) -> None:
        series = {n for n, column in enumerate(columns) if isinstance(column.type, Series)}
        if series:
            rows = (
                [_as_json(v) if n in series and v is not None else v for n, v in enumerate(row)]
                for row in rows
            )
        names, values = [column.name for column in columns], list(chain.from_iterable(rows))
        self.insert_encoded(connection, columns[0].table.name, names, [values])

    @staticmethod
    def encode(columns: Columns, blocks: Tuples) -> list[Any]:
        """The values of all rows, in one flat list."""
        rows: list[tuple[Any, ...]] = []
        for block in blocks:
            count = count_rows(block)
            rows += zip(*(_as_list(column, count) for column in block), strict=True)
        # Sorted, so that a sentence's heads share pages on disk.
        return list(chain.from_iterable(sorted(rows)))

    @staticmethod
    def encode_columns(columns: Columns, values: Sequence[Any]) -> list[Any]:
        """Like `encode`, from a list for each column of text, and an array for each other column.
        Numbers that are masked become NULL.
        """
        flat: list[Any] = [None] * (len(values) * len(values[0]))
        for n, each in enumerate(values):  # SQLite binds an int faster than a bool.
            flat[n :: len(values)] = (each + 0).tolist() if isinstance(each, np.ndarray) else each
        return flat

    def insert_encoded(
        self, connection: Connection, table: str, names: Sequence[str], parts: Sequence[Any]
    ) -> None:
        """Insert many rows with each statement. `executemany` would release and retake the GIL
        for every row, which takes milliseconds while another thread is busy.
        """
        driver: Any = connection.connection.driver_connection
        values, start, row = (
            parts[0] if len(parts) == 1 else [*chain(*parts)],
            0,
            f"({', '.join('?' * len(names))})",
        )
        for n_rows in _ROWS_AT_ONCE:
            # OR FAIL spares SQLite a journal for each statement. An error ends the transaction.
            statement = f"INSERT OR FAIL INTO {listed(table, names)} VALUES {row}"
            statement += f", {row}" * (n_rows - 1)
            while (stop := start + n_rows * len(names)) <= len(values):
                driver.execute(statement, values[start:stop])
                start = stop

    def read_series(
        self,
        connection: Connection,
        keys: Sequence[str],
        series: str,
        width: int,
        rest: str,
        most: str | None,
    ) -> Flattened:
        """Run `SELECT keys, series rest`, where the series has `width` columns. `most` is an SQL
        expression for how many of the series' rows are needed; a backend may return more.
        """
        driver: Any = connection.connection.driver_connection
        rows = driver.execute(f"SELECT {', '.join(keys)}, CAST({series} AS BLOB) {rest}").fetchall()
        *columns, texts = ([row[n] for row in rows] for n in range(len(keys) + 1))
        lengths = np.array([text.count(b"[") - 1 for text in texts], int)
        return Flattened(columns, lengths, parse_series(texts).reshape(-1, width).T)

    @contextmanager
    def query(self, statement: str, older_formats: Mapping[str, str]) -> Iterator[Any]:
        connection = self._connect()
        try:
            _create_views(connection, older_formats)
            connection.execute("PRAGMA query_only = ON")
            connection.set_authorizer(_allow_reading)
            # Returning to Python now and then lets Ctrl-C end a long query.
            connection.set_progress_handler(lambda: 0, 100_000)
            yield connection.execute(statement)
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY):
                raise QueryError("A query can only read; use SELECT.") from error
            if "->" in statement and sqlite3.sqlite_version_info < (3, 38):
                raise QueryError(
                    f"The query failed: {error}. SQLite {sqlite3.sqlite_version} has no ->>; "
                    "write json_extract(meta, '$.name')."
                ) from error
            raise
        finally:
            connection.close()

    def is_temporary(self, error: BaseException) -> bool:
        """Whether the error is temporary, so that trying again may help."""
        return _is_busy(error)

    def advise(self, error: BaseException) -> str:
        if _is_busy(error):
            return "Another process is holding it, and may be frozen; resume or end that one"
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return "It was left untouched; choose another --db"
        return "Check its permissions and the free space, or choose another --db"

    def _begin(self, connection: Connection, statement: str) -> None:
        driver: Any = connection.connection.driver_connection
        _execute_waiting(driver, statement, self.label)
        driver.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000}")

    def _connect(self) -> sqlite3.Connection:
        # A file in WAL mode cannot be read without a companion file beside it, unless it is
        # known not to change.
        frozen = not os.access(self.path.parent, os.W_OK) and not any(
            Path(f"{self.path}{suffix}").exists() for suffix in ("-wal", "-journal")
        )
        connection = sqlite3.connect(
            self.path.as_uri() + ("?immutable=1" if frozen else ""),
            uri=True,
            timeout=_LOCK_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.execute("PRAGMA page_size = 16384")  # Affects only a new file.
            connection.execute("PRAGMA foreign_keys = ON")
            add_statistics(connection)
            if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
                connection.execute("PRAGMA synchronous = NORMAL")
        except sqlite3.Error:
            connection.close()
            raise
        return connection


def _execute_waiting(connection: sqlite3.Connection, statement: str, label: str) -> Any:
    """Execute a statement, waiting for the lock in short steps so that Ctrl-C works."""
    connection.execute("PRAGMA busy_timeout = 20")
    began, warned = time.monotonic(), False
    while True:
        try:
            return connection.execute(statement).fetchone()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - began
            if not _is_busy(error) or waited > _LOCK_SECONDS:
                raise
            if waited > 10 and not warned:
                warned = True
                log.warning("Waiting for another process that is writing to %s.", label)
            time.sleep(0.002)


def _create_views(connection: Any, queries: Mapping[str, str]) -> None:
    for name, query in queries.items():
        connection.execute(f"CREATE TEMP VIEW {name} AS {query}")


def _is_busy(error: BaseException) -> bool:
    return bool(getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY)


def _as_list(column: Any, count: int) -> Any:
    if not isinstance(column, np.ndarray):
        return [column] * count
    if column.ndim == 1:
        return column.tolist()
    return as_json(column)


def as_json(rows: Floats) -> list[str]:
    """From (row, field, record) to each row's text, in float32, with NaN as null."""
    return [*map(_as_json, np.ascontiguousarray(rows.mT, np.float32).mT)]


def _as_json(series: Any) -> str:
    return orjson.dumps(np.ascontiguousarray(series.mT), option=orjson.OPT_SERIALIZE_NUMPY).decode()


def _allow_reading(action: int, first: str | None, *rest: str | None) -> int:
    allowed = (
        action in _READS
        or (action == sqlite3.SQLITE_PRAGMA and first in _READING_PRAGMAS)
        # Older releases report this when they first meet json_each; query_only still holds.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
