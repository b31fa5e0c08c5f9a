"""`attnflow run` beside the paper's way, beside its forward pass alone, and beside the cluster."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import attnflow
from attnflow.core.options.values import DEFAULT_MODEL
from benchmarks.common import report
from benchmarks.forward import fastest_forward_pass
from benchmarks.processes import attnflow_command, python, scratch
from support.cluster import ATTNFLOW, Cluster
from support.corpora import write_corpus
from support.results import assert_same_rows
from support.servers import free_port

_ROUNDS = 2


def main(lines: list[str]) -> None:
    with scratch() as folder, _cluster(folder) as cluster:
        one = write_corpus(folder / "one.txt", ["Start up."])
        corpus = write_corpus(folder / "corpus.txt", lines)
        ways = {
            "run": ["run", "--db", folder / "run.db", "--device", "cpu"],
            "cluster": ["submit", "--db", cluster.db, "--broker", cluster.redis.url, "--wait"],
        }
        attnflow_command(*ways["cluster"], one)  # The workers load the model and the solver.
        times = {(way, file): [] for way in ways for file in (one, corpus)}
        forward = []
        for number in range(_ROUNDS):
            forward.append(fastest_forward_pass(lines))
            for (way, file), seconds in times.items():
                name = f"{'one' if file is one else 'corpus'}-{number}"
                seconds.append(attnflow_command(*ways[way], file, "--name", name).seconds)
        paper = python("benchmarks.paper", DEFAULT_MODEL, corpus)

        ours = attnflow.load("corpus-0", folder / "run.db")
        theirs = np.ravel([json.loads(line) for line in paper.output.splitlines()])
        np.testing.assert_allclose(ours.to_pandas().max_flow, theirs, rtol=1e-4)
        assert_same_rows(attnflow.load("corpus-0", cluster.db), ours, ["head_flows", "token_flows"])

    whole = {way: min(times[way, corpus]) for way in ways}
    working = {way: whole[way] - min(times[way, one]) for way in ways}
    rows = [
        ("the paper's way, with start-up", paper.seconds, None, None),
        ("run, with start-up", whole["run"], "the paper's way", paper.seconds),
        ("the forward pass alone", min(forward), None, None),
        ("run, start-up aside", working["run"], "the forward pass", min(forward)),
        ("the cluster, start-up aside", working["cluster"], "run", working["run"]),
    ]
    report(
        f"{len(lines):,} sentences into SQLite",
        ["way", "seconds", "sentences a second", "beside", "times as fast"],
        [
            [name, seconds, len(lines) / seconds, peer, its and its / seconds]
            for name, seconds, peer, its in rows
        ],
    )


@contextmanager
def _cluster(folder: Path) -> Iterator[Cluster]:
    with Cluster(folder, folder / "cluster.db") as cluster:
        up = cluster.start(*ATTNFLOW, "up", "--port", free_port())
        try:
            yield cluster
        finally:
            up.popen.terminate()
            up.popen.wait()
