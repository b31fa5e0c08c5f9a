"""What is measured on a flow, beside the attention that it came from.

Edge arrays here are `[..., layer, query, key]`, whichever way the flow runs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints, read_only
from attnflow.flow.jit import entry, kernel
from attnflow.flow.simd.logarithm import log
from attnflow.flow.simd.rows import padded
from attnflow.flow.simd.tiles import CELLS, column_sums, load_tile, read_tile, row_sums
from attnflow.flow.simd.vectors import LANES, load_some, multiply_add, splat, store, total


class LayerMeasures(NamedTuple):
    """Of the attention or the flow in N networks. A layer with none has NaN for a ratio."""

    by_key: Floats  # (N, layer, key): the sum over the queries
    # Each is (N, layer).
    total: Floats
    special_share: Floats  # the part that has a special token as its key
    entropy: Floats  # in nats, of the layer's edges as one distribution


def measure_layers(edges: Floats, special: Bools) -> LayerMeasures:
    """`edges` is (N, layer, query, key), and `special` is (N, key) or (1, key).

    >>> found = measure_layers(np.full((1, 1, 2, 2), 3.0), np.array([[True, False]]))
    >>> [each.round(4).tolist() for each in found]
    [[[[6.0, 6.0]]], [[12.0]], [[0.5]], [[1.3863]]]
    """
    n_networks, n_layers, _, n_tokens = edges.shape
    if special.shape not in ((n_networks, n_tokens), (1, n_tokens)):
        raise ValueError(f"Flags of shape {special.shape} do not fit edges of {edges.shape}.")
    keys_first = not edges.flags.c_contiguous  # The edges are read in the order of their memory.
    matrices = read_only((edges.mT if keys_first else edges).astype(np.float64, copy=False))
    found = np.empty((n_networks, n_layers, n_tokens)), *np.empty((3, n_networks, n_layers))
    _measure(matrices, keys_first, special.astype(np.float64, order="C"), *found)
    return LayerMeasures(*found)


@entry
def _measure(
    edges: Floats,
    keys_first: bool,
    special: Floats,
    by_key: Floats,
    totals: Floats,
    special_shares: Floats,
    entropies: Floats,
) -> None:
    n_networks, n_layers, n_tokens = by_key.shape
    sums, last = np.zeros(padded(n_tokens)), np.zeros((1, CELLS))
    for n in range(n_networks):
        flags = special[n % len(special)]
        for layer in range(n_layers):
            _sum_by_key(edges[n, layer], keys_first, sums)
            whole = on_special = 0.0
            for key in range(n_tokens):
                by_key[n, layer, key] = sums[key]
                whole += sums[key]
                on_special += sums[key] * flags[key]
            totals[n, layer], special_shares[n, layer] = whole, on_special / whole
            entropies[n, layer] = _entropy(edges[n, layer], whole, last)


@kernel
def _sum_by_key(matrix: Floats, keys_first: bool, sums: Floats) -> None:
    n_tokens = len(matrix)
    for keys in range(0, n_tokens, LANES):
        if keys_first:
            tile = read_tile(matrix, keys, 0)
            for queries in range(LANES, n_tokens, LANES):
                tile += read_tile(matrix, keys, queries)
            store(sums, keys, row_sums(tile))
        else:
            lanes = splat(0.0)
            for query in range(n_tokens):
                lanes += load_some(matrix, query * n_tokens + keys, n_tokens - keys)
            store(sums, keys, lanes)


@kernel
def _entropy(matrix: Floats, whole: float, last: Floats) -> float:
    """`last` is work space, for the edges that follow the matrix's whole tiles."""
    n_whole, n_left = divmod(matrix.size, CELLS)
    for start in range(0, n_left, LANES):
        store(last, start, load_some(matrix, n_whole * CELLS + start, n_left - start))
    scale = 1 / whole
    parts = load_tile(last, 0) * scale
    terms = parts * log(parts)
    for index in range(n_whole):
        parts = load_tile(matrix, index) * scale
        terms = multiply_add(parts, log(parts), terms)
    return float(0.0 - total(column_sums(terms)))


def shares(values: Floats, axis: int = -1) -> Floats:
    """Each value's share of the sum along `axis`, such as a level's nodes; NaN if that is 0."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values / values.sum(axis, keepdims=True))


def strongest_edges(
    attention: Floats, flow: Floats, most: int | None
) -> Iterator[tuple[Ints, Floats]]:
    """The `series.EDGES` of each (query, key) matrix, or of its `most` edges with most flow. Yields
    groups with equally many edges: the matrices' indices, and (matrix, column, edge).

    A pair with no attention is no edge. Ties go to the earlier query, then the earlier key.
    """
    length = attention.shape[-1]
    weights, flows = (each.reshape(-1, length**2) for each in (attention, flow))
    kept = weights != 0
    if most is not None and most < length**2:
        weaker = np.argsort(np.where(kept, -flows, np.inf), kind="stable")[:, most:]
        np.put_along_axis(kept, weaker, False, -1)
    counts = kept.sum(-1)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        pairs = np.nonzero(kept[rows])[1].reshape(-1, count)
        columns = *divmod(pairs, length), weights[rows[:, None], pairs], flows[rows[:, None], pairs]
        yield rows, np.stack(columns, 1, dtype=np.float32, casting="unsafe")
