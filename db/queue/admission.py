"""Admitting batches, that is, creating their jobs. The caller must hold the dispatch lock."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    Connection,
    Row,
    bindparam,
    distinct,
    exists,
    false,
    func,
    select,
    true,
    update,
)

from attnflow.db.queue import batches as batching
from attnflow.db.queue import presence
from attnflow.db.queue.jobs import IS_GPU_JOB, WAITING, add_jobs
from attnflow.db.runs import RunSpec, active_runs, tensor_budget
from attnflow.db.schema.tables import batches, jobs, runs

# Built once, because building a statement takes longer than running it.
_ADMITTED = batches.c.admitted == true()
_IN_FLIGHT = select(func.sum(batches.c.tensor_bytes)).where(_ADMITTED)
_COUNT_WAITING = select(
    func.count().filter(IS_GPU_JOB), func.count(distinct(jobs.c.batch_id)).filter(~IS_GPU_JOB)
).where(WAITING)
_NEXT = (
    select(batches)
    .where(batches.c.admitted == false(), batches.c.run_id == bindparam("run"))
    .order_by(batches.c.id)
    .limit(1)
    .with_for_update(skip_locked=True)
)
_ADMIT = update(batches).where(batches.c.id == bindparam("batch")).values(admitted=True)
_SET_TURN = update(runs).where(runs.c.id == bindparam("run"))


def bytes_in_flight(connection: Connection) -> int:
    """The total size of the admitted batches' tensors."""
    return int(connection.scalar(_IN_FLIGHT) or 0)


def admit(connection: Connection) -> None:
    """Admit batches while their tensors fit the budget. Runs take turns.

    Only enough jobs are queued to keep every worker busy. A queue is first in, first out, so a
    long queue would delay any run that is submitted later.
    """
    live = presence.read_live_workers(connection)
    for_gpu, for_cpu = connection.execute(_COUNT_WAITING).one()
    places = 2 * max(live.slots("gpu"), 1) - for_gpu
    if places <= 0:
        return
    cpus_full = for_cpu >= 4 + live.slots("cpu")
    budget = tensor_budget(connection)
    spent = bytes_in_flight(connection)
    active = active_runs(connection)
    turn = max((row.turn for row in active), default=0)
    line = [RunSpec.from_row(row) for row in active if not live.blocked_kinds(row)]
    line = [run for run in line if not run.refusal]  # Only a newer worker admits refused runs.
    while line and places > 0:
        run = line.pop(0)
        batch = None if cpus_full and run.parts else _next_batch(connection, run.id)
        if batch is None:
            continue
        if batch.tensor_bytes > budget:
            batching.refuse(
                connection, run, batch, batching.over_budget(batch.tensor_bytes, budget)
            )
        elif run.parts and spent + batch.tensor_bytes > budget:
            cpus_full = True  # The run keeps its turn, or small batches could starve a large one.
            continue
        else:
            spent, places, turn = spent + batch.tensor_bytes, places - 1, turn + 1
            connection.execute(_ADMIT, {"batch": batch.id})
            add_jobs(connection, batch.id, run.parts)
            connection.execute(_SET_TURN, {"run": run.id, "turn": turn})
        line.append(run)


def withdraw_blocked(connection: Connection) -> bool:
    """Undo the admission of batches that no live worker can run. True if there were any."""
    live, found = presence.read_live_workers(connection), False
    for run in active_runs(connection):
        if kinds := live.blocked_kinds(run):
            mine = jobs.c.batch_id == batches.c.id
            stuck = ~exists().where(mine, jobs.c.lease_until.is_not(None))
            if "cpu" not in kinds:
                stuck &= exists().where(mine, IS_GPU_JOB)
            for batch in admitted_batches(connection, run.id, stuck, wait=False):
                batching.withdraw(connection, batch)
                found = True
    return found


def admitted_batches(
    connection: Connection, run_id: int, *conditions: Any, wait: bool
) -> Sequence[Row[Any]]:
    """Lock a run's admitted batches. Unless `wait`, skip those that are locked already."""
    statement = select(batches).where(_ADMITTED, batches.c.run_id == run_id, *conditions)
    return connection.execute(
        statement.order_by(batches.c.id).with_for_update(skip_locked=not wait)
    ).all()


def _next_batch(connection: Connection, run_id: int) -> Row[Any] | None:
    return connection.execute(_NEXT, {"run": run_id}).first()
