"""The solvers of a local run: a thread for each core, which may hand its tasks to a process.

Threads start at once and share memory, which is best while the model is the slow stage. But a third
of a task on short sentences holds the GIL, so busy solvers would hold up each other and the model.
"""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock, get_ident

from attnflow.core.arrays import Floats
from attnflow.core.halt import Halt
from attnflow.db.database import Database
from attnflow.db.fresh import Words, read_words
from attnflow.db.runs import RunSpec
from attnflow.errors import SettingsError
from attnflow.flow.compiling import working_time
from attnflow.helpers.machine import usable_cores
from attnflow.workers.local.solver_process import SolverProcess
from attnflow.workers.local.tasks import Finished, Share, perform

log = logging.getLogger(__name__)

VARIABLE = "ATTNFLOW_SOLVER_PROCESSES"
# Processes start once the threads have worked this long, and have kept more than one core busy.
# Each takes a second or two to start, and 200 MB. On two cores they gain nothing.
_WORTH_SECONDS = 4.0


class Solvers:
    def __init__(self, database: Database, run: RunSpec, halt: Halt) -> None:
        self._database, self._run, self._halt = database, run, halt
        chosen = _chosen_processes()
        self.count = chosen or usable_cores()
        self._most_processes = self.count if chosen or (chosen is None and self.count > 2) else 0
        self._wants_processes = bool(chosen)
        self._pool = ThreadPoolExecutor(self.count, "attnflow-solver")
        self._processes: dict[int, SolverProcess] = {}  # by thread
        self._lock, self._reading = Lock(), Lock()
        self._began, self._busy_seconds = working_time(), 0.0

    def submit(self, share: Share, arrival: Future[Floats], solved: list[int]) -> Future[Finished]:
        """The task waits for the `arrival` of its tensors. It adds its progress to `solved`."""
        return self._pool.submit(self._halt.run, self._perform, share, arrival, solved)

    def close(self) -> None:
        """Call this once the halt is set, so that the threads' work ends too."""
        with self._lock:
            self._most_processes, processes = 0, list(self._processes.values())
        for process in processes:
            process.kill()
        self._pool.shutdown(cancel_futures=True)
        for process in processes:
            process.close()

    def _perform(self, share: Share, arrival: Future[Floats], solved: list[int]) -> Finished:
        words = None if share.heavy else self._read_words(share)
        task = share.take(self._run, arrival.result())
        if not task.heavy and (process := self._own_process()):
            finished = process.perform(task, words)
            solved.append(len(task.batch) * len(task.heads))
            return finished
        began, encoder = working_time(), self._database.encoder
        finished = perform(self._run, encoder, task, words, lambda: solved.append(len(task.batch)))
        if not task.heavy:  # Heavy tasks spend their time in kernels, which need no GIL.
            self._busy_seconds += (now := working_time()) - began
            self._wants_processes |= self._busy_seconds > max(_WORTH_SECONDS, now - self._began)
        return finished

    def _read_words(self, share: Share) -> Words:
        with self._reading:  # So that all the solvers need only one connection.
            asked = (self._database, self._run, share.batch.sentences)
            return self._database.transact(read_words, *asked, write=False)

    def _own_process(self) -> SolverProcess | None:
        """This thread's process, once it is ready. Until then the thread does its own tasks."""
        with self._lock:
            process = self._processes.get(thread := get_ident())
            try:
                if process and not process.is_ready():
                    return None
                if process and not process.has_ended():
                    return process
                if process:
                    self._processes.pop(thread).close()
                if self._wants_processes and len(self._processes) < self._most_processes:
                    self._processes[thread] = SolverProcess(self._run, self._database.encoder)
            except (EOFError, OSError):
                if self._most_processes:
                    log.warning("A solver process could not start; threads do its work instead.")
                self._most_processes = 0
        return None


def _chosen_processes() -> int | None:
    if not (chosen := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (chosen.isdecimal() and int(chosen) <= 1024):
        raise SettingsError(f"{VARIABLE} is a number of processes, or 0 for none; not {chosen!r}.")
    return int(chosen)
