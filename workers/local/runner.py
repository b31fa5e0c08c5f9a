"""Processes a run's batches on this machine.

The caller's thread reads the corpus and runs the model, by turns. Meanwhile the solvers work on
earlier batches, and the writer stores those that are solved.

Batches are not leased: a batch's results commit in one transaction, and only if it is unfinished.
So a killed run resumes at once, and two processes on a run may repeat work but duplicate no row.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow

from attnflow.core.arriving import Arriving
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.halt import Halt, Halted
from attnflow.core.stages import Stage
from attnflow.db.database import Database
from attnflow.db.provenance import add_provenance
from attnflow.db.queue import batches, presence
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import RunSpec, check_not_cancelled, tensor_budget
from attnflow.errors import DatabaseError, RunStoppedError
from attnflow.flow.stage import warm_up_for
from attnflow.helpers.machine import quick_switches, rare_collections
from attnflow.workers.heartbeat import Heartbeat
from attnflow.workers.kinds import run_model
from attnflow.workers.local.clock import BACKED_UP, Clock
from attnflow.workers.local.solvers import Solvers
from attnflow.workers.local.tasks import divide
from attnflow.workers.local.writer import UnderWay, Writer

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model

# The model waits while this many tasks for each solver are unfinished, or this many batches are
# solved and not stored, or the tensors under way fill the tensor budget.
_TASKS_AHEAD, _BATCHES_AHEAD = 3, 3
_PROGRESS_SECONDS = 0.25

# Stores a corpus, and calls its argument whenever it has stored some more.
Reader = Callable[[Callable[[], None]], None]


class LocalRunner:
    def __init__(
        self, database: Database, run: RunSpec, model: "Model", show: Callable[[Status], None]
    ) -> None:
        self._database, self._run, self._model, self._show = database, run, model, show
        self._name = f"run@{socket.gethostname()}:{os.getpid()}:{run.id}"
        self._halt, self._stopped, self._clock = Halt(), "", Clock()
        self._solvers = Solvers(database, run, self._halt)
        self._writer = Writer(
            database, run, self._halt, self._clock, self._solvers, self._show_now_and_then
        )
        self._arrivals = ThreadPoolExecutor(1, "attnflow-arrivals")
        self._under_way: deque[UnderWay] = deque()
        self._last_id, self._budget, self._started = 0, 0, False
        self._read_since = self._shown_at = time.monotonic()
        self._cleanup = ExitStack()

    def work(self, read: Reader | None = None) -> None:
        """Solve every unfinished batch, beginning while `read` still stores the corpus."""
        with rare_collections(), quick_switches(), self._cleanup:
            try:
                if read:
                    read(lambda: self._halt.run(self._take_turn))
                while self._halt.run(self._sweep):
                    pass
                if self._started:
                    self._writer.finish()
            except Halted:
                raise RunStoppedError(self._stopped) from None
            if self._started:
                self._database.with_retries(self._show_progress)

    def _start(self) -> None:
        """Only once there is a batch to do: by then a cancelled run has been resumed."""
        self._started, later = True, self._cleanup.callback
        self._budget = self._database.transact(tensor_budget, write=False)
        self._database.transact(add_provenance, self._run.id, self._model.provenance)
        # Announcing this process lets `status` see it, and blocks migrations.
        self._database.with_retries(self._beat)
        later(self._depart)
        self._cleanup.enter_context(Heartbeat(self._beat))
        warm_up_for(self._run.network)
        pyarrow.array([0])  # Its first call imports pandas, which would be blamed on the solver.
        for close in (self._writer.close, self._arrivals.shutdown, self._solvers.close):
            later(close)
        later(self._halt.set)

    def _take_turn(self) -> None:
        """Between two chunks of the corpus, give the model as much time as the reading had."""
        now = time.monotonic()
        until = now + (now - self._read_since)
        while self._launch_next() and time.monotonic() < until:
            pass
        self._read_since = time.monotonic()

    def _sweep(self) -> bool:
        """Try each unfinished batch that is left. Returns whether another sweep is needed."""
        while self._launch_next():
            pass
        while self._under_way:
            work = self._under_way[0]
            self._wait_for([work.arrival], Stage.MODEL)
            self._wait_for(work.tasks, Stage.SOLVER)
            self._wait_for([work.commit], Stage.DATABASE)
            self._forget_stored()
        last, self._last_id = self._last_id, 0
        return last > 0

    def _launch_next(self) -> bool:
        """Run the model on the next batch, and pass its output on. False if there is no batch."""
        with self._clock.charging(Stage.DATABASE):
            batch = self._database.transact(self._next_batch, write=False)
        if batch is None:
            return False
        if not self._started:
            with self._clock.charging(Stage.SOLVER, 0):
                self._start()
        self._last_id = batch.id
        self._wait_for_room()
        with self._clock.charging(Stage.MODEL):
            if done := self._on_model(batch):
                self._pass_on(*done)
        return True

    def _next_batch(self, connection: Any) -> Batch | None:
        check_not_cancelled(connection, self._run.id)
        found = batches.next_batch_id(connection, self._run.id, self._last_id)
        return None if found is None else batches.read_batch(connection, found)

    def _on_model(self, batch: Batch) -> tuple[Batch, ModelOutput] | None:
        """Run the model on a batch. Returns the batch with any new answers, and the output."""
        while batch:
            if (size := self._run.tensor_bytes(batch.encodings)) > self._budget:
                reason = batches.over_budget(size, self._budget)
                self._database.transact(self._refuse, batch, reason)
                return None
            try:
                output = run_model(self._database, self._model, self._run, batch)
            except Exception as error:
                self._writer.report(batch, error)
                return None
            if not output.again:
                return batch, output
            self._database.transact(self._writer.store, batch, [output.results], False)
            batch = self._database.transact(batches.read_batch, batch.id, write=False)
        return None

    def _refuse(self, connection: Any, batch: Batch, reason: str) -> None:
        if row := batches.lock_batch(connection, batch.id):
            batches.refuse(connection, self._run, row, reason)

    def _pass_on(self, batch: Batch, output: ModelOutput) -> None:
        tensors = output.tensors or Arriving.of(np.empty(0, np.float32))
        work = UnderWay(
            batch, output.results, tensors.nbytes, self._arrivals.submit(tensors.result)
        )
        if output.tensors:
            for share in divide(self._run, batch, tensors.nbytes):
                work.tasks.append(self._solvers.submit(share, work.arrival, work.solved))
        work.commit = self._writer.submit(work)
        self._under_way.append(work)

    def _wait_for_room(self) -> None:
        while self._forget_stored() >= 2:
            oldest = self._under_way[0]
            unsolved = [[t for t in work.tasks if not t.done()] for work in self._under_way]
            tasks = [task for each in unsolved for task in each]
            full = sum(work.n_bytes for work in self._under_way) > self._budget
            if not self._under_way[-2].arrival.done():
                self._wait_for([self._under_way[-2].arrival], Stage.MODEL)
            elif len(tasks) >= _TASKS_AHEAD * self._solvers.count or (full and unsolved[0]):
                self._wait_for(tasks[:1], Stage.SOLVER, BACKED_UP)
            elif full or (unsolved.count([]) >= _BATCHES_AHEAD and not unsolved[0]):
                self._wait_for([oldest.commit], Stage.DATABASE, BACKED_UP)
            elif len(unsolved) >= _BATCHES_AHEAD * (1 + self._solvers.count):
                self._wait_for(unsolved[0], Stage.SOLVER, BACKED_UP)  # It holds up the writer.
            else:
                return

    def _wait_for(self, futures: list[Future[Any]], stage: Stage, weight: int = 1) -> None:
        with self._clock.charging(stage, weight):
            wait(futures)
        self._halt.check()

    def _forget_stored(self) -> int:
        """Raises what the writer raised. Returns the number of batches that are still under way."""
        while self._under_way and self._under_way[0].commit.done():
            self._under_way.popleft().commit.result()
        return len(self._under_way)

    def _beat(self) -> None:
        slots = self._solvers.count
        with self._database.write() as connection:
            presence.announce(connection, self._name, "local", slots, run_id=self._run.id)
            try:
                check_not_cancelled(connection, self._run.id)
            except RunStoppedError as error:
                self._stopped = str(error)
                self._halt.set()
                return
        self._show_progress()

    def _show_now_and_then(self) -> None:
        if time.monotonic() > self._shown_at + _PROGRESS_SECONDS:
            self._database.with_retries(self._show_progress)

    def _show_progress(self) -> None:
        self._shown_at = time.monotonic()
        with self._database.read() as connection:
            status = read_status(connection, self._run.id)
        solved = sum(sum(work.solved) for work in self._under_way.copy())
        self._show(replace(status, heads_solved=solved))

    def _depart(self) -> None:
        with suppress(DatabaseError), self._database.write() as connection:
            presence.depart(connection, self._name)
