"""A whole `run`, from text to SQLite, timed beside the bare forward pass of the same model."""

import logging
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers

import attnflow
from attnflow.attention.checkpoints.hub import loading
from attnflow.attention.devices import full_precision
from attnflow.attention.trials.random_models import random_sentences
from attnflow.gpu_check.bench import FULL_SIZE, Bench, Finding

_NEEDED = ("sqlalchemy", "alembic", "orjson", "pyarrow", "psutil", "rich")
_TOKENS, _AT_ONCE = 18, 512


def run(bench: Bench) -> Iterator[Finding]:
    """Start-up is left out. A random model's attention is easier to solve than a trained one's."""
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        yield Finding("skipped", f"a whole run needs {', '.join(missing)}")
        return
    name, count = ("bert", 300) if bench.device.type == "cpu" else (next(iter(FULL_SIZE)), 60_000)
    ids = np.array([tokens["id"] for tokens in random_sentences([_TOKENS] * count)], np.int64)
    texts = [" ".join(map(str, row)) for row in ids.tolist()]
    logging.getLogger("attnflow").setLevel(logging.ERROR)

    def timed(some: list[str]) -> tuple[float, Any]:
        began, how = time.perf_counter(), {"model": bench.pin(name).model, "progress": False}
        done = attnflow.run(some, bench.folder / "run.db", device=str(bench.device), **how)  # type: ignore[arg-type]
        return time.perf_counter() - began, done.status()

    timed(texts[:1])  # Compiles the solver.
    (start_up, _), (seconds, status) = timed(texts[:2]), timed(texts)
    rate, bare = count / max(seconds - start_up, 1e-9), count / _bare_seconds(bench, name, ids)
    yield Finding(
        f"{name}, float32",
        f"{rate:,.0f} sentences a second stored, {rate / bare:.0%} of the bare forward pass's "
        f"{bare:,.0f}; limited by: {status.limited_by.stage}",
        status.done == count,
    )


@torch.inference_mode()
def _bare_seconds(bench: Bench, name: str, ids: Any) -> float:
    """transformers alone, with fused attention, which it does not return."""
    with loading(name):
        network = transformers.AutoModel.from_pretrained(bench.pin(name).model).to(bench.device)
    parts = torch.from_numpy(ids).to(bench.device).split(_AT_ONCE)
    with full_precision(bench.device):
        for some in (parts[:1], parts):  # The first round warms up.
            began = time.perf_counter()
            # Reading a number waits for the device.
            float(sum(network(part).last_hidden_state[0, 0, 0] for part in some))
    return time.perf_counter() - began
