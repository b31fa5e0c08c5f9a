"""Running sums for two sides and their differences, by key."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.helpers.intervals import Estimate


class Tally:
    """NaN is no value. If the sides are `paired`, a value counts only beside its partner's.

    >>> tally = Tally(paired=True)
    >>> tally.add(["x"] * 4, np.array([1.0, 2, 3, 9]), np.array([2.0, 4, 6, np.nan]))
    >>> [(key, row["n_a"], row["a"], row["b"], row["difference"]) for key, row in tally.rows()]
    [('x', 3, 2.0, 4.0, 2.0)]
    """

    def __init__(self, paired: bool) -> None:
        self._paired = paired
        self._places: dict[Hashable, int] = {}
        self._sums = np.zeros((3, 3, 0))  # (a, b or difference; count, sum or squares; key)

    def add(self, keys: Sequence[Hashable], a: Any, b: Any) -> None:
        """Each side is (key,), or (item, key); or NaN, where the values are all the other's."""
        places = [self._places.setdefault(key, len(self._places)) for key in keys]
        size = len(self._places)
        self._sums = np.pad(self._sums, ((0, 0), (0, 0), (0, size - self._sums.shape[-1])))
        a, b = np.broadcast_arrays(a, b)
        cells = np.broadcast_to(np.array(places, int), a.shape)
        for sums, values in zip(self._sums, (a, b, b - a), strict=True):
            known = ~np.isnan(b - a if self._paired else values)
            sums += [np.bincount(cells[known], values[known] ** n, size) for n in range(3)]

    def rows(self, least: int = 1) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Of the keys with so many values on each side. The difference is b less a."""
        for key, place in self._places.items():
            a, b, difference = self._sums[..., place].tolist()
            if min(a[0], b[0]) >= least:
                found = Estimate.of_sums(*difference) if self._paired else Estimate.between(a, b)
                counts = {"n_a": int(a[0]), "n_b": int(b[0])}
                yield key, counts | {"a": a[1] / a[0], "b": b[1] / b[0]} | found.named("difference")


def means_by_key(keys: Sequence[Hashable], values: Floats) -> tuple[list[Any], Floats]:
    """Of `values` (..., item), leaving NaN out."""
    places: dict[Hashable, int] = {}
    cells = np.array([places.setdefault(key, len(places)) for key in keys], int)
    sums = np.zeros((2, len(places), *values.shape[:-1]))
    for into, amounts in zip(sums, (np.nan_to_num(values), ~np.isnan(values)), strict=True):
        np.add.at(into, cells, np.moveaxis(amounts, -1, 0).astype(float))
    return list(places), np.moveaxis(sums[0] / np.where(sums[1], sums[1], np.nan), 0, -1)
