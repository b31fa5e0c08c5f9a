"""From attention to a network's capacities."""

from typing import Any

import numpy as np

from attnflow.arrays import Bools, Floats


def scale_layers(weights: Floats) -> Floats:
    """Scale each layer to a sum of T, as attention has. An all-zero layer stays zero.

    >>> scale_layers(np.array([[[3, 1], [0, 0]], [[0, 0], [0, 0]]])).tolist()
    [[[1.5, 0.5], [0.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]]]
    """
    wide = weights.astype(np.float64)
    sums = wide.sum((-1, -2), keepdims=True)
    return np.asarray(wide * (wide.shape[-1] / np.where(sums > 0, sums, 1)))


def split_signs(weights: Floats) -> tuple[Floats, Floats]:
    """The positive and the negative weights, on one scale: their sizes sum to T a layer on average.

    >>> [part.ravel().tolist() for part in split_signs(np.array([[[3]], [[-1]]]))]
    [[1.5, 0.0], [0.0, 0.5]]
    """
    wide = weights.astype(np.float64)
    means = abs(wide).sum(-1, keepdims=True).mean((-2, -3), keepdims=True)
    wide /= np.where(means > 0, means, 1)
    return np.maximum(wide, 0), np.maximum(-wide, 0)


def adjust(attention: Floats, kept: Bools, residual: float) -> Floats:
    """Drop tokens and add the residual to `attention[..., layer, query, key]`, in float64.

    `kept` is (..., T). A dropped token keeps its position and loses all its edges.

    >>> attention = np.array([[[0.5, 0.25, 0.25]] * 3])
    >>> adjust(attention, np.array([False, True, True]), residual=0.5).tolist()
    [[[0.0, 0.0, 0.0], [0.0, 0.75, 0.25], [0.0, 0.25, 0.75]]]
    """
    weights = attention.astype(np.float64)
    # A sentence that drops nothing must come out the same whatever shares its batch.
    drops = np.expand_dims(~kept.all(-1), (-1, -2, -3))
    if drops.any():
        weights *= kept[..., None, :, None] & kept[..., None, None, :]
    sums = weights.sum(-1, keepdims=True)
    # Two cuts often differ by one whole row each, and so tie. Unless rows sum to 1 exactly,
    # float32's rounding would choose between them, and differently on each device.
    weights /= np.where((sums > 0) & (drops | (abs(sums - 1) < 1e-5)), sums, 1)
    if residual:
        weights *= 1 - residual
        diagonal = np.arange(weights.shape[-1])
        weights[..., diagonal, diagonal] += residual * kept[..., None, :]
    return weights


def orient(edges: Floats, keys_first: bool) -> Floats:
    """Turn `[query, key]` into `[tail, head]`, or back."""
    return edges.swapaxes(-1, -2) if keys_first else edges


def by_level(keyed: Floats, keys_first: bool) -> Floats:
    """Move `[..., layer, key]` to the keys' levels. The level that holds no keys is NaN."""
    padding: Any = [(0, 0)] * (keyed.ndim - 2) + [(0, 1) if keys_first else (1, 0), (0, 0)]
    return np.pad(keyed, padding, constant_values=np.nan)
