"""From each input token to each position of the last level (Abnar and Zuidema 2020)."""

from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from attnflow.core.arrays import Floats
from attnflow.flow.scores.game import checked, solo


def pair_flows(capacities: ArrayLike, targets: ArrayLike | None = None) -> Floats:
    """(..., T, T): the maximum flow from input `i` alone to position `j` alone, not normalised.

    With the mask `targets`, only those positions are solved, and the other columns are 0.

    >>> pair_flows([[[3, 1], [1, 0]], [[1, 1], [0, 2]]]).tolist()
    [[1.0, 2.0], [1.0, 1.0]]
    """
    networks, ends, stack = checked(capacities, targets)
    n_tokens = networks.shape[-1]
    flows = np.zeros((len(networks), n_tokens, n_tokens))
    for j in np.flatnonzero(ends.any(0)):
        flows[ends[:, j], :, j] = solo(networks[ends[:, j]], np.arange(n_tokens) == j)
    return flows.reshape(*stack, n_tokens, n_tokens)


def rollout(capacities: Floats) -> Floats:
    """(..., T, T): the product of the layers, from input `i` to position `j`.

    >>> rollout(np.array([[[3, 1], [1, 0]], [[1, 1], [0, 2]]])).tolist()
    [[3, 5], [1, 1]]
    """
    return np.asarray(reduce(np.matmul, np.moveaxis(capacities, -3, 0)))
