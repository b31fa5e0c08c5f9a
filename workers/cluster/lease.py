"""A claim that is kept alive while its job runs."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from attnflow.core.halt import Halt
from attnflow.db.database import Database
from attnflow.db.queue import jobs
from attnflow.workers.heartbeat import Heartbeat

Result = TypeVar("Result")


class Lease:
    def __init__(self, database: Database, claim: jobs.Claim) -> None:
        self._database, self.claim = database, claim
        self.halt = Halt()
        """Set once the claim is gone, as after `cancel`: its work could no longer be stored."""
        self._heartbeat = Heartbeat(self._renew).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._heartbeat.stop()

    def transact(self, action: Callable[[Any, jobs.Claim], Result]) -> Result:
        """Call `action` on the claim in one transaction, retrying while the database is down.

        If a commit succeeded but its reply was lost, the retry finds the claim gone and does
        nothing.
        """
        return self._database.transact(action, self.claim)

    def _renew(self) -> None:
        with self._database.write() as connection:
            if not jobs.renew(connection, self.claim):
                self.halt.set()
