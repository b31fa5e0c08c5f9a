"""A network small enough to read: the tokens that matter, with those between them merged."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.figures.svg.elements import short

_ALL_UP_TO, _KEPT, _OPENED = 48, 20, 24


class TokenRows(NamedTuple):
    """The rows of a picture. Each is one token, or several adjacent tokens merged."""

    spans: list[range]
    labels: list[str]

    @classmethod
    def of(cls, tokens: Sequence[str], weights: Floats, wanted: Collection[int] = ()) -> Self:
        """
        >>> TokenRows.of(["a"] * 60, np.arange(60.0), [3]).labels[:4]
        ['tokens 0-2', 'a 3', 'tokens 4-40', 'a 41']
        """
        kept = [*range(len(tokens))]
        if many := len(tokens) > _ALL_UP_TO:
            first = sorted(wanted, key=lambda position: -weights[position])[:_OPENED]
            kept = (
                first + np.argsort(-weights, kind="stable")[: max(_KEPT - len(first), 10)].tolist()
            )
        ends = sorted({0, len(tokens), *kept, *(position + 1 for position in kept)})
        spans = [range(*pair) for pair in pairwise(ends)]
        labels = [
            f"tokens {span[0]}-{span[-1]}"
            if span[1:]
            else short(tokens[span[0]]) + f" {span[0]}" * many
            for span in spans
        ]
        return cls(spans, labels)

    @property
    def merges(self) -> bool:
        return len(self.spans) < self.spans[-1].stop

    def largest(self, values: Any, *axes: int) -> Any:
        """The maximum over each row's tokens. With sums, long merged rows would dominate."""
        for axis in axes:
            values = np.maximum.reduceat(values, [span.start for span in self.spans], axis)
        return values


def importance(edges: Floats) -> Floats:
    """How much each token matters to a flow (layer, from, to). It is the larger of two scaled
    values: the token's widest edge to or from another token, and its flow on level 0.
    """
    widest = edges.max(0)
    np.fill_diagonal(widest, 0)
    parts = np.maximum(widest.max(0), widest.max(1)), edges[0].sum(1)
    return np.asarray(np.max([part / (part.max() or 1) for part in parts], axis=0))
