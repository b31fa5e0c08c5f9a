"""From the model's weights to capacities: a function for each name in `WEIGHTINGS`.

Each returns a list of networks: one, or for signed weights the positive and the negative one.
"""

import numpy as np

from attnflow.core.arrays import Floats


def attention(weights: Floats) -> list[Floats]:
    return [weights]


def gradient(weights: Floats) -> list[Floats]:
    """Each layer scaled to a sum of T, as attention has. An all-zero layer stays zero.

    >>> gradient(np.array([[[3, 1], [0, 0]], [[0, 0], [0, 0]]]))[0].tolist()
    [[[1.5, 0.5], [0.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]]]
    """
    wide = weights.astype(np.float64)
    sums = wide.sum((-1, -2), keepdims=True)
    return [wide * (wide.shape[-1] / np.where(sums > 0, sums, 1))]


def signed(helping: Floats, opposing: Floats) -> list[Floats]:
    """Both on one scale: together they sum to T a layer on average.

    >>> parts = signed(np.array([[[3]], [[0]]]), np.array([[[0]], [[1]]]))
    >>> [part.ravel().tolist() for part in parts]
    [[1.5, 0.0], [0.0, 0.5]]
    """
    sizes = np.add(helping, opposing, dtype=np.float64)
    means = sizes.sum(-1, keepdims=True).mean((-2, -3), keepdims=True)
    return [part / np.where(means > 0, means, 1) for part in (helping, opposing)]


def relevance(helping: Floats, opposing: Floats) -> list[Floats]:
    """Unscaled: relevance stays in the units of the explained score."""
    return [helping, opposing]
