"""Waiting for a server that is down."""

import logging
import time
from collections.abc import Callable
from types import UnionType
from typing import TypeVar

from attnflow.core.halt import check_halt

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def retry_for(
    transient: type[Exception] | UnionType, seconds: float, work: Callable[[], Result]
) -> Result:
    """Retry `work` for `seconds`, while it raises a `transient` error. Logs only the first."""
    deadline, warned = None, False
    while True:
        try:
            return work()
        except Exception as error:
            deadline = deadline or time.monotonic() + seconds
            if not isinstance(error, transient) or time.monotonic() >= deadline:
                raise
            if not warned:
                log.warning("%s Trying again.", error)
            warned = True
        time.sleep(0.5)
        check_halt()
