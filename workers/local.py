"""Working through a run on this machine, with no broker.

The main thread runs the model while a pool solves the batches before, and one thread writes.
Nothing is claimed: a batch's results commit whole, and only if it is still unfinished. So a killed
run resumes at once, and two processes on one run may repeat work but never a row.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from attnflow.core.batches import Batch, Explained, HeadResults
from attnflow.core.failures import sentence_fault
from attnflow.core.halt import Halt, Halted
from attnflow.db.database import Database
from attnflow.db.queue import batches, presence
from attnflow.db.queue.answers import store_answers
from attnflow.db.read.status import Status, read_status
from attnflow.db.results import write_explained, write_results
from attnflow.db.runs import RunSpec, check_not_cancelled, tensor_budget
from attnflow.db.summaries import update_summaries
from attnflow.errors import DatabaseError, ModelError, RunStoppedError
from attnflow.flow.stage import warm_up_for
from attnflow.helpers.machine import usable_cores
from attnflow.workers import stages
from attnflow.workers.heartbeat import Heartbeat

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model

# Batches that may be between the model and the database at once.
_IN_FLIGHT = 3


class LocalRunner:
    def __init__(
        self, database: Database, run: RunSpec, model: "Model", show: Callable[[Status], None]
    ) -> None:
        self._database, self._run, self._model, self._show = database, run, model, show
        self._name = f"run@{socket.gethostname()}:{os.getpid()}:{run.id}"
        self._halt, self._stopped = Halt(), ""
        self._under_way: dict[Batch, list[Future[HeadResults]]] = {}

    def work(self) -> None:
        """Solve every unfinished batch."""
        with ExitStack() as stack:
            # Being present lets `status` see this process, and keeps migrations away.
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
        """Go once through the batches. Returns whether there were any."""
        commits: deque[Future[None]] = deque()
        found, budget = False, self._database.transact(tensor_budget, write=False)
        for prompts in self._unfinished():
            found = True
            if not (batch := self._answered(prompts)):
                continue
            if (size := self._run.tensor_bytes(batch.lengths)) > budget:
                self._database.transact(self._refuse, batch, batches.over_budget(size, budget))
                continue
            try:
                tensors, explained = stages.attend(self._model, self._run, batch)
            except Exception as error:
                self._report(batch, error)
                continue
            self._under_way[batch] = [
                solvers.submit(self._halt.run, stages.solve, self._run, batch, head, tensor)
                for head, tensor in zip(self._run.heads, tensors, strict=True)
            ]
            commits.append(writer.submit(self._halt.run, self._commit, batch, explained))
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

    def _answered(self, batch: Batch) -> Batch | None:
        """As it is stored once it has all its answers. None if it waits for the next sweep."""
        try:
            answers = stages.answer(self._model, self._run, batch)
        except Exception as error:
            self._report(batch, error)
            return None
        if not answers:
            return batch
        self._database.transact(
            partial(store_answers, self._database, self._run), batch.id, answers
        )
        return self._database.transact(batches.read_batch, batch.id, write=False)

    def _commit(self, batch: Batch, explained: Explained) -> None:
        try:
            results = [head.result() for head in self._under_way[batch]]
        except Exception as error:
            self._halt.check()
            self._report(batch, error)
        else:
            self._database.transact(self._store, batch, results, explained)
        del self._under_way[batch]
        self._database.with_retries(self._show_progress)
        update_summaries(self._database, self._run)

    def _store(
        self, connection: Any, batch: Batch, results: list[HeadResults], explained: Explained
    ) -> None:
        if row := batches.lock_batch(connection, batch.id):
            batches.withdraw(connection, row)
            write_results(self._database, connection, self._run.id, results)
            write_explained(self._database, connection, self._run.id, explained)
            batches.finish(connection, row)

    def _refuse(self, connection: Any, batch: Batch, reason: str) -> None:
        if row := batches.lock_batch(connection, batch.id):
            batches.refuse(connection, self._run, row, reason)

    def _report(self, batch: Batch, error: Exception) -> None:
        """The next sweep tries it again, in parts. A model that no longer works ends the sweeps."""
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
