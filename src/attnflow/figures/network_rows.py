"""A network small enough to read: the tokens that matter, with those between them merged."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.figures.svg.elements import short

_ALL_UP_TO, _KEPT, _OPENED = 48, 20, 24


class Rows(NamedTuple):
    """Each is one token, or a stretch of them."""

    spans: list[range]
    labels: list[str]

    @classmethod
    def of(cls, tokens: Sequence[str], weights: Floats, wanted: Collection[int] = ()) -> Self:
        """
        >>> Rows.of(["a"] * 60, np.arange(60.0), [3]).labels[:4]
        ['3 tokens', 'a 3', '37 tokens', 'a 41']
        """
        kept = [*range(len(tokens))]
        if many := len(tokens) > _ALL_UP_TO:
            first = sorted(wanted)[:_OPENED]
            kept = (
                first + np.argsort(-weights, kind="stable")[: max(_KEPT - len(first), 10)].tolist()
            )
        ends = sorted({0, len(tokens), *kept, *(position + 1 for position in kept)})
        spans = [range(*pair) for pair in pairwise(ends)]
        labels = [
            f"{len(span)} tokens" if span[1:] else short(tokens[span[0]]) + f" {span[0]}" * many
            for span in spans
        ]
        return cls(spans, labels)

    @property
    def merges(self) -> bool:
        return len(self.spans) < self.spans[-1].stop

    def summed(self, values: Floats, *axes: int) -> Floats:
        for axis in axes:
            values = np.add.reduceat(values, [span.start for span in self.spans], axis)
        return values
