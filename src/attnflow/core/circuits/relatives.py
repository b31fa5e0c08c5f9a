"""Sentences that are too alike to count twice, or for one to test what the other has found.

Each sentence has two keys: a random number for its text, and one for its counterfactual.
"""

from collections.abc import Sequence

import numpy as np

from attnflow.core.arrays import Bools, Ints

Keys = tuple[int, int]


def families_of(keys: Sequence[Keys]) -> Ints:
    """A number for each sentence, which it shares with those that have the same text, and those
    that have its two texts the other way round. The numbers are in the order of the least keys.

    >>> families_of([(50, 10), (50, 99), (10, 50), (20, 50), (60, 61)]).tolist()
    [0, 0, 0, 1, 2]
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    texts, pairs = np.unique([text for text, _ in keys]), set(keys)
    mirrored = np.array([pair for pair in pairs if pair[::-1] in pairs], int).reshape(-1, 2)
    ends = np.searchsorted(texts, mirrored)
    links = coo_array((np.ones(len(ends)), ends.T), (len(texts), len(texts)))
    _, by_text = connected_components(links, directed=False)
    return np.asarray(by_text[np.searchsorted(texts, [text for text, _ in keys])])


def held_out(families: Ints) -> Bools:
    """Half of the families."""
    return np.asarray(families >= (families.max() + 1) // 2)
