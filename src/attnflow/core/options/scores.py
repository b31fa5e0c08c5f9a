"""What each score needs and costs. Its function, of the same name, is in `flow/scores/methods.py`.

The two are separate so that the producer and `--help` need not wait for Numba.
"""

from collections.abc import Callable
from typing import NamedTuple

# Shapley values are exact up to this length, and sampled above it.
EXACT_TOKENS = 12
DEFAULT_SAMPLES, LEAST_SAMPLES = 200, 10


class Score(NamedTuple):
    solves: Callable[[int, int, int], int]  # (tokens, targets, samples) -> max-flow solves.
    preset: str | None  # The preset under which `evaluate` tests this score.
    weights: str | None = None
    needs_keys_first: bool = False
    needs_closest_flow: bool = False
    needs_decoder: bool = False
    signed: bool = False  # Positive supports the prediction, and negative opposes it.
    by_target: bool = False  # It has a value for each token and target.
    needs_patches: bool = False  # It is for image models.


def _none(tokens: int, targets: int, samples: int) -> int:
    return 0


# A new score also goes at the end of the word's measures in `db/schema/sums.py`.
SCORES = {
    "shapley": Score(lambda n, _, samples: 2**n if n <= EXACT_TOKENS else samples * n, "heads"),
    "leave-one-out": Score(lambda n, *_: n, "heads"),
    "solo": Score(lambda n, *_: n, "heads"),
    "pair-flow": Score(
        lambda n, targets, _: n * targets, "abnar", needs_keys_first=True, by_target=True
    ),
    "rollout": Score(_none, "abnar", needs_keys_first=True, by_target=True),
    "pair-flow-corrected": Score(
        lambda n, targets, _: 2 * n * targets,
        None,
        needs_keys_first=True,
        needs_decoder=True,
        by_target=True,
    ),
    "rollout-corrected": Score(
        _none, None, needs_keys_first=True, needs_decoder=True, by_target=True
    ),
    "gradient-flow": Score(_none, "gradient", "gradient", needs_closest_flow=True),
    "gradient-rollout": Score(_none, "gradient", "gradient"),
    "net-flow": Score(_none, "signed", "signed", needs_closest_flow=True, signed=True),
    "net-attention": Score(_none, "signed", "signed", signed=True),
    "relevance": Score(_none, "explain", "relevance", signed=True),
    "relevance-flow": Score(_none, "explain", "relevance", needs_closest_flow=True, signed=True),
    "saliency": Score(_none, None, needs_closest_flow=True, needs_patches=True),
    "sink": Score(_none, None, needs_patches=True),
    "cut-share": Score(_none, None, needs_patches=True),
}
