"""Which workers are alive, and their notes for `status`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Table, delete, select

from attnflow.core import timers
from attnflow.core.job_kinds import FLOWS, JOB_KINDS
from attnflow.db.columns import Now
from attnflow.db.runs import maths_of
from attnflow.db.schema.tables import notes, workers
from attnflow.version import MATHS_VERSION, VERSION

KINDS = ("gpu", "cpu")
EVERY_RUN = 0

_ALIVE = workers.c.seen_at > Now() - timers.LEASE
_LIVE = select(workers).where(_ALIVE).order_by(workers.c.name)
_LIVE_NOTES = (
    select(notes, (Now() - notes.c.noted_at).label("age"))
    .join(workers, (workers.c.name == notes.c.worker) & (workers.c.kind == notes.c.kind))
    .where(_ALIVE)
    .order_by(notes.c.worker)
)


class LiveWorkers(NamedTuple):
    """The live workers, and their notes."""

    workers: Sequence[Row[Any]]
    notes: Sequence[Row[Any]]

    def of_kind(self, kind: str) -> list[Row[Any]]:
        return [worker for worker in self.workers if worker.kind == kind]

    def slots(self, kind: str) -> int:
        return sum(worker.slots for worker in self.of_kind(kind))

    def store_mismatch(self, *, sure: bool) -> str | None:
        """A warning if workers use different tensor stores. A restarted store briefly looks like
        two, so with `sure` the addresses must differ as well.
        """
        first = {w.store_identity: w for w in self.workers if w.store_identity}.values()
        addresses = {worker.tensor_store for worker in first}
        if len(first) < 2 or (sure and len(addresses) < 2):
            return None
        uses = "; ".join(f"{w.name} uses {w.tensor_store or 'its broker'}" for w in first)
        return f"The workers reach different tensor stores ({uses}); give all one --tensor-store."

    def blocked_kinds(self, run: Row[Any]) -> list[str]:
        """The kinds of worker (gpu, cpu) that are present, but all unable to serve this run."""
        unable = {
            (n.worker, n.kind)
            for n in self.notes
            if n.run_id == run.id and n.blocks and n.age < timers.BLOCKED
        }
        maths = maths_of(run)
        able = {
            w.kind
            for w in self.workers
            if w.maths_version == maths and (w.name, w.kind) not in unable
        }
        return [kind for kind in workers_needed(run) if self.of_kind(kind) and kind not in able]


def workers_needed(run: Row[Any]) -> Sequence[str]:
    return KINDS if JOB_KINDS[run.kind or FLOWS].cpu_jobs else ("gpu",)


def read_live_workers(connection: Connection) -> LiveWorkers:
    return LiveWorkers(connection.execute(_LIVE).all(), connection.execute(_LIVE_NOTES).all())


def announce(connection: Connection, name: str, kind: str, slots: int, **details: Any) -> None:
    """Record that a worker is alive. The record expires after one lease."""
    values = {"slots": slots, "seen_at": Now(), "version": VERSION, "maths_version": MATHS_VERSION}
    _put(connection, workers, {"name": name, "kind": kind}, values | details)


def depart(connection: Connection, name: str) -> None:
    """Remove a worker, and with it any that died long ago."""
    connection.execute(
        delete(workers).where((workers.c.name == name) | (workers.c.seen_at < Now() - 3600))
    )
    connection.execute(delete(notes).where(notes.c.worker.not_in(select(workers.c.name))))


def leave_note(
    connection: Connection,
    worker: str,
    kind: str,
    run_id: int,
    note: str | None,
    *,
    blocks: bool = False,
) -> None:
    """Replace a worker's note on a run. With `blocks`, the worker cannot serve that run."""
    key = {"worker": worker, "kind": kind, "run_id": run_id}
    if note is None:
        connection.execute(delete(notes).filter_by(**key))
    else:
        _put(connection, notes, key, {"note": note, "blocks": blocks, "noted_at": Now()})


def _put(connection: Connection, table: Table, key: dict[str, Any], values: dict[str, Any]) -> None:
    dialect = import_module(f"sqlalchemy.dialects.{connection.dialect.name}")
    statement = dialect.insert(table).values(key | values)
    connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_=values))
