"""The dispatcher's and a job's queries, with 100 batches waiting and with 100,000."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from sqlalchemy import Connection

from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.db import runs
from attnflow.db.database import Database
from attnflow.db.queue import admission, jobs, patrol
from attnflow.db.read.status import read_status
from attnflow.db.schema import tables
from benchmarks.common import report
from benchmarks.processes import DATABASES, analyse, empty_database

_SIZES = (100, 100_000)
_BATCHES_TIMED = 40


def main(lines: list[str]) -> None:
    rows = []
    for kind in DATABASES:
        few, many = (_measure(kind, size) for size in _SIZES)
        rows += [[kind, step, few[step], many[step], many[step] / few[step]] for step in few]
    columns = ["database", "step", *(f"{size:,} batches" for size in _SIZES), "larger / smaller"]
    report("The dispatcher, on made-up batches: median ms", columns, rows)


def _measure(kind: str, size: int) -> dict[str, float]:
    times: dict[str, list[float]] = defaultdict(list)
    with empty_database(kind) as db, Database(db) as database:
        long, _ = _add_run(database.create(), "long", size), _add_run(database, "short", 20)
        analyse(database)

        def timed(step: str, action: Callable[..., Any], *arguments: object) -> Any:
            began = time.perf_counter()
            with database.write() as connection:
                result = action(connection, *arguments)
            times[step].append(1000 * (time.perf_counter() - began))
            return result

        while len(times["commit"]) < 2 * _BATCHES_TIMED:
            for message in timed("dispatch", _dispatch):
                claim = timed("claim", jobs.claim, message.job, "bench")
                timed("commit", _commit, database, claim)
            timed("patrol", _patrol)
            timed("status", read_status, long)
    return {step: median(values) for step, values in times.items()}


def _dispatch(connection: Connection) -> list[patrol.Message]:
    admission.admit(connection)
    return patrol.take_messages(connection)


def _patrol(connection: Connection) -> None:
    patrol.expire_leases(connection)
    admission.withdraw_blocked(connection)
    patrol.overdue_jobs(connection)


def _commit(connection: Connection, database: Database, claim: jobs.Claim) -> None:
    if claim.head is None:
        assert jobs.complete_model_job(connection, claim, lambda connection: None)
    else:
        assert jobs.complete(connection, claim, lambda connection: None)


def _add_run(database: Database, name: str, size: int) -> int:
    """A run of one head, whose batches have a sentence each."""
    with database.write() as connection:
        run = runs.create_run(connection, name, NetworkSpec(Settings(revision="none"), 1, 1)).id
        runs.change_run(connection, run, on_cluster=True, reading=False, total=size)
        ids = range(run * _SIZES[-1], run * _SIZES[-1] + size)
        batch = {"run_id": run, "n_sentences": 1, "tensor_bytes": 4}
        batch |= {"admitted": False, "suspect": False}
        database.insert(connection, tables.batches, [batch | {"id": n} for n in ids])
        sentence = {"run_id": run, "state": "pending", "n_tokens": 1, "truncated": False}
        sentence |= {"fingerprint": b"", "record": 0, "encoding": bytes(9), "text": "a"}
        rows = (sentence | {"sentence": index, "batch_id": n} for index, n in enumerate(ids))
        database.insert(connection, tables.sentences, list(rows))
    return run
