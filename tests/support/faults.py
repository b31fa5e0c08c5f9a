"""Loaded into test workers with `--include`, so that a fault can strike in the middle of a job.

A file in the worker's folder sets each one off: `hold-STAGE` keeps jobs waiting while it exists,
and `poison-STAGE` holds a sentence's index and how it fails. `break-device` breaks the model's
device once, for the life of that process, and `spoil-tensors` cuts each tensor short.
"""

import os
import signal
import time
from pathlib import Path

from attnflow.core.halt import check_halt
from attnflow.workers.cluster import tensors
from attnflow.workers.kinds import flows, knockout
from support.devices import break_device


def _pause(stage):
    while Path(f"hold-{stage}").exists():
        Path(f"held-{stage}-{os.getpid()}").touch()
        time.sleep(0.05)
        if Path("heed-halt").exists():  # As a long solve does.
            check_halt()


def _strike(stage, batch):
    with Path(f"seen-{stage}").open("a") as seen:
        print(batch.id, file=seen)
    _pause(stage)
    poison = Path(f"poison-{stage}")
    index, how = poison.read_text().split() if poison.exists() else (-1, None)
    if int(index) in batch.sentences:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise MemoryError


def _attend(model, run, batch, attend=flows.attend):
    _strike("gpu", batch)
    if Path("break-device").exists():
        Path("break-device").unlink()
        break_device(model.device)
    return attend(model, run, batch)


def _knock_out(model, run, batch, on_model=knockout.on_model):
    _strike("gpu", batch)
    return on_model(model, run, batch)


def _solve(run, batch, head, tensor, solve=flows.on_cpu):
    _strike("cpu", batch)
    return solve(run, batch, head, tensor)


def _put(self, name, heads, rows, put=tensors.Tensors.put):
    put(self, name, heads, rows[:, 1:].copy() if Path("spoil-tensors").exists() else rows)
    _pause("upload")


flows.attend, flows.on_cpu, tensors.Tensors.put = _attend, _solve, _put
knockout.on_model = _knock_out
if os.environ.get("FILE_EACH_BATCH"):
    from attnflow.db.files import filing

    def _add_sums(*given, add=filing.add_sums):
        _pause("filing")  # The files are in their places, and not yet recorded.
        add(*given)

    filing.DUE_BYTES, filing.add_sums = 1, _add_sums
