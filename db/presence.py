"""Who is alive, and what they have to say."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select

from attnflow.db.columns import Now
from attnflow.db.schema import LEASE_SECONDS
from attnflow.db.tables import workers
from attnflow.version import MATHS_VERSION, VERSION

ALIVE = workers.c.seen_at > Now() - LEASE_SECONDS


def announce(connection: Connection, name: str, kind: str, slots: int, **details: Any) -> None:
    """Say that a worker is alive. It must say so again within a lease."""
    connection.execute(delete(workers).where(workers.c.name == name, workers.c.kind == kind))
    versions = {"version": VERSION, "maths_version": MATHS_VERSION}
    connection.execute(
        insert(workers).values(
            name=name, kind=kind, slots=slots, seen_at=Now(), **versions, **details
        )
    )


def depart(connection: Connection, name: str) -> None:
    """Remove a worker, and with it any that died long ago."""
    connection.execute(
        delete(workers).where((workers.c.name == name) | (workers.c.seen_at < Now() - 3600))
    )


def live_workers(connection: Connection) -> Sequence[Row[Any]]:
    return connection.execute(select(workers).where(ALIVE).order_by(workers.c.name)).all()
