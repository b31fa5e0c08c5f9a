"""The solvers of a local run: a thread for each core, which may hand its tasks to a process.

A third of a task on short sentences holds the GIL, so on more than two cores busy threads would
hold up each other and the model. On two, processes gain nothing, and each takes 200 MB.
"""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Lock, get_ident

from loky import BrokenProcessPool

from attnflow.core.arrays import Floats
from attnflow.core.halt import Halt
from attnflow.db.database import Database
from attnflow.db.files.location import files_of
from attnflow.db.measures import Texts
from attnflow.db.runs import RunSpec
from attnflow.db.stores import store_of
from attnflow.errors import SettingsError, SolverError
from attnflow.helpers.machine import usable_cores
from attnflow.workers.local.solver_process import SolverProcess
from attnflow.workers.local.tasks import Finished, Share, file_by_address, perform

log = logging.getLogger(__name__)

VARIABLE = "ATTNFLOW_SOLVER_PROCESSES"


class Solvers:
    def __init__(self, database: Database, run: RunSpec, halt: Halt) -> None:
        self._database, self._run, self._halt = database, run, halt
        self._encode, chosen = store_of(database, run).encode, _chosen_processes()
        self.count = chosen or usable_cores()
        self._uses_processes = self.count > 2 if chosen is None else chosen > 0
        self._pool = ThreadPoolExecutor(self.count, "attnflow-solver")
        self._processes: dict[int, SolverProcess] = {}  # by thread
        self._lock, self._reading = Lock(), Lock()

    def submit(self, share: Share, arrival: Future[Floats], solved: list[int]) -> Future[Finished]:
        """The task waits for the `arrival` of its tensors. It adds its progress to `solved`."""
        return self._pool.submit(self._halt.run, self._perform, share, arrival, solved)

    def submit_filing(self, batches: Sequence[int]) -> Future[None]:
        """Have a solver turn these batches' parts into Parquet."""
        return self._pool.submit(self._halt.run, self._file, batches)

    def close(self) -> None:
        """Call this once the halt is set, so that the threads' work ends too."""
        with self._lock:
            self._uses_processes = False
        for process in self._processes.values():
            process.close()
        self._pool.shutdown(cancel_futures=True)

    def _perform(self, share: Share, arrival: Future[Floats], solved: list[int]) -> Finished:
        summed_here = not (share.heavy or self._run.in_files)  # Or else when it is filed.
        texts = self._read_texts(share) if summed_here else None
        task = share.take(self._run, arrival.result())
        # Heavy tasks spend their time in kernels, which need no GIL.
        if not task.heavy and (process := self._own_process()):
            finished = process.perform(task, texts)
            solved.append(len(task.batch) * len(task.heads))
            return finished
        return perform(self._run, self._encode, task, texts, lambda: solved.append(len(task.batch)))

    def _file(self, batches: Sequence[int]) -> None:
        folder = files_of(self._database)
        asked = self._database.backend.address, folder, self._run, batches
        if process := self._own_process():
            # If it dies, the claim lapses, and the batches are filed later.
            with suppress(SolverError):
                process.call(file_by_address, *asked)
        else:
            file_by_address(*asked)

    def _read_texts(self, share: Share) -> Texts:
        with self._reading:  # So that all the solvers need only one connection.
            asked = (self._database, self._run, share.batch.sentences)
            return self._database.transact(Texts.read, *asked, write=False)

    def _own_process(self) -> SolverProcess | None:
        """This thread's process, once it is ready. That takes two seconds, which is longer than a
        small run, so until then the thread does its own tasks.
        """
        with self._lock:
            if not self._uses_processes:
                return None
            try:
                process = self._processes.get(get_ident())
                if process and process.has_died:
                    process.close()
                if process is None or process.has_died:
                    process = SolverProcess(self._run, self._encode)
                    self._processes[get_ident()] = process
                return process if process.is_ready() else None
            except (BrokenProcessPool, OSError):
                log.warning("A solver process could not start; threads do its work instead.")
                self._uses_processes = False
                return None


def _chosen_processes() -> int | None:
    if not (chosen := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (chosen.isdecimal() and int(chosen) <= 1024):
        raise SettingsError(f"{VARIABLE} is a number of processes, or 0 for none; not {chosen!r}.")
    return int(chosen)
