"""Processes a run's batches on this machine, with no broker.

The main thread runs the model, a pool of threads solves earlier batches, and one thread writes.
Batches are not leased: a batch's results commit in one transaction, and only if it is unfinished.
So a killed run resumes at once, and two processes on a run may repeat work but duplicate no row.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.failures import sentence_fault
from attnflow.core.halt import Halt, Halted
from attnflow.db.database import Database
from attnflow.db.queue import batches, presence
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import RunSpec, check_not_cancelled, tensor_budget
from attnflow.db.summaries import update_summaries
from attnflow.errors import DatabaseError, ModelError, RunStoppedError
from attnflow.flow.stage import warm_up_for
from attnflow.helpers.machine import usable_cores
from attnflow.workers.heartbeat import Heartbeat
from attnflow.workers.kinds import kind_of

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model

# The most batches that may have left the model without their results being committed yet.
_IN_FLIGHT = 3


class LocalRunner:
    def __init__(
        self, database: Database, run: RunSpec, model: "Model", show: Callable[[Status], None]
    ) -> None:
        self._database, self._run, self._model, self._show = database, run, model, show
        self._name = f"run@{socket.gethostname()}:{os.getpid()}:{run.id}"
        self._kind, self._halt, self._stopped = kind_of(run), Halt(), ""
        self._under_way: dict[Batch, list[Future[Any]]] = {}

    def work(self) -> None:
        """Solve every unfinished batch."""
        with ExitStack() as stack:
            # Announcing this process lets `status` see it, and blocks migrations.
            self._database.with_retries(self._beat)
            stack.callback(self._depart)
            stack.enter_context(Heartbeat(self._beat))
            warm_up_for(self._run.settings)
            writer, solvers = ThreadPoolExecutor(1), ThreadPoolExecutor(usable_cores())
            for pool in (writer, solvers):
                stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(self._halt.set)
            try:
                while self._halt.run(self._sweep, solvers, writer):
                    pass
            except Halted:
                raise RunStoppedError(self._stopped) from None

    def _sweep(self, solvers: ThreadPoolExecutor, writer: ThreadPoolExecutor) -> bool:
        """Try each unfinished batch once. Returns whether there were any."""
        commits: deque[Future[None]] = deque()
        found, budget = False, self._database.transact(tensor_budget, write=False)
        for first in self._unfinished():
            found = True
            if not (done := self._on_model(first, budget)):
                continue
            batch, output = done
            self._under_way[batch] = [
                solvers.submit(self._halt.run, self._kind.on_cpu, self._run, batch, *part)
                for part in zip(
                    self._run.parts, () if output.tensors is None else output.tensors, strict=True
                )
            ]
            commits.append(writer.submit(self._halt.run, self._commit, batch, output.results))
            while commits and (commits[0].done() or len(commits) >= _IN_FLIGHT):
                commits.popleft().result()
        for commit in commits:
            commit.result()
        return found

    def _unfinished(self) -> Iterator[Batch]:
        def following(connection: Any, last: int) -> Batch | None:
            check_not_cancelled(connection, self._run.id)
            found = batches.next_batch_id(connection, self._run.id, last)
            return None if found is None else batches.read_batch(connection, found)

        last = 0
        while (batch := self._database.transact(following, last, write=False)) is not None:
            last = batch.id
            if batch:
                yield batch

    def _on_model(self, batch: Batch, budget: int) -> tuple[Batch, ModelOutput] | None:
        """Run the model on a batch. Returns the batch with any new answers, and the output."""
        while batch:
            if (size := self._run.tensor_bytes(batch.encodings)) > budget:
                self._database.transact(self._refuse, batch, batches.over_budget(size, budget))
                return None
            try:
                output = self._kind.on_model(self._model, self._run, batch)
            except Exception as error:
                self._report(batch, error)
                return None
            if not output.again:
                return batch, output
            self._database.transact(self._store, batch, [output.results], False)
            batch = self._database.transact(batches.read_batch, batch.id, write=False)
        return None

    def _commit(self, batch: Batch, from_model: Any) -> None:
        try:
            from_cpus = [part.result() for part in self._under_way[batch]]
        except Exception as error:
            self._halt.check()
            self._report(batch, error)
        else:
            results = [from_model, from_cpus] if from_cpus else [from_model]
            self._database.transact(self._store, batch, results, True)
        del self._under_way[batch]
        self._database.with_retries(self._show_progress)
        update_summaries(self._database, self._run)

    def _store(self, connection: Any, batch: Batch, results: list[Any], finished: bool) -> None:
        if row := batches.lock_batch(connection, batch.id):
            batches.withdraw(connection, row)
            for each in results:
                self._kind.write(self._database, self._run, connection, each)
            if finished:
                batches.finish(connection, row)

    def _refuse(self, connection: Any, batch: Batch, reason: str) -> None:
        if row := batches.lock_batch(connection, batch.id):
            batches.refuse(connection, self._run, row, reason)

    def _report(self, batch: Batch, error: Exception) -> None:
        """Record a failure, for the next sweep to retry. A broken model ends the run."""
        if reason := sentence_fault(error):
            self._database.transact(batches.report_failure, batch.id, reason)
        if isinstance(error, ModelError):
            raise RunStoppedError(f"{error} The same command resumes the run.") from error
        if not reason:
            raise error

    def _beat(self) -> None:
        with self._database.write() as connection:
            presence.announce(connection, self._name, "local", usable_cores(), run_id=self._run.id)
            try:
                check_not_cancelled(connection, self._run.id)
            except RunStoppedError as error:
                self._stopped = str(error)
                self._halt.set()
                return
        self._show_progress()

    def _show_progress(self) -> None:
        with self._database.read() as connection:
            status = read_status(connection, self._run.id)
        under_way = list(self._under_way.items())
        solved = sum(len(batch) * head.done() for batch, heads in under_way for head in heads)
        self._show(replace(status, heads_solved=solved))

    def _depart(self) -> None:
        with suppress(DatabaseError), self._database.write() as connection:
            presence.depart(connection, self._name)
