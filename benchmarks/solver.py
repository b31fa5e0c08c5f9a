"""The solver beside SciPy's and OR-Tools', on real heads, one thread each.

`python -m benchmarks.solver CORPUS MODEL` times only that model's closest flows beside SciPy.
With `stage` in the model's place, it times only the work around the solver.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import attnflow
from attnflow.attention.sources import open_model
from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.values import DEFAULT_MODEL
from attnflow.core.results import ResultsBuilder
from attnflow.core.text.records import Record, Tokenized
from attnflow.flow import kernels, solve
from attnflow.flow.batch import add_batch
from benchmarks import peers
from benchmarks.common import long_texts, race, real_heads, report

_MODELS = (DEFAULT_MODEL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
_SAMPLE, _SHORT = 200, 16
_STAGE_SAMPLE, _BATCH_TOKENS = 1000, 2048
_TEXTS = {32: 10, 128: 3, 512: 1}  # by their tokens
_COLUMNS = ["heads of", "value, µs", "x SciPy", "x OR-Tools", "closest flow, µs", "x SciPy"]
_COLUMNS += ["x OR-Tools", "slowest head, µs", "worst, in SciPy's times"]


def main(lines: list[str]) -> None:
    logging.getLogger("attnflow").setLevel(logging.ERROR)
    for model in _MODELS:
        rows = [["the corpus", *_compare(_corpus_heads(lines, model))]]
        for n_tokens, count in _TEXTS.items():
            texts = long_texts(lines, n_tokens, count)
            stacks = [real_heads(text, n_tokens, model) for text in texts]
            rows.append([f"{n_tokens} tokens", *_compare(stacks)])
        report(f"{model}: a head's mean time, and how many times as fast as peers", _COLUMNS, rows)
    _time_stage(lines)


def _corpus_heads(lines: list[str], model: str) -> list[Floats]:
    return [real_heads(line, None, model) for line in lines[:: -(-len(lines) // _SAMPLE)]]


def _time_closest(lines: list[str], model: str) -> None:
    """SciPy's time grows faster with the length, so short sentences are its best case."""
    stacks = _corpus_heads(lines, model)
    short = [stack for stack in stacks if stack.shape[-1] <= _SHORT]
    rows = [["the corpus", *_beside_scipy(stacks)]]
    if short:
        rows.append([f"up to {_SHORT} tokens", *_beside_scipy(short)])
    columns = ["heads of", "closest flow, µs", "SciPy, µs", "x SciPy"]
    report(f"{model}: a head's mean time", columns, rows)


def _beside_scipy(stacks: list[Floats]) -> list[float]:
    scipy = [peers.scipy_dinic(network) for stack in stacks for network in stack]
    runners = {
        "closest": lambda: [attnflow.max_flow(stack).value for stack in stacks],
        "scipy": lambda: [peer() for peer in scipy],
    }
    ours, theirs = (seconds / len(scipy) * 1e6 for seconds in race(runners).values())
    return [ours, theirs, theirs / ours]


def _compare(stacks: list[Floats]) -> list[float]:
    """Our solvers are called once for each text, with all its heads."""
    networks = [network for stack in stacks for network in stack]
    scipy, or_tools = ([peer(n) for n in networks] for peer in (peers.scipy_dinic, peers.or_tools))
    runners = {
        "value": lambda: [attnflow.max_flow_value(stack) for stack in stacks],
        "closest": lambda: [attnflow.max_flow(stack).value for stack in stacks],
        "scipy": lambda: [peer() for peer in scipy],
        "or-tools": lambda: [peer() for peer in or_tools],
    }
    value, *others = (np.hstack(runner()) for runner in runners.values())
    for other in others:  # The peers round their capacities.
        np.testing.assert_allclose(other, value, rtol=1e-4)
    rounds = 5 if networks[0].size < 1e5 else 2
    *own, by_scipy, by_or_tools = (s / len(networks) for s in race(runners, rounds).values())
    row = [each for mean in own for each in (mean * 1e6, by_scipy / mean, by_or_tools / mean)]
    ours, theirs = np.transpose([*map(_alone, networks, scipy)])
    return [*row, ours.max() * 1e6, (ours / theirs).max()]


def _alone(network: Floats, scipy: Callable[[], float]) -> list[float]:
    runners = {"closest": partial(attnflow.max_flow, network), "scipy": scipy}
    return [*race(runners, 3 if network.size < 1e5 else 1).values()]


def _time_stage(lines: list[str]) -> None:
    """A CPU job's time inside the solver's kernel, and on all else from a tensor to `Results`."""
    sentences, jobs = lines[:_STAGE_SAMPLE], []
    with open_model(DEFAULT_MODEL, None, "cpu", {}) as (reader, model):
        spec = model.info.network(reader.settings)
        for batch in _batches(reader.tokenize([*map(Record, sentences)])):
            tensors = model.attend(batch.encodings, spec.heads, spec.layout)
            jobs += [(spec, batch, head, tensors[head]) for head in spec.heads]
    rounds = [[_time_job(*job) for job in jobs] for _ in range(5)]
    solver, rest = np.min(rounds, axis=0).sum(0) * 1e6 / len(sentences)
    columns = ["the solver, µs", "the rest, µs", "the rest / the solver"]
    report(f"{DEFAULT_MODEL}: solving a sentence", columns, [[solver, rest, rest / solver]])


def _batches(sentences: list[Tokenized]) -> Iterator[Batch]:
    ordered = sorted(sentences, key=lambda each: len(each.encoding))
    numbers = np.cumsum([len(each.encoding) for each in ordered]) // _BATCH_TOKENS
    for number in np.unique(numbers):
        members = np.flatnonzero(numbers == number).tolist()
        encodings = [ordered[n].encoding for n in members]
        yield Batch(number, members, encodings, [ordered[n].objective for n in members])


def _time_job(spec: NetworkSpec, batch: Batch, head: int, tensor: Floats) -> tuple[float, float]:
    """The CPU seconds in the solver, and in the rest."""
    in_solver = []

    def timed(*arguments: Any) -> None:
        entered = time.thread_time()
        kernels.solve_flows(*arguments)
        in_solver.append(time.thread_time() - entered)

    with patch.object(solve, "solve_flows", timed):
        began, rows = time.process_time(), ResultsBuilder()
        add_batch(rows, spec, batch, head, tensor)
        assert not rows.build().failures
        return sum(in_solver), time.process_time() - began - sum(in_solver)


if __name__ == "__main__":
    logging.getLogger("attnflow").setLevel(logging.ERROR)
    corpus = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()
    if sys.argv[2] == "stage":
        _time_stage(corpus)
    else:
        _time_closest(corpus, sys.argv[2])
