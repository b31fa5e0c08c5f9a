"""Whose fault an error is. `run`, the workers and `evaluate` all go by this."""

import logging

from attnflow.errors import (
    AttnflowError,
    BrokerError,
    DatabaseError,
    first_line,
)

log = logging.getLogger(__name__)


def sentence_fault(error: Exception) -> str | None:
    """The reason to give a sentence that meets this error alone; None if a server is to blame."""
    if isinstance(error, BrokerError | DatabaseError):
        return None
    if isinstance(error, AttnflowError):
        return str(error).rstrip(".")
    if isinstance(error, MemoryError):
        return "its worker ran out of memory"
    reason = f"its worker raised {type(error).__name__}: {first_line(error)}"
    log.error("A sentence failed: %s.", reason, exc_info=error)
    return reason
