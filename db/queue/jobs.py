"""Claiming jobs, and ending them.

A claim increments the job's token (a fencing token). Everything that the worker later writes is in
a transaction that checks the token, so a late worker or a duplicate message changes nothing.
"""

import secrets
import time
from collections.abc import Callable
from enum import IntEnum
from math import inf
from typing import Any, NamedTuple

from sqlalchemy import (
    Connection,
    FromClause,
    Row,
    Select,
    Text,
    bindparam,
    case,
    cast,
    delete,
    exists,
    false,
    func,
    insert,
    select,
    update,
)

from attnflow.core import timers
from attnflow.core.batches import Batch
from attnflow.core.stages import Stage
from attnflow.db.columns import WRITER, Now
from attnflow.db.queue import batches as batching
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import batches, jobs, runs, sentences

Write = Callable[[Connection], None]  # Stores a job's results, once its token is checked.

_UNCLAIMED = jobs.c.lease_until.is_(None)
WAITING = _UNCLAIMED & jobs.c.send_at.is_not(None)
IS_GPU_JOB = jobs.c.head.is_(None)

# Built once, because building a statement takes longer than running it.
_THIS = jobs.c.id == bindparam("job")
_HELD = _THIS & (jobs.c.token == bindparam("held"))
_NEXT_TOKEN = jobs.c.token + 1
# The random part tells apart copies of a database, which share its UUID and its tokens.
_NEW_NAME = cast(jobs.c.id, Text) + "." + cast(_NEXT_TOKEN, Text) + "." + bindparam("random")
_CLAIM = (
    update(jobs)
    .where(_THIS, WAITING)
    .values(token=_NEXT_TOKEN, worker=bindparam("by"), lease_until=Now() + timers.LEASE)
    .values(tensors=case((IS_GPU_JOB, _NEW_NAME), else_=jobs.c.tensors))
)
_RENEW = update(jobs).where(_HELD).values(lease_until=Now() + timers.LEASE)
_LOCK = select(jobs).where(_HELD).with_for_update()
# Removing a job locks its batch first. Otherwise the last two jobs could each see the other
# pending, and never end the batch.
_LOCKED_BATCH = select(batches.c.id).filter_by(id=bindparam("batch")).with_for_update()
_REMOVE = delete(jobs).where(_HELD, jobs.c.batch_id == _LOCKED_BATCH.scalar_subquery())
_RECORD_PROGRESS = (
    update(batches)
    .where(batches.c.id == bindparam("batch"), exists().where(jobs.c.batch_id == batches.c.id))
    .values(moved_at=Now())
)
_ADD = insert(jobs)
_START = (
    update(jobs)
    .where(jobs.c.batch_id == bindparam("batch"))
    .values(send_at=0, sends=0, tensors=bindparam("name"))
)
_PILES = select(
    exists().where(WAITING, ~IS_GPU_JOB),
    exists().where(IS_GPU_JOB),
    exists().where(batches.c.admitted == false(), batches.c.run_id == bindparam("run")),
)


def _with_members(job: FromClause) -> Select[Any]:
    """A row for each sentence of a job's batch, or just one if its tensors are the `known` ones."""
    new = (sentences.c.batch_id == job.c.batch_id) & (job.c.tensors != bindparam("known"))
    joined = job.join(batches, batches.c.id == job.c.batch_id).outerjoin(sentences, new)
    about = job.c["batch_id", "token", "head", "tensors", "failures"]
    columns = select(*batching.MEMBER, *about, *batches.c["run_id", "suspect"])
    return columns.select_from(joined).order_by(*batching.MEMBERS_ORDER)


_READ = _with_members(jobs).where(_THIS)
# A worker could freeze while the rows are sent. The name lets the patrol end its session.
_AS_WRITER = func.set_config("application_name", WRITER, True)
_CLAIM_AND_READ = _with_members(_CLAIM.returning(jobs, _AS_WRITER).cte())


class Claim(NamedTuple):
    job_id: int
    token: int
    head: int | None
    tensors: str
    batch: Batch
    suspect: bool  # The batch has failed before, by itself or within a larger one.
    run_id: int


class Ended(IntEnum):
    NOTHING = 0  # The claim was gone.
    JOB = 1
    BATCH = 2


def add_jobs(connection: Connection, batch_id: int, heads: tuple[int, ...] = ()) -> None:
    """Add a batch's GPU job, and CPU jobs that wait for its tensors."""
    fresh = {"batch_id": batch_id, "token": 0, "sends": 0, "failures": 0}
    rows = [
        {**fresh, "head": None, "send_at": 0},
        *({**fresh, "head": head, "send_at": None} for head in heads),
    ]
    connection.execute(_ADD, rows)


def run_of_waiting_job(connection: Connection, job_id: int) -> RunSpec | None:
    """The job's run, or None if the job is finished, withdrawn or already claimed."""
    statement = (
        select(runs).select_from(jobs.join(batches).join(runs)).where(jobs.c.id == job_id, WAITING)
    )
    row = connection.execute(statement).first()
    return None if row is None else RunSpec.from_row(row)


def claim(
    connection: Connection, job_id: int, worker: str, last: Claim | None = None
) -> Claim | None:
    """Claim a waiting job, or return None. The `last` claim's batch is reused if it is the same.

    On PostgreSQL this is one statement. An older SQLite has no RETURNING.
    """
    claiming = {"job": job_id, "by": worker, "random": secrets.token_hex(4)}
    reading = {"job": job_id, "known": last.tensors if last else ""}
    if connection.dialect.name == "postgresql":
        rows = connection.execute(_CLAIM_AND_READ, claiming | reading).all()
    else:
        claimed = connection.execute(_CLAIM, claiming).rowcount
        rows = connection.execute(_READ, reading).all() if claimed else []
    if not rows:
        return None
    job = rows[0]
    same = last and last.tensors == job.tensors and last.batch
    batch = same or batching.as_batch(job.batch_id, rows)
    suspect = job.failures > 0 or (job.head is None and job.suspect)
    return Claim(job_id, job.token, job.head, job.tensors, batch, suspect, job.run_id)


def renew(connection: Connection, held: Claim) -> bool:
    """Returns whether the claim still holds."""
    return connection.execute(_RENEW, _key(held)).rowcount > 0


def pass_on(connection: Connection, job_id: int) -> None:
    """Have a waiting job's message sent again now, for another worker to take."""
    connection.execute(update(jobs).where(jobs.c.id == job_id, WAITING).values(sends=0, send_at=0))


def end_lease(connection: Connection, job_id: int, worker: str) -> None:
    """Expire a job's lease at once, because its process is known to be dead."""
    mine = (jobs.c.id == job_id) & (jobs.c.worker == worker) & ~_UNCLAIMED
    connection.execute(update(jobs).where(mine).values(lease_until=0))


def complete_model_job(
    connection: Connection, held: Claim, write: Write, again: bool = False
) -> bool:
    """Finish a GPU job and start the batch's CPU jobs, or finish the batch if it has none. With
    `again`, the batch goes back to wait for the model instead. False if the claim is gone.
    """
    batch = batching.lock_batch(connection, held.batch.id)
    if not (batch and _remove(connection, held)):
        return False
    if again:
        batching.withdraw(connection, batch)
    write(connection)
    if not (
        again or connection.execute(_START, {"batch": batch.id, "name": held.tensors}).rowcount
    ):
        batching.finish(connection, batch, Stage.MODEL)
    return True


def complete(connection: Connection, held: Claim, write: Write, solving: float = inf) -> Ended:
    """Finish a CPU job, which spent `solving` seconds in the solver. The last one also finishes its
    batch.
    """
    began = time.monotonic()
    if not _remove(connection, held):
        return Ended.NOTHING
    write(connection)
    if connection.execute(_RECORD_PROGRESS, {"batch": held.batch.id}).rowcount:
        return Ended.JOB
    batch = batching.lock_batch(connection, held.batch.id)
    assert batch, "It is locked already."
    own = Stage.SOLVER if time.monotonic() - began < solving else Stage.DATABASE
    batching.finish(connection, batch, _slowest_stage(connection, batch.run_id, own))
    return Ended.BATCH


def _slowest_stage(connection: Connection, run_id: int, of_cpu_jobs: Stage) -> Stage | None:
    """Work piles up before the slowest stage. None if no work is left."""
    for_cpus, for_gpus, for_budget = connection.execute(_PILES, {"run": run_id}).one()
    if for_cpus or (for_budget and not for_gpus):
        return of_cpu_jobs
    return Stage.MODEL if for_gpus else None


def recompute(connection: Connection, held: Claim, fault: str | None = None) -> None:
    """Add a new GPU job for the batch's unfinished heads. A lost tensor does not count as a
    failure. A damaged one (`fault`) does, so that it is not recomputed for ever.
    """
    batch = batching.lock_batch(connection, held.batch.id)
    if batch and (job := _lock(connection, held)):
        if fault and not count_failure(connection, batch, job, fault, certain=False):
            return
        waiting = {"token": jobs.c.token + 1, "tensors": None, "lease_until": None, "send_at": None}
        connection.execute(update(jobs).where(jobs.c.batch_id == held.batch.id).values(waiting))
        add_jobs(connection, held.batch.id)


def release_all(connection: Connection, worker: str) -> None:
    """Put all of a worker's jobs back in the queue, without counting a failure."""
    held = (
        select(jobs).where(jobs.c.worker == worker, ~_UNCLAIMED).with_for_update(skip_locked=True)
    )
    for job in connection.execute(held).all():
        _requeue(connection, job, job.failures)


def release(connection: Connection, held: Claim) -> None:
    """Put a job back in the queue, without counting a failure."""
    if job := _lock(connection, held):
        _requeue(connection, job, job.failures)


def report_failure(connection: Connection, held: Claim, reason: str) -> None:
    batch = batching.lock_batch(connection, held.batch.id)
    if batch and (job := _lock(connection, held)):
        count_failure(connection, batch, job, reason, certain=True)


def count_failure(
    connection: Connection, batch: Row[Any], job: Row[Any], reason: str, *, certain: bool
) -> bool:
    """Retry a locked job (and return True), split its batch, or fail its one sentence.

    A worker that vanished was most likely stopped from outside, so the batch gets one more try
    unsplit, unless it has failed before or is `certain` to be at fault. Failures are counted by job
    and not by batch, because one killed worker may hold several heads of a batch.
    """
    spared = batch.n_sentences > 1 and not (certain or batch.suspect or job.failures > 0)
    if again := spared or batching.count_failure(connection, batch, job.failures, reason):
        _requeue(connection, job, job.failures + 1)
    return again


def needed_tensors(connection: Connection) -> set[tuple[str, int | None]]:
    """The (tensors' name, head) that jobs still need. A GPU job's head is None, meaning all."""
    rows = connection.execute(
        select(jobs.c.tensors, jobs.c.head).where(jobs.c.tensors.is_not(None))
    )
    return {(tensors, head) for tensors, head in rows}


def _requeue(connection: Connection, job: Row[Any], failures: int) -> None:
    """Void the claim on a job. The next patrol sends the job's message again."""
    tensors = None if job.head is None else job.tensors
    values = {"token": job.token + 1, "lease_until": None, "send_at": 0, "failures": failures}
    connection.execute(update(jobs).filter_by(id=job.id).values(**values, tensors=tensors))


def _key(held: Claim) -> dict[str, int]:
    return {"job": held.job_id, "held": held.token}


def _lock(connection: Connection, held: Claim) -> Row[Any] | None:
    return connection.execute(_LOCK, _key(held)).first()


def _remove(connection: Connection, held: Claim) -> bool:
    return connection.execute(_REMOVE, _key(held) | {"batch": held.batch.id}).rowcount > 0
