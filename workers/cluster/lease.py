"""Claims that are kept alive while their jobs run."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from attnflow.core.halt import Halt
from attnflow.db.database import Database
from attnflow.db.queue import jobs
from attnflow.workers.heartbeat import Heartbeat

Result = TypeVar("Result")


class Leases:
    """A process's leases. One thread renews them all, since most jobs end before a first beat."""

    def __init__(self, database: Database) -> None:
        self.database, self.held = database, set[Lease]()
        Heartbeat(self._renew).start()

    def begin(self, claim: jobs.Claim) -> "Lease":
        self.held.add(lease := Lease(self, claim))
        return lease

    def _renew(self) -> None:
        for lease in self.held.copy():
            with self.database.write() as connection:
                if not jobs.renew(connection, lease.claim):
                    lease.halt.set()


class Lease:
    """It is renewed until its `with` block ends."""

    def __init__(self, leases: Leases, claim: jobs.Claim) -> None:
        self._leases, self.claim = leases, claim
        self.halt = Halt()
        """Set once the claim is gone, as after `cancel`: its work could no longer be stored."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._leases.held.discard(self)

    def transact(self, action: Callable[[Any, jobs.Claim], Result]) -> Result:
        """Call `action` on the claim in one transaction, retrying while the database is down.

        If a commit succeeded but its reply was lost, the retry finds the claim gone and does
        nothing.
        """
        return self._leases.database.transact(action, self.claim)
