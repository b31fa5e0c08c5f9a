"""From the model's weights to capacities: a function for each record in `core/weightings.py`.

Each gives the network that is stored, and then any second one that opposes it.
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


def signed(weights: Floats) -> list[Floats]:
    """The positive and the negative weights, on one scale: their sizes sum to T a layer on average.

    >>> [part.ravel().tolist() for part in signed(np.array([[[3]], [[-1]]]))]
    [[1.5, 0.0], [0.0, 0.5]]
    """
    wide = weights.astype(np.float64)
    means = abs(wide).sum(-1, keepdims=True).mean((-2, -3), keepdims=True)
    wide /= np.where(means > 0, means, 1)
    return [np.maximum(wide, 0), np.maximum(-wide, 0)]
