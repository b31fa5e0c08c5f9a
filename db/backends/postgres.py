"""What is particular to PostgreSQL."""

import re
import selectors
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import psycopg
from psycopg.types.string import TextLoader
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.exc import DisconnectionError

from attnflow.db.backends import binary
from attnflow.db.columns import WRITER, Columns, Flattened, Tuples, listed
from attnflow.errors import QueryError

_ISOLATION = "READ COMMITTED"
_DIALECT = PGDialect()  # type: ignore[no-untyped-call]

_TRUSTED_SECONDS = 1.0
_LOCK_SPACE = 0x4174_466C  # "AtFl"
# Without these, a connection to a host that has vanished would hang for a quarter of an hour.
_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}


class Postgres:
    """A database on a server."""

    errors: tuple[type[Exception], ...] = (psycopg.Error,)

    def __init__(self, url: URL, label: str) -> None:
        self.label = label
        self.address = url.render_as_string(hide_password=False)
        timeouts = {name: value for name, value in _TIMEOUTS.items() if name not in url.query}
        self.engine: Engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={**timeouts, "client_encoding": "utf8", "application_name": "attnflow"},
            pool_size=2,
            max_overflow=-1,
            hide_parameters=True,
            isolation_level="AUTOCOMMIT",  # Transactions begin with the statements below.
        )
        event.listen(self.engine, "connect", _set_up)
        event.listen(self.engine, "checkout", _check_if_idle)

    def exists(self) -> bool:
        return True

    def check_writable(self) -> None:
        """Nothing to check here: the server reports a missing privilege."""

    def prepare_for_writing(self) -> None:
        """A server needs no preparation."""

    def begin_reading(self, connection: Connection, *, snapshot: bool) -> None:
        _begin(connection, f"BEGIN ISOLATION LEVEL {'REPEATABLE READ' if snapshot else _ISOLATION}")

    def begin_writing(self, connection: Connection, *, one_statement: bool = False) -> None:
        """Make an idle writer lose its locks, and name it for `evict_frozen_writers`. A single
        statement is never idle and commits by itself, but must give itself that name.
        """
        if not one_statement:
            _begin(
                connection,
                f"BEGIN ISOLATION LEVEL {_ISOLATION}; SET LOCAL application_name = '{WRITER}'; "
                "SET LOCAL idle_in_transaction_session_timeout = '10s'",
            )

    def substitute(self, connection: Connection, queries: Mapping[str, str]) -> None:
        """Make each name refer to its query, by a WITH clause: temporary views need privileges."""
        connection.execution_options(older_formats=queries)  # For `read_series`.

        @event.listens_for(connection, "before_cursor_execute", retval=True)
        def rewrite(_: Any, cursor: Any, statement: str, values: Any, *rest: Any) -> Any:
            return _with(queries, statement), values

    def lock(
        self, connection: Connection, purpose: int, *, wait: bool, shared: bool = False
    ) -> bool:
        """Take a lock that lasts until the transaction ends."""
        take = f"pg_{'try_' * (not wait)}advisory_xact_lock{'_shared' * shared}"
        statement = f"SELECT {take}({_LOCK_SPACE}, {purpose})"
        return connection.exec_driver_sql(statement).scalar() is not False

    def evict_frozen_writers(self, connection: Connection) -> None:
        """End writers that froze in mid-statement, where PostgreSQL has no timeout."""
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND usename = current_user "
            f"AND application_name = '{WRITER}' AND state = 'active' "
            "AND wait_event IN ('ClientRead', 'ClientWrite') "
            "AND query_start < now() - interval '30s'"
        )

    def insert(self, connection: Connection, columns: Columns, rows: Tuples) -> None:
        with _copy(connection, columns[0].table.name, [each.name for each in columns]) as copy:
            copy.set_types(_types(columns))
            for row in rows:
                copy.write_row(row)

    @staticmethod
    def encode(columns: Columns, blocks: Tuples) -> bytes:
        """The rows, as a part of a binary COPY."""
        types = _types(columns)
        return b"".join(part for block in blocks for part in binary.copy_rows(block, types))

    @staticmethod
    def encode_columns(columns: Columns, values: Sequence[Any]) -> bytes:
        """See `Sqlite.encode_columns`."""
        return binary.copy_columns(values, _types(columns))

    def insert_encoded(
        self, connection: Connection, table: str, names: Sequence[str], parts: Sequence[Any]
    ) -> None:
        with _copy(connection, table, names) as copy:
            copy.write(b"".join([binary.COPY_START, *parts, binary.COPY_END]))

    def read_series(
        self,
        connection: Connection,
        keys: Sequence[str],
        series: str,
        width: int,
        rest: str,
        most: str | None,
    ) -> Flattened:
        """See `Sqlite.read_series`."""
        part = f"{series}[:][:{most}]" if most else series
        sent = f"array_send(array_replace({part}, NULL, 'NaN'))"
        driver: Any = connection.connection.driver_connection
        older_formats = connection.get_execution_options().get("older_formats", {})
        statement = _with(older_formats, f"SELECT {', '.join(keys)}, {sent} {rest}")
        rows = driver.execute(statement, binary=True, prepare=False).fetchall()
        *columns, arrays = ([*map(itemgetter(n), rows)] for n in range(len(keys) + 1))
        return Flattened(columns, *binary.read_reals(arrays, width))

    @contextmanager
    def query(self, statement: str, older_formats: Mapping[str, str]) -> Iterator[Any]:
        pooled = self.engine.raw_connection()
        connection: Any = pooled.driver_connection
        pooled.detach()
        try:
            connection.autocommit, connection.read_only = False, True
            # The JIT would spend seconds compiling parts of a summary view that never run.
            connection.execute("SET LOCAL jit = off")
            for kind in ("json", "jsonb"):  # As text, like SQLite's.
                connection.adapters.register_loader(kind, TextLoader)
            # A cursor on the server streams, and takes nothing but one SELECT. Binary results
            # likewise rule out a second statement.
            if re.match(r"\s*explain\b", statement, re.IGNORECASE):
                yield connection.execute(statement, binary=True)
            elif re.match(
                r"\s*(insert|update|delete|drop|create|alter|truncate|copy)\b",
                statement,
                re.IGNORECASE,
            ):
                raise QueryError("A query can only read; use SELECT.")
            else:
                with connection.cursor("attnflow") as cursor:
                    yield cursor.execute(_with(older_formats, statement))
        finally:
            connection.close()

    def is_temporary(self, error: BaseException) -> bool:
        """Whether the error is temporary, so that trying again may help."""
        ended = psycopg.InterfaceError | psycopg.errors.IdleInTransactionSessionTimeout
        return isinstance(error, psycopg.OperationalError | ended)

    def advise(self, error: BaseException) -> str:
        if self.is_temporary(error):
            return "Check that the server is up, and the address and password in --db"
        return "Check the user's privileges, or choose another --db"


def _begin(connection: Connection, statements: str) -> None:
    """All in one round trip, of which a cluster job's fixed cost mostly consists."""
    driver: Any = connection.connection.driver_connection
    driver.execute(statements, prepare=False)


def _with(older_formats: Mapping[str, str], statement: str) -> str:
    if not older_formats:
        return statement
    named = ", ".join(
        f"{name} AS NOT MATERIALIZED ({query})" for name, query in older_formats.items()
    )
    inner = re.sub(r";[\s;]*(--[^'\n]*\s*)*$", "", statement)
    return f"WITH {named} SELECT * FROM ({inner}\n) AS answer"


def _copy(connection: Connection, table: str, names: Sequence[str]) -> Any:
    driver: Any = connection.connection.driver_connection
    return driver.cursor().copy(f"COPY {listed(table, names)} FROM STDIN (FORMAT BINARY)")


def _types(columns: Columns) -> list[str]:
    return [column.type.compile(_DIALECT).lower() for column in columns]


def _check_if_idle(connection: Any, record: Any, proxy: Any) -> None:
    """Have the pool replace a connection that the server has closed. SQLAlchemy's `pool_pre_ping`
    would add a round trip to every transaction of a busy worker.
    """
    used, record.info["used"] = record.info.get("used"), time.monotonic()
    if used is None:
        return
    with selectors.PollSelector() as selector:  # An idle connection gets only news of its end.
        selector.register(connection.fileno(), selectors.EVENT_READ)
        doubtful = selector.select(0) or time.monotonic() - used > _TRUSTED_SECONDS
    try:
        if doubtful:
            connection.execute("SELECT 1")
            connection.rollback()
    except psycopg.Error as error:
        raise DisconnectionError from error


def _set_up(connection: Any, record: Any) -> None:
    connection.adapters.register_dumper(np.ndarray, binary.SeriesDumper)
    connection.adapters.register_dumper(None, binary.SumsDumper)
    # A pooler such as PgBouncer reports a process id of its own. It may give each transaction a
    # different server connection, where earlier prepared statements do not exist.
    if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
        connection.prepare_threshold = None
    connection.rollback()
