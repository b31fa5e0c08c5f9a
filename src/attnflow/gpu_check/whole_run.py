"""A whole `run`, from text to SQLite, timed beside the bare forward pass of the same model."""

import logging
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

import attnflow
from attnflow.attention.trials.conditions import time_bare_forward
from attnflow.attention.trials.random_models import random_sentences
from attnflow.gpu_check.bench import FULL_SIZE, Bench, Finding

_NEEDED = ("sqlalchemy", "alembic", "orjson", "pyarrow", "psutil", "rich")
_TOKENS = 18


def run(bench: Bench) -> Iterator[Finding]:
    """Both rates are for the same ids. A random model is easier to solve than a trained one."""
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        yield Finding("skipped", f"a whole run needs {', '.join(missing)}")
        return
    name, count = ("bert", 300) if bench.device.type == "cpu" else (next(iter(FULL_SIZE)), 100_000)
    ids = np.array([tokens["id"] for tokens in random_sentences([_TOKENS] * count)], np.int64)
    texts = [" ".join(map(str, row)) for row in ids.tolist()]
    logging.getLogger("attnflow").setLevel(logging.ERROR)

    def timed(some: list[str]) -> tuple[float, Any]:
        began, how = time.perf_counter(), {"model": bench.pin(name).model, "progress": False}
        done = attnflow.run(some, bench.folder / "run.db", device=str(bench.device), **how)  # type: ignore[arg-type]
        return time.perf_counter() - began, done.status()

    timed(texts[:1])  # Compiles the solver.
    seconds, status = timed(texts)
    rate, bare = (
        count / seconds,
        count / time_bare_forward(bench.pin(name).model, bench.device, ids),
    )
    yield Finding(
        f"{name}, float32",
        f"{rate:,.0f} sentences a second stored, loading included: {rate / bare:.0%} of the bare "
        f"forward pass's {bare:,.0f}; limited by: {status.limited_by.stage}",
        status.done == count,
    )
