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
    passing: type[Exception] | UnionType, seconds: float, work: Callable[[], Result]
) -> Result:
    """Repeat work for so long, while it raises a `passing` error. That is logged once."""
    deadline, warned = None, False
    while True:
        try:
            return work()
        except Exception as error:
            deadline = deadline or time.monotonic() + seconds
            if not isinstance(error, passing) or time.monotonic() >= deadline:
                raise
            if not warned:
                log.warning("%s Trying again.", error)
            warned = True
        time.sleep(0.5)
        check_halt()
