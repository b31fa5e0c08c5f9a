"""What to say of a decoder's first token: that it was left out, or that it is an attention sink."""

import logging
from collections.abc import Sequence
from statistics import median

from attnflow.core.options.settings import Settings

log = logging.getLogger(__name__)

# The first token alone carries a flow of 1. With 8 tokens, uniform attention carries over 2.5.
LEAST_TOKENS, _ABOUT_ONE = 8, 1.5

_told: set[str] = set()


def dropped_note(settings: Settings) -> str | None:
    if settings.drop != "first":
        return None
    rescaled = "" if settings.weighting.conserved else ", and each row of weights is rescaled"
    return f"The first token is left out of the network{rescaled}; --drop none keeps it."


def expects_flow_above_one(settings: Settings) -> bool:
    """True for plain attention to all targets, with no token dropped. One target gets 1."""
    plain = settings.target == "all" and not settings.weighting.explains
    return plain and not settings.drops


def first_token_warning(settings: Settings, max_flows: Sequence[float]) -> str | None:
    """Any warning about a decoder's flows, of sentences with at least `LEAST_TOKENS`."""
    if max_flows and expects_flow_above_one(settings) and (usual := median(max_flows)) < _ABOUT_ONE:
        return (
            f"The median maximum flow is {usual:.2f}, little more than the 1 that the first token "
            "carries alone. That happens where a decoder's first token is an attention sink; "
            "--drop first shows the flow among the others."
        )
    return None


def warn_once(settings: Settings, note: str | None) -> None:
    """Log it at most once per model and process."""
    if note and settings.model not in _told:
        _told.add(settings.model)
        log.warning("%s", note)
