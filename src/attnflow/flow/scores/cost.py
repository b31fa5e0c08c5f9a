"""What scores cost. The producer reads this, and must not need the compiler."""

from attnflow.core.settings import Settings

# Shapley values are exact up to this length.
EXACT_TOKENS = 12


def count_solves(settings: Settings, n_tokens: int) -> int:
    """About how many maximum flows the scores of one network take."""
    pairs = n_tokens * (n_tokens if settings.target == "all" else 1)
    solves = {
        "shapley": 2**n_tokens if n_tokens <= EXACT_TOKENS else settings.samples * n_tokens,
        "leave-one-out": n_tokens,
        "solo": n_tokens,
        "pair-flow": pairs,
        "pair-flow-corrected": 2 * pairs,
    }
    return sum(solves.get(name, 0) for name in settings.scores)
