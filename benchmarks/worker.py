"""A CPU worker on one core, fed as fast as it can eat, beside one thread of the solver alone."""

import logging
import os
import shutil
import sys
import time

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.text.records import Encoding
from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.dispatcher import Dispatcher
from benchmarks import ROOT
from benchmarks.common import report, size_of, solver_seconds
from benchmarks.forward import attention_of
from benchmarks.processes import cpu_seconds, empty_database, scratch
from support.cluster import ATTNFLOW, Cluster
from support.results import select

_SENTENCES = 20_000
_PARTS = ("the feeder", "the worker")


def main(lines: list[str]) -> None:
    logging.getLogger("attnflow").setLevel(logging.ERROR)  # It would say that it waits for workers.
    recorded = attention_of(lines)
    for in_files in (False, True):
        measure(lines, *recorded, in_files)


def measure(
    lines: list[str], encodings: list[Encoding], attention: list[Floats], in_files: bool
) -> None:
    times = -(-_SENTENCES // len(lines))
    with empty_database("PostgreSQL") as db, scratch() as folder, Cluster(folder, db) as cluster:
        names = (encoding["id"].tobytes().hex() for encoding in encodings)
        tensors = (heads.reshape(len(heads), -1) for heads in attention)
        np.savez(folder / "ready.npz", **dict(zip(names, tensors, strict=True)))
        run = attnflow.submit(
            lines * times,
            db,
            cluster.redis.url,
            name="fed",
            files=folder / "flows" if in_files else None,
            progress=False,
        )
        run.cancel()
        _start_workers(cluster, lines[0])
        alone = [solver_seconds(attention)]
        before = cpu_seconds(cluster, *_PARTS)
        worker = _time_run(cluster, run) / times
        spent = {
            name: (now - before[name]) / times
            for name, now in cpu_seconds(cluster, *_PARTS).items()
        }
        alone.append(solver_seconds(attention))

        first = select(
            db,
            f"SELECT max_flow FROM head_flows WHERE run = 'fed' AND sentence < {len(lines)} "
            "ORDER BY sentence, head",
        )
        expected = np.hstack([attnflow.max_flow_value(heads.mT) for heads in attention])
        np.testing.assert_allclose(np.ravel(first), expected, rtol=1e-6)
        with Database(db) as database:
            ((disk,),) = fetch(database, "SELECT pg_database_size(current_database())").rows
        disk += size_of(folder / "flows")
    report(
        f"A CPU worker, from Redis to {'files' if in_files else 'PostgreSQL'}, "
        f"{len(lines) * times:,} sentences",
        ["", "figure"],
        [
            ["the solver alone, sentences a second", len(lines) / min(alone)],
            ["the worker, sentences a second", len(lines) / worker],
            ["the worker's rate / the solver's", min(alone) / worker],
            *([f"{name}, CPU ms a sentence", 1000 * s / len(lines)] for name, s in spent.items()),
            ["tensors, KB a sentence", sum(a.nbytes for a in attention) / len(lines) / 1000],
            ["disk, KB a sentence", disk / len(lines) / times / 1000],
        ],
    )


def _start_workers(cluster: Cluster, text: str) -> None:
    feeder = "worker -Q attnflow.gpu --include benchmarks.ready --without-mingle --without-gossip"
    celery = [sys.executable, "-m", "celery", "-A", "attnflow.workers"]
    cluster.start(*celery, *feeder.split(), PYTHONPATH=str(ROOT))
    if shutil.which("taskset"):
        cluster.start("taskset", "-c", max(os.sched_getaffinity(0)), *ATTNFLOW, "worker", "cpu")
    else:
        cluster.start(*ATTNFLOW, "worker", "cpu", "--concurrency", 1)
    attnflow.submit([text], cluster.db, cluster.redis.url, progress=False).wait(600)


def _time_run(cluster: Cluster, run: attnflow.Run) -> float:
    began = time.perf_counter()
    run.retry()
    with Database(cluster.db) as database:
        Dispatcher(database, Broker(cluster.redis.url)).dispatch()
    assert run.wait(progress=False).failed == 0
    return time.perf_counter() - began
