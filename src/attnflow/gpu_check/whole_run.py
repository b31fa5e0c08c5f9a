"""Whole runs, from text to SQLite: their rows beside the CPU's, and their speed."""

import logging
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

import attnflow
from attnflow.attention.trials.conditions import time_bare_forward
from attnflow.attention.trials.random_models import random_sentences
from attnflow.core.arrays import Floats
from attnflow.gpu_check.bench import FULL_SIZE, Bench, Finding

_NEEDED = ("sqlalchemy", "alembic", "orjson", "pyarrow", "psutil", "rich")
_TOKENS, _NAME = 18, "check"
_ALLOWED = 1e-3  # As a relative L1 error, in any column of any sentence.
# name: the model, the number of sentences, and the options. The first two fill several batches,
# so that one is solved while the next is on its way from the device.
_KINDS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "plain": ("bert", 60, {"batch_tokens": 1500}),
    "joint": ("llama", 60, {"heads": "joint", "batch_tokens": 1500}),
    "explain": ("llama", 6, {"preset": "explain"}),
}
# The views and columns to compare. A minimum cut is left out, since rounding may choose among ties.
_COMPARED = {"head_flows": "max_flow", "token_flows": "flow, attention"}


def run(bench: Bench) -> Iterator[Finding]:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        yield Finding("skipped", f"a whole run needs {', '.join(missing)}")
        return
    logging.getLogger("attnflow").setLevel(logging.ERROR)
    yield from whole_runs(bench, _KINDS)
    yield _timed(bench)


def whole_runs(bench: Bench, kinds: Iterable[str]) -> Iterator[Finding]:
    for kind in kinds:
        name, count, options = _KINDS[kind]
        texts = _texts([3 + 37 * n % 120 for n in range(count)])
        found, expected = (
            _run(bench, texts, name, device, **options) for device in (str(bench.device), "cpu")
        )
        yield _compared(f"{name}, {kind}", found, expected, count)


def _timed(bench: Bench) -> Finding:
    """Both rates are for the same ids. A random model is easier to solve than a trained one."""
    name, count = ("bert", 300) if bench.device.type == "cpu" else (next(iter(FULL_SIZE)), 100_000)
    ids = np.array([tokens["id"] for tokens in random_sentences([_TOKENS] * count)], np.int64)
    texts, device = _texts([_TOKENS] * count), str(bench.device)
    _run(bench, texts[:1], name, device)  # Compiles the solver.
    began = time.perf_counter()
    db = _run(bench, texts, name, device)
    rate, status = count / (time.perf_counter() - began), attnflow.load(_NAME, db).status()
    bare = count / time_bare_forward(bench.pin(name).model, bench.device, ids)
    stage = status.limited_by and status.limited_by.stage
    sample = range(0, count, count // 50)
    error = _difference(db, _run(bench, [texts[n] for n in sample], name, "cpu"), sample)
    return Finding(
        f"{name}, float32",
        f"{rate:,.0f} sentences a second stored, loading included: {rate / bare:.0%} of the bare "
        f"forward pass's {bare:,.0f}; limited by: {stage}; "
        f"{len(sample)} of them off by {error:.1e}",
        status.done == count and error <= _ALLOWED,
    )


def _texts(lengths: list[int]) -> list[str]:
    return [" ".join(map(str, tokens["id"].tolist())) for tokens in random_sentences(lengths)]


def _run(bench: Bench, texts: list[str], name: str, device: str, **options: Any) -> Path:
    """Returns its database, a new one: a run would take over the rows of an earlier one."""
    db = Path(mkdtemp(dir=bench.folder), "run.db")
    model = bench.pin(name).model
    attnflow.run(texts, db, name=_NAME, model=model, device=device, progress=False, **options)
    return db


def _compared(subject: str, found: Path, expected: Path, count: int) -> Finding:
    if (
        done := min(attnflow.load(_NAME, each).status().done for each in (found, expected))
    ) < count:
        return Finding(subject, f"only {done} of {count} sentences were done", passed=False)
    error = _difference(found, expected, range(count))
    text = f"stored flows off by {error:.1e} (allowed: {_ALLOWED:.0e})"
    return Finding(subject, text, error <= _ALLOWED)


def _difference(found: Path, expected: Path, sentences: range) -> float:
    """The largest relative L1 error. `expected` holds only these `sentences` of `found`."""
    errors = []
    for view, columns in _COMPARED.items():
        ours = _by_sentence(found, view, columns, sentences)
        theirs = _by_sentence(expected, view, columns, range(len(sentences)))
        for a, b in zip(ours, theirs, strict=True):
            errors.append(np.max(abs(a - b).sum(0) / abs(b).sum(0)) if len(a) == len(b) else np.inf)
    return float(np.max(errors))


def _by_sentence(db: Path, view: str, columns: str, sentences: range) -> list[Floats]:
    """Each sentence's (row, column) of a view."""
    from attnflow.db.database import Database
    from attnflow.db.read.query import query

    keys = "head" if view == "head_flows" else "head, level, position"
    found = []
    with Database(db) as database:
        for sentence in sentences:
            where = f"run = '{_NAME}' AND sentence = {sentence}"
            statement = f"SELECT {columns} FROM {view} WHERE {where} ORDER BY {keys}"
            with query(database, statement) as rows:
                found.append(np.nan_to_num(np.array([*rows.each()], float)))
    return found
