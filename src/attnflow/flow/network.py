"""From attention to a network's capacities."""

import math

import numpy as np

from attnflow.core.arrays import Bools, Floats, read_only
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.rows import load_column, padded, row_sum
from attnflow.flow.simd.vectors import LANES, load, load_some, splat, store, total


def adjust(
    attention: Floats,
    kept: Bools,
    residual: float,
    keys_first: bool,
    rescale: bool = False,
    packed: bool = False,
) -> Floats:
    """Drop tokens and add the residual to `attention` (N, layer, query, key), in float64.

    `kept` is (N, T) or (1, T). A dropped token keeps its position and loses all its edges, and the
    rows are then scaled to a sum of 1; with `rescale`, also if no token is dropped. `keys_first`
    (edges run from key to query) sets the memory order, so that `orient(result)` is contiguous.
    `packed` attention is (N, layer, pair), and holds only the lower triangles.

    >>> attention = np.array([[[[0.5, 0.25, 0.25]] * 3]])
    >>> adjust(attention, np.array([[False, True, True]]), 0.5, keys_first=True).tolist()
    [[[[0.0, 0.0, 0.0], [0.0, 0.75, 0.25], [0.0, 0.25, 0.75]]]]
    """
    stack, n_tokens = attention.shape[:2], kept.shape[-1]
    pairs = read_only(attention).reshape(*stack, -1)
    if pairs.shape[-1] != (n_tokens * (n_tokens + 1) // 2 if packed else n_tokens**2):
        raise ValueError(f"Attention of shape {attention.shape} does not fit {n_tokens} tokens.")
    size = math.prod(stack) * n_tokens**2
    weights = np.empty(size + LANES)  # The last row's last vector may reach past its end.
    factors = np.zeros((len(attention), n_tokens + LANES))
    factors[:, :n_tokens] = kept
    _adjust(pairs, packed, factors, float(residual), keys_first, rescale, weights)
    return orient(weights[:size].reshape(*stack, n_tokens, n_tokens), keys_first)


def add_residuals(edges: Floats, kept: Bools, residuals: Floats) -> Floats:
    """Like `adjust`, for relevance, which is never rescaled. `residuals` is (N, layer, T).

    >>> add_residuals(np.ones((1, 1, 2, 2)), np.array([[False, True]]), np.array([[[0, 3.0]]]))
    array([[[[0., 0.],
             [0., 4.]]]])
    """
    pairs = kept[:, None, :, None] & kept[:, None, None]
    transposed = np.multiply(edges.mT, pairs, dtype=np.float64, order="C")
    np.einsum("nlii->nli", transposed)[...] += residuals
    return transposed.mT


@entry
def _adjust(
    attention: Floats,
    triangular: bool,
    kept: Floats,
    residual: float,
    transpose: bool,
    rescale: bool,
    out: Floats,
) -> None:
    n_tokens, width = kept.shape[1] - LANES, padded(kept.shape[1])
    rows, scales, start = np.zeros((width, width)), np.zeros(width), 0
    for n in range(len(attention)):
        flags = kept[n]
        rescales = rescale or row_sum(flags[:n_tokens]) < n_tokens
        for layer in range(attention.shape[1]):
            pairs = attention[n, layer]
            for i in range(n_tokens):
                first, n_keys = (
                    (i * (i + 1) // 2, i + 1) if triangular else (i * n_tokens, n_tokens)
                )
                weight = _copy_row(pairs, first, n_keys, flags, rows, i * width)
                # Two cuts often differ by one whole row each, and so tie. Unless rows sum to 1
                # exactly, float32's rounding would choose between them, differently on each device.
                scaled = weight > 1e-300 and (rescales or abs(weight - 1) < 1e-5)
                scales[i] = flags[i] * (1 - residual) / (weight if scaled else 1.0)
            _write_layer(rows, scales, n_tokens, transpose, out, start)
            for i in range(n_tokens if residual else 0):
                out[start + i * n_tokens + i] += residual * flags[i]
            start += n_tokens**2


@kernel
def _copy_row(pairs: Floats, first: int, count: int, kept: Floats, out: Floats, at: int) -> float:
    """Copy the weights of a row's kept keys, and return their sum."""
    whole = splat(0.0)
    for j in range(0, count, LANES):
        weights = load_some(pairs, first + j, count - j) * load(kept, j)
        store(out, at + j, weights)
        whole += weights
    return float(total(whole))


@kernel
def _write_layer(
    rows: Floats, scales: Floats, n_tokens: int, transpose: bool, out: Floats, start: int
) -> None:
    """Write the scaled rows with no padding. What a vector writes past a row's end is then
    overwritten by the next row.
    """
    for i in range(n_tokens):
        for j in range(0, n_tokens, LANES):
            if transpose:
                weights = load_column(rows, j, i) * load(scales, j)
            else:
                weights = load(rows, i * len(rows) + j) * scales[i]
            store(out, start + i * n_tokens + j, weights)


def orient(edges: Floats, keys_first: bool) -> Floats:
    """Turn `[query, key]` into the solver's `[from, to]`, or back."""
    return edges.swapaxes(-1, -2) if keys_first else edges


def by_level(keyed: Floats, keys_first: bool) -> Floats:
    """Move `[..., layer, key]` to the keys' levels. The level that holds no keys is NaN."""
    levels = np.full((*keyed.shape[:-2], keyed.shape[-2] + 1, keyed.shape[-1]), np.nan)
    levels[..., slice(-1) if keys_first else slice(1, None), :] = keyed
    return levels
