"""Testing rankings by masking: how the prediction changes without their top tokens."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain

import numpy as np
from scipy.stats import rankdata

from attnflow.core.arrays import Floats

MEASURES = ("comprehensiveness", "sufficiency", "correlation")
FRACTIONS = (0.1, 0.2, 0.5)

# Which of a sentence's ordinary tokens are masked.
Masked = frozenset[int]


def measure(
    rankings: Mapping[str, Floats], hiding: Callable[[list[Masked]], tuple[Floats, Floats]]
) -> dict[str, tuple[float, float, float]]:
    """Each ranking's `MEASURES` on one sentence, from the scores of its ordinary tokens.

    `hiding` returns the explained score and the model's confidence under each masking. It is called
    once, with a list of distinct maskings.
    """
    everything = frozenset(range(len(next(iter(rankings.values())))))
    singles = [frozenset([token]) for token in sorted(everything)]
    tops = {name: _tops(scores) for name, scores in rankings.items()}
    rests = {name: [everything - top for top in tops[name]] for name in rankings}
    trials = list(dict.fromkeys(chain([frozenset()], singles, *tops.values(), *rests.values())))
    explained, confidence = (dict(zip(trials, each, strict=True)) for each in hiding(trials))

    def fall(maskings: Iterable[Masked]) -> float:
        return float(confidence[frozenset()] - np.mean([confidence[masked] for masked in maskings]))

    effects = -np.array([explained[single] for single in singles])  # Confidences round to 1.
    return {
        name: (fall(tops[name]), fall(rests[name]), _spearman(_as_stored(scores), effects))
        for name, scores in rankings.items()
    }


def highest_first(scores: Floats) -> list[int]:
    """Indices by descending score. Ties go to the earlier token."""
    return list(np.argsort(-_as_stored(scores), kind="stable").tolist())


def _tops(scores: Floats) -> list[Masked]:
    """The top tokens at each of the fractions.

    >>> [sorted(top) for top in _tops(np.array([0.0, 1, 1, 0, 0, 0, 0, 2]))]
    [[7], [1, 7], [0, 1, 2, 7]]
    """
    order = highest_first(scores)
    return [frozenset(order[: max(1, round(part * len(order)))]) for part in FRACTIONS]


def _as_stored(scores: Floats) -> Floats:
    """In float32, so that flows which fill the same cut tie, whatever their rounding."""
    return scores.astype(np.float32)


def _spearman(scores: Floats, effects: Floats) -> float:
    """NaN if masking any one token has the same effect; else 0 if all scores are equal."""
    if np.ptp(effects) == 0:
        return np.nan
    return float(np.corrcoef(rankdata(scores), rankdata(effects))[0, 1]) if np.ptp(scores) else 0.0
