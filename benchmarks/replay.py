"""The host's side of `run`: recorded attention takes the model's place, as if on a very fast GPU.

It reports the CPU time of every stage and process, beside the solver's own on the same networks.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import cycle
from pathlib import Path
from threading import local
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import attnflow
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.model import Model
from attnflow.attention.sources import CheckpointKey, cached_checkpoint
from attnflow.core.arrays import Floats
from attnflow.core.text.records import Encoding
from attnflow.db.files import filing
from attnflow.db.queue.grouping import GPU_BATCH_TOKENS
from attnflow.workers.local import solvers
from attnflow.workers.local.runner import LocalRunner
from attnflow.workers.local.writer import Writer
from benchmarks.common import report, solver_seconds
from benchmarks.forward import attention_of
from benchmarks.processes import scratch
from support.corpora import write_corpus

_SENTENCES = 60_000
WAYS = ("SQLite, threads", "SQLite, processes", "files, threads", "files, processes")
_MODEL, _HELPERS = "the model", "tokenizing and other threads"
_CHILDREN = "solver processes, start-up included"
_READING, _HOST, _WRITER = SERIAL = ("reading", "the model's host side", "the writer")
_STAGES = [
    (attnflow, "run", _READING),  # All that the main thread does outside the other stages.
    (LocalRunner, "_launch_next", _HOST),
    (solvers.Solvers, "_perform", "solver threads"),
    (solvers.Solvers, "_file", "filing, in solver threads"),
    (filing, "_record", _WRITER),  # It holds the lock that the writer needs.
    (Writer, "_commit", _WRITER),
    (Writer, "_add_sums", _WRITER),
]


class Meter:
    """Adds up each thread's CPU time by stage. A stage does not include those that it calls."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._thread = local()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        outer, began = getattr(self._thread, "stage", None), time.thread_time()
        self._thread.stage = name
        try:
            yield
        finally:
            spent, self._thread.stage = time.thread_time() - began, outer
            self.seconds.update({name: spent, **({outer: -spent} if outer else {})})

    def timing(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return wraps(function)(lambda *given, **named: self.stage(name)(function)(*given, **named))


def main(lines: list[str]) -> None:
    measure(lines, *attention_of(lines))


def measure(
    lines: list[str], encodings: list[Encoding], attention: list[Floats], ways: Sequence[str] = WAYS
) -> None:
    times = -(-_SENTENCES // len(lines))
    expected = np.hstack([attnflow.max_flow_value(heads.mT) for heads in attention])
    attnflow.max_flow(attention[0])
    columns = {}
    for way in ways:
        processes = len(os.sched_getaffinity(0)) * ("processes" in way)
        with scratch() as folder, patch.dict(os.environ, {solvers.VARIABLE: str(processes)}):
            files = folder / "flows" if "files" in way else None
            corpus = write_corpus(folder / "corpus.txt", lines * times)
            before = solver_seconds(attention)
            run, seconds, elapsed = replay(
                corpus, folder / "flows.db", encodings, attention, files=files
            )
            solver = times * min(before, solver_seconds(attention))
            found = run.to_pandas().max_flow.to_numpy().reshape(times, -1)
            np.testing.assert_allclose(found, np.tile(expected, (times, 1)), rtol=1e-6)
        whole, per_sentence = seconds.total(), 1000 / (times * len(lines))
        columns[way] = {
            **{f"{name}, CPU ms": each * per_sentence for name, each in seconds.items()},
            "all but the model, CPU ms": whole * per_sentence,
            "the solver alone, CPU ms": solver * per_sentence,
            "all but the model / the solver": whole / solver,
            "the busiest serial stage / the solver": max(seconds[s] for s in SERIAL) / solver,
            "sentences a second": times * len(lines) / elapsed,
        }
    rows = [[name, *(each.get(name) for each in columns.values())] for name in columns[ways[-1]]]
    report(f"For each of {times * len(lines):,} sentences", ["", *columns], rows)


@patch.object(CheckpointKey, "load", lambda *given: cached_checkpoint(*given))
def replay(
    corpus: Path, db: Path, encodings: list[Encoding], attention: list[Floats], **options: Any
) -> tuple[attnflow.Run, Counter[str], float]:
    """Returns the run, each stage's CPU seconds, and the seconds that passed."""
    recorded = {e["id"].tobytes(): a for e, a in zip(encodings, attention, strict=True)}
    meter = Meter()
    torch.set_num_threads(1)  # Idle threads would spin, on the model's account.
    with scratch() as folder:  # This loads the model, and all that is imported late.
        attnflow.run(["Hi"], folder / "first.db", device="cpu", files=folder / "files")

    def forward(model: Model, encodings: Sequence[Encoding], collector: Collector) -> None:
        model.inputs.of(encodings)
        with meter.stage(_MODEL):
            layers = _padded([recorded[each["id"].tobytes()] for each in encodings])
        for number, layer in enumerate(layers):
            collector.add(number, layer)

    with ExitStack() as patches:
        patches.enter_context(patch.object(Model, "_forward", forward))
        for owner, name, stage in _STAGES:
            timed = meter.timing(getattr(owner, name), stage)
            patches.enter_context(patch.object(owner, name, timed))
        began = os.times()
        run = attnflow.run(corpus, db, device="cpu", batch_tokens=GPU_BATCH_TOKENS, **options)
        user, system, *of_children, elapsed = np.subtract(os.times(), began)
    seconds = meter.seconds
    seconds[_HELPERS], seconds[_CHILDREN] = user + system - seconds.total(), sum(of_children)
    del seconds[_MODEL]
    return run, seconds, elapsed


def write_labelled(path: Path, lines: list[str], size: int) -> Path:
    """JSON Lines with that many records, which go round the lines."""
    with path.open("w") as file:
        for number, text in zip(range(size), cycle(lines)):
            print(json.dumps({"id": number, "text": text, "label": number % 2}), file=file)
    return path


def _padded(sentences: list[Floats]) -> torch.Tensor:
    """(layer, sentence, head, query, key), as a model gives it."""
    n_heads, n_layers, width, _ = sentences[-1].shape
    layers = np.zeros((n_layers, len(sentences), n_heads, width, width), np.float32)
    for number, each in enumerate(sentences):
        layers[:, number, :, : each.shape[-1], : each.shape[-1]] = each.swapaxes(0, 1)
    return torch.from_numpy(layers)
