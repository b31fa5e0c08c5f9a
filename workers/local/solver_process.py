"""A child process that performs tasks, so that the solvers do not compete for one GIL.

It starts with `python -m`, and so never imports the caller's script or notebook. Its tensors come
through a mapped file with no name, which takes no room in /dev/shm and cannot be left behind.
"""

import gc
import mmap
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from threading import Thread
from typing import Any, NoReturn

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.layout import NUMBER
from attnflow.db.database import Encoder
from attnflow.db.fresh import Words
from attnflow.db.runs import RunSpec
from attnflow.errors import SolverError
from attnflow.flow.stage import warm_up_for
from attnflow.workers.local.tasks import Finished, Task, perform

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class SolverProcess:
    """The parent's end. Only one thread at a time may use it, but any may `kill` it."""

    def __init__(self, run: RunSpec, encoder: Encoder) -> None:
        self._file, self._mapped = _nameless_file(), np.empty(0, NUMBER)
        self._connection, theirs = Pipe()
        with theirs:
            shared = (theirs.fileno(), self._file.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, shared)],
                stdin=subprocess.PIPE,  # It ends with this process, and the child then exits.
                stdout=subprocess.DEVNULL,
                pass_fds=shared,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )
        self._connection.send((run, encoder))
        self._ready = False

    def is_ready(self) -> bool:
        """Whether it has started. Raises `EOFError` or `OSError` if it could not."""
        self._ready = self._ready or (self._connection.poll() and self._connection.recv())
        return self._ready

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def perform(self, task: Task, words: Words | None) -> Finished:
        if task.tensors.size > self._mapped.size:
            os.ftruncate(self._file.fileno(), 2 * task.tensors.nbytes)
            self._mapped = _map(self._file.fileno())
        self._mapped[: task.tensors.size].reshape(task.tensors.shape)[:] = task.tensors
        try:
            self._connection.send((task.batch, task.heads, task.tensors.size, words))
            answer: Finished | Exception = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise SolverError("its solver process died, perhaps for lack of memory") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for each in (self._connection, self._file, self._process.stdin):
            each.close()  # type: ignore[union-attr]


def _nameless_file() -> Any:
    if hasattr(os, "memfd_create"):  # Linux keeps such a file in memory.
        return os.fdopen(os.memfd_create("attnflow"), "r+b")
    return tempfile.TemporaryFile()


def _map(descriptor: int) -> Floats:
    return np.frombuffer(mmap.mmap(descriptor, 0), NUMBER)


def _serve(connection: Connection, descriptor: int) -> NoReturn:
    run, encoder = connection.recv()
    warm_up_for(run.settings)
    gc.freeze()  # Or each full collection would walk through all of Numba's objects.
    connection.send(True)
    mapped: Floats = np.empty(0, NUMBER)
    while True:
        batch, heads, size, words = connection.recv()
        mapped = mapped if size <= mapped.size else _map(descriptor)
        task = Task(batch, heads, mapped[:size].reshape(len(heads), -1))
        try:
            connection.send(perform(run, encoder, task, words))
        except Exception as error:
            error.add_note(traceback.format_exc())
            connection.send(error)


def _exit_with_parent() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except (EOFError, OSError):  # The parent is gone.
        os._exit(0)
