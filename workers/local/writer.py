"""The one thread of a local run that stores its results, a batch in each transaction."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch
from attnflow.core.failures import sentence_fault
from attnflow.core.halt import Halt
from attnflow.db import summaries
from attnflow.db.database import Database
from attnflow.db.queue import batches
from attnflow.db.runs import RunSpec
from attnflow.db.tally import Tally
from attnflow.errors import ModelError, RunStoppedError
from attnflow.workers.kinds import kind_of
from attnflow.workers.local.clock import Clock
from attnflow.workers.local.solvers import Solvers
from attnflow.workers.local.tasks import Finished

_MOST_TALLY_BYTES = 64 << 20


@dataclass
class UnderWay:
    """A batch that has left the model, and is not stored yet."""

    batch: Batch
    from_model: Any
    n_bytes: int
    arrival: Future[Floats]  # Of its tensors, from the device.
    tasks: list[Future[Finished]] = field(default_factory=list)
    solved: list[int] = field(default_factory=list)  # Counts of the heads that are solved so far.
    commit: Future[None] = field(init=False)


class Writer:
    def __init__(
        self,
        database: Database,
        run: RunSpec,
        halt: Halt,
        clock: Clock,
        solvers: Solvers,
        stored: Callable[[], None],
    ) -> None:
        """`stored` is called after each batch."""
        self._database, self._run, self._halt, self._clock = database, run, halt, clock
        self._stored, self._pool = stored, ThreadPoolExecutor(1, "attnflow-writer")
        # Sums are added now and then. If they are lost, the stored results give them again.
        self._tally, self._n_unsummed = Tally(), 0
        self._solvers, self._filings = solvers, deque[Future[None]]()

    def submit(self, work: UnderWay) -> Future[None]:
        return self._pool.submit(self._halt.run, self._commit, work)

    def finish(self) -> None:
        """Add the last sums, and file the last parts."""
        for filing in self._filings:
            filing.result()
        self._pool.submit(self._add_sums).result()
        summaries.update_summaries(self._database, self._run, always=True)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def store(self, connection: Any, batch: Batch, results: Sequence[Any], finished: bool) -> bool:
        """False if another process has finished or split the batch meanwhile."""
        if row := batches.lock_batch(connection, batch.id):
            batches.withdraw(connection, row)
            for each in results:
                kind_of(self._run).write(self._database, self._run, connection, each)
            if finished:
                batches.finish(connection, row, self._clock.take_limit())
        return row is not None

    def report(self, batch: Batch, error: Exception) -> None:
        """Record a failure, for the next sweep to retry. A broken model ends the run."""
        if reason := sentence_fault(error):
            self._database.transact(batches.report_failure, batch.id, reason)
        if isinstance(error, ModelError):
            raise RunStoppedError(f"{error} The same command resumes the run.") from error
        if not reason:
            raise error

    def _commit(self, work: UnderWay) -> None:
        try:
            finished = [task.result() for task in work.tasks]
        except Exception as error:
            self._halt.check()
            self.report(work.batch, error)
            finished = []
        else:
            rows = [each.rows for each in finished]
            results = [work.from_model, rows] if rows else [work.from_model]
            if not self._database.transact(self.store, work.batch, results, True):
                finished = []
        work.solved.clear()
        for each in finished:
            self._tally.add(each.tally)
        self._n_unsummed += len(work.batch)
        if self._run.in_files:
            self._start_filing()
        elif self._n_unsummed >= summaries.DUE or self._tally.n_bytes > _MOST_TALLY_BYTES:
            self._add_sums()
        self._stored()

    def _start_filing(self) -> None:
        """The solvers file whatever is due. This raises what an earlier filing raised."""
        from attnflow.db.files.filing import claim

        while self._filings and self._filings[0].done():
            self._filings.popleft().result()
        if claimed := claim(self._database, self._run):
            self._filings.append(self._solvers.submit_filing(claimed))

    def _add_sums(self) -> None:
        tally, self._tally, self._n_unsummed = self._tally, Tally(), 0
        if tally.sentences:
            self._database.transact(summaries.add_tally, self._database, self._run, tally)
        summaries.update_summaries(self._database, self._run)
