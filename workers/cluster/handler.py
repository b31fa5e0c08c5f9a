"""What GPU and CPU workers have in common: claiming a message's job, and handling failure."""

import logging
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from attnflow.core.failures import sentence_fault
from attnflow.core.halt import Halted
from attnflow.db.database import Database
from attnflow.db.queue import jobs, presence
from attnflow.db.queue.patrol import Message
from attnflow.db.runs import RunSpec
from attnflow.version import MATHS_VERSION
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.dispatcher import Dispatcher
from attnflow.workers.cluster.lease import Lease, Leases
from attnflow.workers.kinds import kind_of

log = logging.getLogger(__name__)

# The pause after giving a job back, so that another worker can take it.
_PAUSE_SECONDS = 0.5
_QUIET_SECONDS = 10  # Between two warnings of a server that is down.


class Handler(ABC):
    """Each pool process has one for each queue. The strings that it returns are shown in Flower."""

    kind: str

    def __init__(self, name: str, database: Database, broker: Broker) -> None:
        self.name, self.database, self.broker = name, database, broker
        self.dispatcher, self._leases = Dispatcher(database, broker), Leases(database)
        self._clear: set[int] = set()  # The runs known to have no note from this worker.
        self._last_claim: jobs.Claim | None = None
        self._last_run: RunSpec | None = None
        self._quiet_until = 0.0

    @abstractmethod
    def prepare(self, run: RunSpec) -> bool:
        """Do slow set-up, such as loading a model, before the claim. False declines the job."""

    @abstractmethod
    def work(self, run: RunSpec, lease: Lease) -> str:
        """Do the job, and end the lease."""

    def close(self) -> None:  # noqa: B027
        """Finish whatever is still under way."""

    def handle(self, database: str, message: Message) -> str:
        if database != self.database.uuid:
            self.broker.send(database, [message], private=True)
            return "passed on to the workers of another database"
        run, self._last_run = self._last_run, None
        if not run or run.name != message.run:
            with self.database.read() as connection:
                run = jobs.run_of_waiting_job(connection, message.job)
        if run and (run.refusal or run.maths_version != MATHS_VERSION or not self.prepare(run)):
            return self._decline(message)
        with self.database.write(one_statement=True) as connection:
            claim = run and jobs.claim(connection, message.job, self.name, self._last_claim)
        if not (run and claim):
            return "skipped: taken, finished or withdrawn"
        if claim.run_id != run.id:  # The last run was deleted, and this one took its name.
            self.database.transact(jobs.release, claim)
            return self._decline(message)
        self._last_claim, self._last_run = claim, run
        try:
            return self.work(run, self._leases.begin(claim))
        except Halted:
            return "dropped: the job was withdrawn meanwhile"

    def writer(self, run: RunSpec, results: Any) -> jobs.Write:
        return lambda connection: kind_of(run).write(self.database, run, connection, results)

    def note(self, run_id: int, text: str | None, *, blocks: bool = False) -> None:
        """Leave a note on a run for `status` to show, or with None remove it."""
        if text is not None or run_id not in self._clear:
            with self.database.write() as connection:
                presence.leave_note(connection, self.name, self.kind, run_id, text, blocks=blocks)
            (self._clear.add if text is None else self._clear.discard)(run_id)

    def recover(self, run: RunSpec, lease: Lease, error: Exception) -> str:
        """Give back a job that went wrong. It counts as a failure unless a server is to blame."""
        if (reason := sentence_fault(error)) is None:
            lease.transact(jobs.release)
            self.note(run.id, str(error))
            if time.monotonic() > self._quiet_until:
                log.warning("%s", error)
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
            time.sleep(_PAUSE_SECONDS)
            return f"given back: {error}"
        lease.transact(partial(jobs.report_failure, reason=reason))
        self.dispatcher.dispatch(sweep=True)
        # An error's message could quote the corpus, which must stay out of Flower.
        return f"failed ({type(error).__name__}); `attnflow status` says if a sentence is given up"

    def _decline(self, message: Message) -> str:
        time.sleep(_PAUSE_SECONDS)
        with self.database.write() as connection:
            jobs.pass_on(connection, message.job)
        self.dispatcher.dispatch()
        return "declined; `attnflow status` says why"
