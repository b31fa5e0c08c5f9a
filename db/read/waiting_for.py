"""Why an unfinished run is not moving, and what the user can do about it."""

import shlex
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Row, func, select

from attnflow.db.queue.jobs import WAITING
from attnflow.db.queue.presence import EVERY_RUN, LiveWorkers, read_live_workers, workers_needed
from attnflow.db.read.outdated import why_not_continued
from attnflow.db.runs import RunSpec, maths_of
from attnflow.db.schema.tables import batches, jobs
from attnflow.version import MATHS_VERSION

NO_WORKER = "No {kind} worker is serving this database; start `attnflow worker {kind}`."
_STALL_SECONDS = 60


def waiting_for(connection: Connection, run: Row[Any]) -> list[str]:
    live = read_live_workers(connection)
    if any(worker.run_id == run.id for worker in live.workers):
        return []
    if maths_of(run) < MATHS_VERSION:
        return [why_not_continued(connection, RunSpec.from_row(run))]
    if not run.on_cluster:
        name = shlex.quote(run.name)  # An older attnflow gave the same command another name.
        return [
            "No process is working on it; the same `attnflow run` command resumes it, with "
            f"--name {name}."
        ]
    return [*dict.fromkeys(_of_workers(live, run))] or [*_of_stall(connection, live, run)]


def missing_workers(connection: Connection, run: Row[Any]) -> list[str]:
    """The kinds of worker that a run on the cluster lacks."""
    if not run.on_cluster or maths_of(run) < MATHS_VERSION:
        return []
    live = read_live_workers(connection)
    return [kind for kind in workers_needed(run) if not live.of_kind(kind)]


def _of_workers(live: LiveWorkers, run: Row[Any]) -> Iterator[str]:
    for kind in workers_needed(run):
        if not live.of_kind(kind):
            yield NO_WORKER.format(kind=kind)
        for worker in live.of_kind(kind):
            if worker.maths_version != maths_of(run):
                yield (
                    f"{worker.name} runs attnflow {worker.version}, whose mathematics differs from "
                    f"this run's; start a {kind} worker of attnflow {run.version}."
                )
    if dispute := live.store_mismatch(sure=True):
        yield dispute
    for note in live.notes:
        if note.run_id in (run.id, EVERY_RUN):
            yield f"{note.worker}: {note.note}"


def _of_stall(connection: Connection, live: LiveWorkers, run: Row[Any]) -> Iterator[str]:
    # In whole minutes, so that `wait` repeats itself no more often than that.
    moved = select(func.max(batches.c.moved_at)).filter_by(admitted=True, run_id=run.id)
    minutes = int(
        (run.now - max(run.progressed_at, connection.scalar(moved) or 0)) // _STALL_SECONDS
    )
    if minutes < 1:
        return
    if run.reading and run.done + run.failed == run.total:
        yield "All that was read is done. If its `attnflow submit` has stopped, give it again."
        return
    counts = select(func.count(jobs.c.lease_until), func.max(jobs.c.sends).filter(WAITING))
    working, sends = connection.execute(
        counts.join(batches).where(batches.c.run_id == run.id)
    ).one()
    brokers = sorted({worker.broker for worker in live.workers if worker.broker})
    if len(brokers) > 1:
        cause = f"The workers name different brokers ({', '.join(brokers)}); they must share one."
    elif dispute := live.store_mismatch(sure=False):
        cause = dispute
    elif working:
        cause = f"Workers are still on {working} of its jobs."
    elif sends and sends > 1:
        cause = f"A job was sent {sends} times and never claimed; see the workers' logs."
    else:
        cause = "Its jobs wait behind other work; `attnflow doctor` checks the rest."
    yield f"Nothing has moved for {minutes} min. {cause}"
