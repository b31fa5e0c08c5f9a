"""The patrol: a regular search for dead workers and lost messages.

The caller holds the dispatch lock. Rows that a worker has locked are skipped, never waited for.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from attnflow.core import timers
from attnflow.db.columns import Now
from attnflow.db.queue.batches import lock_batch
from attnflow.db.queue.jobs import WAITING, count_failure
from attnflow.db.schema.tables import batches, cluster, jobs, runs

_DESCRIBED = (
    select(jobs.c.id, runs.c.name, batches.c.id, jobs.c.head, batches.c.n_sentences)
    .select_from(jobs.join(batches).join(runs))
    .where(WAITING)
    .order_by(jobs.c.id)
    .with_for_update(of=jobs, skip_locked=True)
)
_NEW = _DESCRIBED.where(jobs.c.sends == 0)
_LOST_OR_NEW = _DESCRIBED.where((jobs.c.sends == 0) | jobs.c.id.in_(bindparam("lost")))
_MARK_SENT = (
    update(jobs)
    .where(jobs.c.id.in_(bindparam("sent")))
    .values(sends=jobs.c.sends + 1, send_at=Now() + timers.GRACE)
)


class Message(NamedTuple):
    """A Celery task's arguments. Only `job` is needed; the rest is for display in Flower."""

    job: int
    run: str
    batch: int
    head: int | None
    sentences: int


def begin_patrol(connection: Connection) -> bool:
    """Whether a patrol is due. Every worker tries on a timer, and one of them is enough."""
    since = connection.execute(select(Now() - cluster.c.patrolled_at)).scalar_one()
    if 0 <= since < timers.PATROL / 2:
        return False
    connection.execute(update(cluster).values(patrolled_at=Now()))
    if since > timers.LEASE / 2:
        # The database was probably down, so no lease could be renewed. Allow time for that.
        grace = Now() + timers.GRACE
        connection.execute(
            update(jobs)
            .where(_free(jobs.c.lease_until.between(1, grace)))
            .values(lease_until=grace)
        )
    return True


def expire_leases(connection: Connection) -> bool:
    """Count each expired lease against its job. Returns whether there were any."""
    expired = select(jobs).where(jobs.c.lease_until < Now())
    found = connection.execute(expired).all()
    for seen in found:
        if batch := lock_batch(connection, seen.batch_id, wait=False):
            this = expired.where(jobs.c.id == seen.id).with_for_update(skip_locked=True)
            if job := connection.execute(this).first():
                stage = (
                    "computing its attention" if job.head is None else f"solving head {job.head}"
                )
                count_failure(
                    connection, batch, job, f"its worker died or hung while {stage}", certain=False
                )
    return bool(found)


def overdue_jobs(connection: Connection) -> set[int]:
    """The jobs that were sent a while ago, and that nobody has claimed."""
    return set(
        connection.scalars(
            select(jobs.c.id).where(WAITING, jobs.c.sends > 0, jobs.c.send_at <= Now())
        )
    )


def take_messages(connection: Connection, lost: Collection[int] = ()) -> list[Message]:
    """The messages of new jobs, and of the `lost` ones. The caller sends them after committing."""
    rows = connection.execute(_LOST_OR_NEW, {"lost": [*lost]}) if lost else connection.execute(_NEW)
    if messages := [Message(*row) for row in rows]:
        connection.execute(_MARK_SENT, {"sent": [message.job for message in messages]})
    return messages


def _free(condition: Any) -> Any:
    """A condition for the jobs that meet `condition` and that nobody else has locked."""
    return jobs.c.id.in_(select(jobs.c.id).where(condition).with_for_update(skip_locked=True))
