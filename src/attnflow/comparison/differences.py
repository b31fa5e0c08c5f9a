"""Running sums for two sides and their differences, by key."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from attnflow.core.grouping import moments_by_group, number_keys
from attnflow.helpers.intervals import Estimate


class Differences:
    """NaN is a missing value. If the sides are `paired`, a pair counts only if it has both.

    >>> sums = Differences(paired=True)
    >>> sums.add(["x"] * 4, np.array([1.0, 2, 3, 9]), np.array([2.0, 4, 6, np.nan]))
    >>> [(key, row["n_a"], row["a"], row["b"], row["difference"]) for key, row in sums.rows()]
    [('x', 3, 2.0, 4.0, 2.0)]
    """

    def __init__(self, paired: bool) -> None:
        self._paired = paired
        self._places: dict[Hashable, int] = {}
        self._sums = np.zeros((3, 3, 0))  # (a, b or difference; count, sum or squares; key)

    def add(self, keys: Sequence[Hashable], a: Any, b: Any) -> None:
        """`a` and `b` are (key,) or (item, key). Pass NaN for a side that has no values here."""
        places, size = number_keys(keys, self._places), len(self._places)
        self._sums = np.pad(self._sums, ((0, 0), (0, 0), (0, size - self._sums.shape[-1])))
        a, b = np.broadcast_arrays(a, b)
        cells = np.broadcast_to(places, a.shape).ravel()
        for sums, values in zip(self._sums, (a, b, b - a), strict=True):
            values = np.where(np.isnan(b - a) & self._paired, np.nan, values)
            sums += moments_by_group(values.ravel(), cells, size)

    def means(self, least: int = 1) -> Iterator[tuple[Any, int, list[Estimate]]]:
        """For each key of paired sides: the count, and the estimates of a, b and b - a."""
        for key, place in self._places.items():
            if (n := int(self._sums[0, 0, place])) >= least:
                yield key, n, [Estimate.of_sums(*sums) for sums in self._sums[..., place].tolist()]

    def rows(self, least: int = 1) -> Iterator[tuple[Any, dict[str, Any]]]:
        """A row for each key with `least` or more values on each side. Differences are b - a."""
        for key, place in self._places.items():
            a, b, difference = self._sums[..., place].tolist()
            if min(a[0], b[0]) >= least:
                found = Estimate.of_sums(*difference) if self._paired else Estimate.between(a, b)
                counts = {"n_a": int(a[0]), "n_b": int(b[0])}
                yield key, counts | {"a": a[1] / a[0], "b": b[1] / b[0]} | found.named("difference")
