"""Warnings about a decoder's first token, where its heads park the attention they do not need."""

import logging
from collections.abc import Sequence
from statistics import median

from attnflow.core.options.settings import Settings

log = logging.getLogger(__name__)

# The first token's own path carries 1. With so many tokens, even attention would carry over 2.5.
LEAST_TOKENS, _ABOUT_ONE = 8, 1.5

IS_A_WORD = (
    "This model adds no start token, so a text's first word stands where the heads park their "
    "idle attention, and its flow and scores cannot be compared with other words'. "
    "--start-token puts a start token before it."
)

_told: set[tuple[str, bool]] = set()


def expects_flow_above_one(settings: Settings) -> bool:
    """Whether a decoder's flow of about 1 would be news. To one target, it is always 1."""
    plain = settings.target == "all" and not settings.weighting.explains
    return plain and settings.drop == "none"


def first_token_warning(settings: Settings, max_flows: Sequence[float]) -> str | None:
    """What to say, if so. The flows are a decoder's, of sentences with `LEAST_TOKENS` or more."""
    if max_flows and expects_flow_above_one(settings) and (usual := median(max_flows)) < _ABOUT_ONE:
        return (
            f"The median maximum flow is {usual:.2f}, little more than the 1 that the first token "
            "carries alone. That happens where a decoder's first token soaks up the attention; "
            "--drop first shows the flow among the others."
        )
    return None


def tell_once(settings: Settings, note: str | None) -> None:
    """Each of the two warnings, for each model in a process."""
    if note and (key := (settings.model, note == IS_A_WORD)) not in _told:
        _told.add(key)
        log.warning("%s", note)
