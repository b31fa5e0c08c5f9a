"""How many jobs a second the dispatcher and PostgreSQL can coordinate, when the stages are free.

It is also loaded into the workers with `--include`, and makes them so.
"""

import logging
import os
import sys
import time
from types import SimpleNamespace

import numpy as np

import attnflow
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.provenance import Provenance
from attnflow.core.results import Explained, Results
from attnflow.db.runs import RunSpec
from attnflow.workers.cluster.checkpoints import Checkpoints
from attnflow.workers.cluster.cpu import CpuHandler
from attnflow.workers.cluster.gpu import GpuHandler
from attnflow.workers.kinds import flows
from benchmarks import ROOT
from benchmarks.common import report
from benchmarks.processes import cpu_seconds, empty_database, scratch
from support.cluster import Cluster
from support.results import ones_for, select

_PROCESSES = {"gpu": 4, "cpu": 24}
_BATCHES, _HEADS = 400, 12


def main(lines: list[str]) -> None:
    logging.getLogger("attnflow").setLevel(logging.ERROR)
    with empty_database("PostgreSQL") as db, scratch() as folder, Cluster(folder, db) as cluster:
        for kind, count in _PROCESSES.items():
            given = f"worker -Q attnflow.{kind} -c {count} -n {kind} --include benchmarks.ceiling"
            celery = [sys.executable, "-m", "celery", "-A", "attnflow.workers", *given.split()]
            quiet = "--without-mingle", "--without-gossip"
            cluster.start(*celery, *quiet, PYTHONPATH=str(ROOT), FREE_STAGES="1")
        for count in (_BATCHES // 4, _BATCHES):  # The first wakes every process.
            run = attnflow.submit(lines[:count], db, cluster.redis.url, batch_tokens=1)
            before, done = cpu_seconds(cluster, *_PROCESSES), run.status().done
            began = time.perf_counter()
            assert run.wait(progress=False).done == count
        seconds, jobs = time.perf_counter() - began, (count - done) * (1 + _HEADS)
        spent = {
            name: now - before[name] for name, now in cpu_seconds(cluster, *_PROCESSES).items()
        }
        assert select(db, "SELECT DISTINCT max_flow FROM head_flows") == [(1,)]
    rows = [["jobs a second", jobs / seconds]]
    rows += [[f"{name}, CPU ms a job", 1000 * each / jobs] for name, each in spent.items()]
    report(f"{sum(_PROCESSES.values())} processes, {jobs:,} free jobs", ["", "figure"], rows)


def _attend(model: object, run: RunSpec, batch: Batch) -> ModelOutput:
    zeros = np.zeros(run.tensor_bytes(batch.encodings), np.uint8).view(np.float32)
    return ModelOutput(Explained(), zeros.reshape(_HEADS, -1))


def _solve(run: RunSpec, batch: Batch, head: int, tensor: object) -> Results:
    return ones_for(batch, head, run.n_layers)


if os.environ.get("FREE_STAGES"):
    flows.attend, flows.on_cpu = _attend, _solve
    CpuHandler.warm_up = GpuHandler.warm_up = staticmethod(lambda: None)
    Checkpoints.model_for = lambda *_, **__: SimpleNamespace(
        device="nowhere", provenance=Provenance()
    )
    Checkpoints.holds = lambda *_: True
