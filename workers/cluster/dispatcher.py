"""The dispatcher admits batches and sends their jobs. Every worker runs it, as a function."""

from contextlib import suppress

from attnflow.db.database import DISPATCH_LOCK, Database
from attnflow.db.queue import admission, jobs, patrol
from attnflow.errors import BrokerError, DatabaseUnavailableError
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.tensors import Tensors


class Dispatcher:
    def __init__(self, database: Database, broker: Broker) -> None:
        self._database, self._broker = database, broker
        self.tensors = Tensors(broker, database.uuid)

    def dispatch(self, *, sweep: bool = False) -> None:
        """Admit what fits, and send new jobs. If this fails, the next patrol makes up for it.

        `sweep` first deletes the tensors of withdrawn jobs, before their share of the budget is
        reused.
        """
        if sweep:
            with suppress(BrokerError, DatabaseUnavailableError):
                self.sweep()
        with suppress(BrokerError, DatabaseUnavailableError):
            with self._database.write() as connection:
                if self._database.backend.lock(connection, DISPATCH_LOCK, wait=False):
                    admission.admit(connection)
                messages = patrol.take_messages(connection)
            self._broker.send(self._database.uuid, messages)

    def patrol(self) -> None:
        """Requeue dead workers' jobs, resend lost messages, and dispatch."""
        with self._database.write() as connection:
            self._database.backend.evict_frozen_writers(connection)
            if not (
                self._database.backend.lock(connection, DISPATCH_LOCK, wait=False)
                and patrol.begin_patrol(connection)
            ):
                return
            voided = patrol.expire_leases(connection) | admission.withdraw_blocked(connection)
            lost = patrol.overdue_jobs(connection)
        # Redis is asked between transactions, so that a slow one holds no lock.
        if voided:
            with suppress(BrokerError):
                self.sweep()
        if lost := lost and lost - self._broker.queued_jobs(self._database.uuid):
            with self._database.write() as connection:
                messages = patrol.take_messages(connection, lost)
            self._broker.send(self._database.uuid, messages)
        self.dispatch()

    def sweep(self) -> None:
        def read_needed() -> set[tuple[str, int | None]]:
            with self._database.read() as connection:
                return jobs.needed_tensors(connection)

        self.tensors.sweep(read_needed)
