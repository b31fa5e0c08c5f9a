"""How much of a behaviour a circuit gives, when every other edge carries the counterfactual."""

from math import sqrt
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats, Ints

NEAR = 0.1  # A circuit is faithful if it is this close to 1.
_NO_GAP = 1e-5  # A smaller difference of scores is rounding.


class Faithfulness(NamedTuple):
    """A circuit's mean score on some sentences, beside the whole model's."""

    n_edges: int
    faithfulness: float | None
    """(`score` - `counterfactual_score`) / (`text_score` - `counterfactual_score`). The best is 1.
    None if the counterfactuals leave the score as it is."""
    low: float | None
    high: float | None
    """Its 95% interval. None if the counterfactuals do not clearly move the score."""
    miss: float | None
    """How far a sentence's score is from the whole model's, on average, in the same unit."""
    n_sentences: int
    score: float
    """With only the circuit's edges."""
    text_score: float
    counterfactual_score: float

    @classmethod
    def of(cls, n_edges: int, scores: Floats, families: Ints) -> Self:
        """`scores` is (3, sentence): in the circuit, on the text and on the counterfactual.
        Relatives have the same number in `families`.
        """
        circuit, text, other = scores
        summary = len(families), *scores.mean(1).tolist()
        if abs(gap := float((text - other).mean())) < _NO_GAP:
            return cls(n_edges, None, None, None, None, *summary)
        low, high = ratio_interval(circuit - other, text - other, families) or (None, None)
        miss = float(abs(circuit - text).mean()) / abs(gap)
        return cls(n_edges, float((circuit - other).mean()) / gap, low, high, miss, *summary)

    @property
    def interval(self) -> list[float] | None:
        return None if self.low is None or self.high is None else [self.low, self.high]

    @property
    def verdict(self) -> str:
        """`faithful`, `falls short` or `overshoots`; `may fall short` or `may overshoot` if the
        interval holds 1; or `unknown` if there is no interval.
        """
        if self.faithfulness is None or self.low is None or self.high is None:
            return "unknown"
        if abs(self.faithfulness - 1) <= NEAR:
            return "faithful"
        if self.low <= 1 <= self.high:
            return "may fall short" if self.faithfulness < 1 else "may overshoot"
        return "falls short" if self.faithfulness < 1 else "overshoots"


def ratio_interval(above: Floats, below: Floats, families: Ints) -> list[float] | None:
    """Fieller's 95% interval for the ratio of two paired means, with each family as one draw.

    It holds each r for which Student's test cannot tell the mean of `above - r * below` from 0.
    That is where a quadratic in r is negative, and is unbounded if `below`'s mean may be 0.
    """
    from scipy.special import stdtrit

    _, groups = np.unique(families, return_inverse=True)
    x, y = (np.bincount(groups, each) for each in (above, below))
    if (n := len(x)) < 2:
        return None
    allowed = stdtrit(n - 1, 0.975) ** 2 * np.cov(x, y) / n
    quadratic = y.mean() ** 2 - allowed[1, 1]
    half_linear = x.mean() * y.mean() - allowed[0, 1]
    constant = x.mean() ** 2 - allowed[0, 0]
    if quadratic <= 0:
        return None
    root = sqrt(max(half_linear**2 - quadratic * constant, 0))
    return [float((half_linear + sign * root) / quadratic) for sign in (-1, 1)]
