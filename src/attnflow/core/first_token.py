"""Noticing that a decoder's first token has left its flows nothing to say."""

import logging
from collections.abc import Sequence
from statistics import median

from attnflow.core.settings import Settings

log = logging.getLogger(__name__)

# The first token's own path carries 1. With so many tokens, even attention would carry over 2.5.
LEAST_TOKENS, _ABOUT_ONE = 8, 1.5

_told: set[str] = set()


def may_be_soaked(settings: Settings) -> bool:
    """Whether a decoder's flow of about 1 would be news. To one target, it is always 1."""
    plain = settings.target == "all" and not settings.weighting.explains
    return plain and settings.drop == "none"


def soaked(settings: Settings, max_flows: Sequence[float]) -> str | None:
    """What to say, if so. The flows are a decoder's, of sentences with `LEAST_TOKENS` or more."""
    if max_flows and may_be_soaked(settings) and (usual := median(max_flows)) < _ABOUT_ONE:
        return (
            f"The median maximum flow is {usual:.2f}, little more than the 1 that the first token "
            "carries alone. That happens where a decoder's first token soaks up the attention; "
            "--drop first shows the flow among the others."
        )
    return None


def tell_once(settings: Settings, note: str | None) -> None:
    """For each model in a process."""
    if note and settings.model not in _told:
        _told.add(settings.model)
        log.warning("%s", note)
