"""A worker's main process: beside running the pool, it sends heartbeats and patrols."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Timer

import psutil

from attnflow.core import timers
from attnflow.core.retry import retry_for
from attnflow.db.circuits import stalled_searches
from attnflow.db.database import Database
from attnflow.db.queue import jobs, presence
from attnflow.db.runs import RunSpec, active_runs, has_work_left
from attnflow.errors import (
    BrokerError,
    BrokerUnavailableError,
    DatabaseError,
    DatabaseUnavailableError,
    FilesError,
    RunStoppedError,
)
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.dispatcher import Dispatcher
from attnflow.workers.heartbeat import Heartbeat
from attnflow.workers.kinds import queue_next_rounds

log = logging.getLogger(__name__)

STOP_SECONDS = timers.GRACE + 10  # After SIGTERM, the worker is gone within this time.


class MainProcess:
    def __init__(
        self, name: str, kinds: Sequence[str], slots: int, database: Database, broker: Broker
    ) -> None:
        self._name, self._kinds, self._slots = name, kinds, slots
        self._database, self._broker = database, broker
        self._dispatcher = Dispatcher(database, broker)
        self._trouble: str | None = None
        self._store_identity: str | None = None
        self.abandoned_jobs: SimpleQueue[int] = SimpleQueue()
        # Each on its own thread, so that a server that hangs one does not silence the others.
        self._beats = [
            Heartbeat(self._announce),
            Heartbeat(self._patrol, timers.PATROL),
            Heartbeat(self._tend_redis),
        ]
        if "cpu" in kinds:
            self._beats.append(Heartbeat(self._end_runs_in_files))
        if "gpu" in kinds:
            self._beats.append(Heartbeat(self._continue_searches))

    def start(self) -> None:
        with self._database.write() as connection:
            presence.depart(connection, self._name)  # Clears an earlier worker's notes.
        with suppress(BrokerError):
            self._tend_redis()
        self._announce()
        for beat in self._beats:
            beat.start()
        log.info("%s serves %s from %s.", self._name, self._database.label, self._broker.label)

    def stop(self) -> None:
        for beat in self._beats:
            beat.stop()
        with suppress(DatabaseError), self._database.write() as connection:
            presence.depart(connection, self._name)

    def wind_down(self) -> None:
        """Limit a warm shutdown: give unfinished jobs back after a grace period, then exit."""
        for seconds, action in ((timers.GRACE, self._give_back), (STOP_SECONDS, _exit_now)):
            timer = Timer(seconds, action)
            timer.daemon = True
            timer.start()

    def _give_back(self) -> None:
        with suppress(DatabaseError), self._database.write() as connection:
            jobs.release_all(connection, self._name)

    def _announce(self) -> None:
        servers = {"broker": self._broker.label, "store_identity": self._store_identity}
        servers["tensor_store"] = self._dispatcher.tensors.label
        with self._database.write() as connection:
            unknown = [run for run in map(RunSpec.from_row, active_runs(connection)) if run.refusal]
            for kind in self._kinds:
                presence.announce(connection, self._name, kind, self._slots, **servers)
                presence.leave_note(connection, self._name, kind, presence.EVERY_RUN, self._trouble)
                for run in unknown:
                    presence.leave_note(
                        connection, self._name, kind, run.id, run.refusal, blocks=True
                    )

    def _patrol(self) -> None:
        while not self.abandoned_jobs.empty():
            with self._database.write() as connection:
                jobs.end_lease(connection, self.abandoned_jobs.get(), self._name)
        self._dispatcher.patrol()

    def _end_runs_in_files(self) -> None:
        """The job that finishes a run's last batch files the rest. This stands in if its worker
        died, or if the run's work ended otherwise: with a failure, or with the end of its corpus.
        """
        with self._database.read() as connection:
            ending = [
                row for row in active_runs(connection) if row.in_files and not has_work_left(row)
            ]
        for run in map(RunSpec.from_row, ending):
            from attnflow.db.summaries import (
                update_summaries,  # Most workers never need Arrow here.
            )

            trouble = None
            try:
                update_summaries(self._database, run)
            except FilesError as error:
                trouble = str(error)
            with self._database.write() as connection:
                presence.leave_note(connection, self._name, "cpu", run.id, trouble)

    def _continue_searches(self) -> None:
        """The job that ends a circuit's round queues the next. This stands in if it could not."""
        for run_id in self._database.transact(stalled_searches, write=False):
            with suppress(RunStoppedError):
                queue_next_rounds(self._database, run_id)

    def _tend_redis(self) -> None:
        try:
            self._store_identity = self._dispatcher.tensors.identity()
            for kind in self._kinds:
                self._broker.register(self._name, kind, self._database.uuid, self._database.label)
            self._dispatcher.sweep()
            self._trouble = None
        except BrokerError as error:
            self._trouble = str(error)
            raise


def await_servers(database: Database, broker: Broker, seconds: float) -> None:
    def reach() -> None:
        broker.check()
        database.create()

    passing = BrokerUnavailableError | DatabaseUnavailableError
    retry_for(passing, seconds, reach)


def _exit_now() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)
