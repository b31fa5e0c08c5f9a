"""What a worker's main process does beside its pool: it keeps the worker known, and patrols."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

from attnflow.db.database import Database
from attnflow.db.queue import jobs, presence
from attnflow.db.queue.patrol import PATROL_SECONDS
from attnflow.errors import BrokerError, DatabaseError
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.dispatcher import Dispatcher
from attnflow.workers.heartbeat import Heartbeat

log = logging.getLogger(__name__)


class MainProcess:
    def __init__(
        self, name: str, kinds: Sequence[str], slots: int, database: Database, broker: Broker
    ) -> None:
        self._name, self._kinds, self._slots = name, kinds, slots
        self._database, self._broker = database, broker
        self._dispatcher = Dispatcher(database, broker)
        self._trouble: str | None = None
        self.abandoned_jobs: SimpleQueue[int] = SimpleQueue()
        # Each on its own thread, so that a server that hangs one does not silence the others.
        self._beats = [
            Heartbeat(self._announce),
            Heartbeat(self._patrol, PATROL_SECONDS),
            Heartbeat(self._tend_redis),
        ]

    def start(self) -> None:
        with self._database.write() as connection:
            presence.depart(connection, self._name)  # Notes left by an earlier worker of this name.
        self._announce()
        for beat in self._beats:
            beat.start()
        log.info("%s serves %s from %s.", self._name, self._database.label, self._broker.label)

    def stop(self) -> None:
        for beat in self._beats:
            beat.stop()
        with suppress(DatabaseError), self._database.write() as connection:
            presence.depart(connection, self._name)

    def _announce(self) -> None:
        with self._database.write() as connection:
            for kind in self._kinds:
                presence.announce(
                    connection, self._name, kind, self._slots, broker=self._broker.label
                )
                presence.leave_note(connection, self._name, kind, presence.EVERY_RUN, self._trouble)

    def _patrol(self) -> None:
        while not self.abandoned_jobs.empty():
            with self._database.write() as connection:
                jobs.end_lease(connection, self.abandoned_jobs.get(), self._name)
        self._dispatcher.patrol()

    def _tend_redis(self) -> None:
        try:
            self._dispatcher.sweep()
            for kind in self._kinds:
                self._broker.enrol(self._name, kind, self._database.uuid, self._database.label)
            self._trouble = None
        except BrokerError as error:
            self._trouble = str(error)
            raise
