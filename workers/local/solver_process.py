"""A child process that performs tasks, so that the solvers do not compete for one GIL.

loky starts it without importing the caller's script or notebook. Each process is a pool of its own:
in a shared pool, one death fails the tasks of all, and every tensor waits for one pipe.
"""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor

from attnflow.db.measures import Texts
from attnflow.db.runs import RunSpec
from attnflow.db.stores import Encode
from attnflow.errors import SolverError
from attnflow.flow.stage import warm_up_for
from attnflow.helpers.machine import end_with_parent
from attnflow.workers.local.tasks import Finished, SolverTask, perform

Result = TypeVar("Result")
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # A file in the working folder must not shadow a module.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # Or loky would replace a process after a large task.
}


class SolverProcess:
    def __init__(self, run: RunSpec, encode: Encode) -> None:
        self._run, self._encode = run, encode
        self._pool = ProcessPoolExecutor(
            1, initializer=end_with_parent, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        self._started = self._pool.submit(_warm_up, self._run)
        # While this process holds the child's ends of the pipes too, loky waits for ever on a child
        # that is killed in the middle of a message, as it did after 6 of 12 kills.
        self._pool._call_queue._reader.close()
        self._pool._result_queue._writer.close()
        self.has_died = False

    def is_ready(self) -> bool:
        """Whether it has started. Raises `BrokenProcessPool` if it could not."""
        return bool(self._started.done() and self._started.result())

    def perform(self, task: SolverTask, texts: Texts | None) -> Finished:
        return self.call(perform, self._run, self._encode, task, texts)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return self._pool.submit(function, *arguments).result()  # type: ignore[no-any-return]
        except BrokenProcessPool:
            self.has_died = True
            raise SolverError("its solver process died, perhaps for lack of memory") from None

    def close(self) -> None:
        """Any thread may call this, and so end the task that is under way."""
        self._pool.shutdown(kill_workers=True)


def _warm_up(run: RunSpec) -> bool:
    warm_up_for(run.network)
    gc.freeze()  # Or each full collection would walk through all of Numba's objects.
    return True
