"""A claim that is kept alive while its job runs."""

import logging
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from attnflow.db.database import Database
from attnflow.db.queue import jobs
from attnflow.errors import DatabaseUnavailableError
from attnflow.workers.heartbeat import Heartbeat

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_PATIENCE_SECONDS = 600


class Lease:
    def __init__(self, database: Database, claim: jobs.Claim) -> None:
        self._database, self.claim = database, claim
        self._heartbeat = Heartbeat(self.renew).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._heartbeat.stop()

    def renew(self) -> bool:
        """Returns whether the claim still holds."""
        with self._database.write() as connection:
            return jobs.renew(connection, self.claim)

    def settle(self, action: Callable[[Any, jobs.Claim], Result]) -> Result:
        """Act on the claim in one transaction, waiting out a database that is down.

        If a commit went through unheard, the repeat finds the claim gone and does nothing.
        """
        deadline, warned = time.monotonic() + _PATIENCE_SECONDS, False
        while True:
            try:
                with self._database.write() as connection:
                    return action(connection, self.claim)
            except DatabaseUnavailableError as error:
                if time.monotonic() > deadline:
                    raise
                if not warned:
                    log.warning("%s Trying again.", error)
                warned = True
                time.sleep(0.5)
