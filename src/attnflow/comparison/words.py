"""Which words of two sentences belong together, and how far their values lie apart."""

from difflib import SequenceMatcher
from math import nan, sqrt

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.db.read.measured import Words


def unshuffled(words: Words) -> Words:
    """The words in their original order."""
    if words.originals is None:
        return words
    order = np.argsort(words.originals)
    return Words([words.forms[n] for n in order], None, words.values[:, order])


def aligned(a: Words, b: Words) -> tuple[list[str], Floats]:
    """The words that have a partner on the other side, and their values (side, measure, word).

    Words that replace the same number of words, as in a minimal pair, are partners too.

    >>> def of(text): return Words(text.split(), None, np.arange(len(text.split()))[None])
    >>> names, values = aligned(of("so keys are here"), of("keys is here"))
    >>> names, values[:, 0].tolist()
    (['keys', 'are → is', 'here'], [[1, 2, 3], [0, 1, 2]])
    """
    if a.forms == b.forms:
        return a.forms, np.array([a.values, b.values])
    steps = SequenceMatcher(None, a.forms, b.forms, autojunk=False).get_opcodes()
    pairs = [
        (i + n, j + n)
        for _, i, stop, j, end in steps
        if stop - i == end - j
        for n in range(end - j)
    ]
    names = [" → ".join(dict.fromkeys([a.forms[i], b.forms[j]])) for i, j in pairs]
    left, right = np.array(pairs, int).reshape(-1, 2).T
    return names, np.array([a.values[:, left], b.values[:, right]])


def distance(a: Floats, b: Floats) -> float:
    """Half the L1 distance, after scaling each side to an L1 norm of 1. It is from 0 to 1.

    >>> distance(np.array([3.0, 1, 9]), np.array([2.0, 2, np.nan]))
    0.25
    """
    known = ~np.isnan(a - b)
    a, b = a[known], b[known]
    mine, theirs = abs(a).sum(), abs(b).sum()
    return float(abs(a / mine - b / theirs).sum() / 2) if mine and theirs else nan


def correlation(a: Floats, b: Floats) -> float:
    """Pearson's correlation. NaN for under three words, or if a side is all but constant."""
    known = ~np.isnan(a - b)
    if (n := int(known.sum())) < 3:
        return nan
    a, b = a[known], b[known]
    x, y = a - a.sum() / n, b - b.sum() / n
    flat = x @ x <= 1e-10 * (a @ a) or y @ y <= 1e-10 * (b @ b)
    return nan if flat else float(x @ y / sqrt((x @ x) * (y @ y)))
