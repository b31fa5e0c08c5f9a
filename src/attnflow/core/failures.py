"""Whether an error is a sentence's fault. `run`, the workers and `evaluate` share this rule."""

import logging

from attnflow.errors import AttnflowError, BrokerError, DatabaseError, first_line

log = logging.getLogger(__name__)


def sentence_fault(error: Exception) -> str | None:
    """The failure to record for a sentence that raises this alone; None if a server is at fault."""
    if isinstance(error, BrokerError | DatabaseError):
        return None
    if isinstance(error, AttnflowError):
        return str(error).rstrip(".")
    if isinstance(error, MemoryError):
        return "its worker ran out of memory"
    reason = f"its worker raised {type(error).__name__}: {first_line(error)}"
    log.error("A sentence failed: %s.", reason, exc_info=error)
    return reason
