"""Working through a run on this machine, with no broker.

The main thread runs the model while a pool solves the batches before, and one thread writes.
Nothing is claimed: a batch's results commit whole, and only if it is still unfinished. So a killed
run resumes at once, and two processes on one run may repeat work but never a row.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from attnflow.core.failures import sentence_fault
from attnflow.core.records import Batch, HeadResults, Predictions
from attnflow.db.database import Database
from attnflow.db.queue import batches, presence
from attnflow.db.results import write_predictions, write_results
from attnflow.db.runs import RunSpec, read_run, resume_run, tensor_budget
from attnflow.errors import DatabaseError, ModelError, RunStoppedError
from attnflow.flow.warmup import warm_up
from attnflow.helpers.machine import usable_cores
from attnflow.workers import stages
from attnflow.workers.heartbeat import Heartbeat

if TYPE_CHECKING:
    from attnflow.attention.model import Model

# Batches that may be between the model and the database at once.
_IN_FLIGHT = 3


class LocalRunner:
    def __init__(self, database: Database, run: RunSpec, model: "Model") -> None:
        self._database, self._run, self._model = database, run, model

    def work(self, on_batch: Callable[[], None]) -> None:
        """Solve every unfinished batch."""
        with self._present(), ExitStack() as pools:
            warm_up()
            with self._database.write() as connection:
                resume_run(connection, self._run.id, on_cluster=False)
            writer, solvers = ThreadPoolExecutor(1), ThreadPoolExecutor(usable_cores())
            for pool in (writer, solvers):
                pools.callback(pool.shutdown, cancel_futures=True)
            while self._sweep(solvers, writer, on_batch):
                pass

    def _sweep(
        self, solvers: ThreadPoolExecutor, writer: ThreadPoolExecutor, on_batch: Callable[[], None]
    ) -> bool:
        """Go once through the batches. Returns whether there were any."""
        commits: deque[Future[None]] = deque()
        found = False
        with self._database.read() as connection:
            budget = tensor_budget(connection)
        for batch in self._unfinished():
            found = True
            if (size := self._run.tensor_bytes(batch.n_pairs)) > budget:
                with self._database.write() as connection:
                    if row := batches.lock_batch(connection, batch.id):
                        batches.refuse(
                            connection, self._run, row, batches.over_budget(size, budget)
                        )
                continue
            try:
                tensors, predictions = stages.attend(self._model, self._run, batch)
            except Exception as error:
                self._report(batch, error)
                continue
            heads = [
                solvers.submit(stages.solve, self._run, batch, head, tensor)
                for head, tensor in zip(self._run.heads, tensors, strict=True)
            ]
            commits.append(writer.submit(self._commit, batch, heads, predictions, on_batch))
            while commits and (commits[0].done() or len(commits) >= _IN_FLIGHT):
                commits.popleft().result()
        for commit in commits:
            commit.result()
        return found

    def _unfinished(self) -> Iterator[Batch]:
        last: int | None = 0
        while last is not None:
            with self._database.read() as connection:
                if read_run(connection, self._run.id).cancelled:
                    raise RunStoppedError(
                        f"The run {self._run.name} was cancelled; the same command resumes it."
                    )
                last = batches.next_batch_id(connection, self._run.id, last)
                batch = None if last is None else batches.read_batch(connection, last)
            if batch:
                yield batch

    def _commit(
        self,
        batch: Batch,
        heads: Sequence[Future[HeadResults]],
        predictions: Predictions,
        on_batch: Callable[[], None],
    ) -> None:
        try:
            results = [head.result() for head in heads]
        except CancelledError:
            return
        except Exception as error:
            self._report(batch, error)
            return
        with self._database.write() as connection:
            if row := batches.lock_batch(connection, batch.id):
                batches.withdraw(connection, row)
                write_results(self._database, connection, self._run.id, results)
                write_predictions(connection, self._run.id, predictions)
                batches.finish(connection, row)
        on_batch()

    def _report(self, batch: Batch, error: Exception) -> None:
        """The next sweep tries it again, in parts. A model that no longer works ends the sweeps."""
        if reason := sentence_fault(error):
            with self._database.write() as connection:
                batches.report_failure(connection, batch.id, reason)
        if not reason or isinstance(error, ModelError):
            raise error

    @contextmanager
    def _present(self) -> Iterator[None]:
        """Let `status` see this process, and keep migrations off the database meanwhile."""
        name = f"run@{socket.gethostname()}:{os.getpid()}:{self._run.id}"

        def announce() -> None:
            with self._database.write() as connection:
                presence.announce(connection, name, "local", usable_cores(), run_id=self._run.id)

        announce()
        try:
            with Heartbeat(announce):
                yield
        finally:
            with suppress(DatabaseError), self._database.write() as connection:
                presence.depart(connection, name)
