"""An open database, and its transactions."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self

from sqlalchemy import Connection, Table, select
from sqlalchemy.exc import DBAPIError

from attnflow.db.backends.address import Address, find_backend
from attnflow.db.columns import Block
from attnflow.db.schema import formats, tables
from attnflow.errors import DatabaseError, DatabaseUnavailableError, first_line

_MIGRATION_LOCK, NAMING_LOCK, DISPATCH_LOCK = 1, 2, 3


class Database:
    """Making one touches nothing; use `open` or `create` first."""

    def __init__(self, db: Address = None) -> None:
        self.backend = find_backend(db)
        self.label = self.backend.label

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.engine.dispose()

    def format(self) -> str | None:
        """The revision of its schema, or None if it is still empty. Refuses what is not ours."""
        if not self.backend.exists():
            return None
        with self.read() as connection:
            return formats.identify(connection, self.label)

    def open(self) -> Self:
        """Make sure that it can be read as it is. Readers never migrate."""
        revision = self.format()
        if revision is None:
            raise DatabaseError(
                f"There is no attnflow database at {self.label}; start one with `attnflow run`, "
                "or point --db at yours."
            )
        if revision != formats.REVISIONS[-1]:
            raise DatabaseError(
                f"{self.label} is from an older attnflow; any command that writes, such as "
                "`attnflow run`, upgrades it."
            )
        return self

    def check_writable(self) -> None:
        """Refuse now what `create` would refuse later, and leave no trace."""
        self.format()
        self.backend.check_writable()

    def create(self) -> Self:
        """Make it ready for writing, creating or upgrading it if need be."""
        revision = self.format()
        self.backend.check_writable()
        with self.translating():
            self.backend.prepare_for_writing()
        if revision != formats.REVISIONS[-1]:
            formats.load_migrations()
            with self.write() as connection:
                self.backend.lock(connection, _MIGRATION_LOCK, wait=True)
                formats.upgrade(connection, self.label)
        return self

    @cached_property
    def uuid(self) -> str:
        with self.read() as connection:
            return str(connection.scalar(select(tables.cluster.c.uuid)))

    def read(self) -> AbstractContextManager[Connection]:
        return self._transaction(writing=False)

    def write(self) -> AbstractContextManager[Connection]:
        return self._transaction(writing=True)

    def insert(self, connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
        """Insert many rows, whose values follow the table's columns, the fastest way there is."""
        if rows:
            self.backend.insert(connection, table, rows)

    def insert_blocks(self, connection: Connection, table: Table, blocks: Sequence[Block]) -> None:
        """`insert` for tables of numbers, with no Python step for each row."""
        if blocks:
            self.backend.insert_blocks(connection, table, blocks)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turn a driver's errors into ours."""
        errors: tuple[type[Exception], ...] = (DBAPIError, *self.backend.errors)
        try:
            yield
        except errors as error:
            if _follows_interrupt(error):  # Ctrl-C in mid-statement makes the rollback fail too.
                raise KeyboardInterrupt from None
            cause = getattr(error, "orig", None) or error
            kind = DatabaseUnavailableError if self.backend.is_passing(cause) else DatabaseError
            advice = self.backend.advise(cause)
            raise kind(
                f"Cannot use the database {self.label}: {first_line(cause)}. {advice}."
            ) from cause

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[Connection]:
        with self.translating(), self.backend.engine.begin() as connection:
            self.backend.begin(connection, writing=writing)
            yield connection


def _follows_interrupt(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__)
    )
