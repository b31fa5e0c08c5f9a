"""Sums and means by group, in NumPy: tokens by word or span, or a word's occurrences by its form.

Everywhere `values` is (..., item), and `groups` gives each item's group, from 0.
"""

from collections.abc import Hashable, Iterable
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Floats, Ints

NO_GROUP = -1


class Grouping(NamedTuple):
    """A mapping of nodes to larger units, such as tokens to words. It is the one way to sum them.

    >>> Grouping(np.array([NO_GROUP, 0, 0]), 2, empty=np.nan).sum(np.array([9.0, 1, 2])).tolist()
    [3.0, nan]
    """

    groups: Ints  # `NO_GROUP` for an item that is in none.
    size: int
    empty: float = 0.0  # The sum of a group that has no item.

    @classmethod
    def each_alone(cls, size: int) -> Self:
        return cls(np.arange(size), size)

    def sum(self, values: Any, axis: int = -1) -> Floats:
        """`values` with the groups in place of the items on that axis."""
        groups = np.where(self.groups == NO_GROUP, self.size, self.groups)
        sums = sum_by_group(np.swapaxes(values, axis, -1), groups, self.size + 1)
        sums[..., np.bincount(groups, minlength=self.size + 1) == 0] = self.empty
        return sums[..., :-1].swapaxes(axis, -1)


def sum_by_group(values: Any, groups: Ints, n_groups: int) -> Floats:
    """(..., group). A NaN makes its group's sum NaN, and a group with no item sums to 0."""
    rows = prod(values.shape[:-1])
    cells = groups if rows == 1 else (n_groups * np.arange(rows)[:, None] + groups).ravel()
    sums = np.bincount(cells, values.ravel(), rows * n_groups).astype(float, copy=False)
    return sums.reshape(*values.shape[:-1], n_groups)


def moments_by_group(values: Any, groups: Ints, n_groups: int) -> Floats:
    """(3, ..., group): the count, sum and sum of squares of the values that are not NaN.

    Moments of separate batches add up, and a mean with its confidence interval follows from them.

    >>> moments_by_group(np.array([1, 2, np.nan, 5]), np.array([0, 0, 0, 1]), 2).T.tolist()
    [[2.0, 3.0, 5.0], [1.0, 5.0, 25.0]]
    """
    numbers = np.where(known := ~np.isnan(values), values, 0)
    return np.array([sum_by_group(each, groups, n_groups) for each in (known, numbers, numbers**2)])


def mean_by_group(values: Any, groups: Ints, n_groups: int) -> Floats:
    """(..., group): the mean of the values that are not NaN, or NaN if there are none."""
    count, total, _ = moments_by_group(values, groups, n_groups)
    return np.asarray(total / np.where(count, count, np.nan))


def number_keys(keys: Iterable[Hashable], numbers: dict[Any, int]) -> Ints:
    """Each key's group. A key that is new to `numbers` is added to it, with the next number."""
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
