"""Noticing that a run was deleted while it was being read.

A long reading takes many short transactions, so that it never holds up the database. If the run is
deleted between two of them, the later ones find no rows, and the result looks whole though it is
not. A run is deleted in one transaction and its id is never used again, so a run that is still
there after the last reading was there for all of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, read_run
from attnflow.errors import DatabaseError, RunStoppedError


@contextmanager
def unless_deleted(database: Database, run: RunSpec) -> Iterator[None]:
    """Raise `RunStoppedError` if the run is gone by the end of the block.

    That error replaces any other, since missing rows can make the block fail in many ways.
    """
    try:
        yield
    except DatabaseError:  # The database would not answer the check either.
        raise
    except Exception:
        _require_run(database, run)
        raise
    _require_run(database, run)


def _require_run(database: Database, run: RunSpec) -> None:
    try:
        with database.read() as connection:
            read_run(connection, run.id)
    except RunStoppedError:
        raise RunStoppedError(
            f"The run {run.name} was deleted before all of it could be read, so there is no "
            "result. `attnflow status` lists the runs that remain."
        ) from None
