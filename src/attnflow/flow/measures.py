"""What is measured on a flow, beside the attention that it came from.

Edge arrays here are `[..., layer, query, key]`, whichever way the flow runs.
"""

from collections.abc import Iterator

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints, read_only
from attnflow.flow.jit import entry
from attnflow.flow.simd.logarithm import log
from attnflow.flow.simd.tiles import CELLS, column_sums, load_tile
from attnflow.flow.simd.vectors import LANES, load_some, multiply_add, store, total


def entropy(edges: Floats) -> Floats:
    """The entropy in nats of each layer's edges, as one distribution; NaN if all are zero.

    >>> round(float(entropy(np.full((2, 2), 3.0))), 4)
    1.3863
    """
    if not edges.flags.c_contiguous:  # The order of a layer's edges makes no difference.
        edges = edges.mT
    flat = read_only(edges.astype(np.float64, copy=False)).reshape(-1, edges.shape[-1] ** 2)
    entropies = np.empty(len(flat))
    _entropies(flat, entropies)
    return entropies.reshape(edges.shape[:-2])


@entry
def _entropies(layers: Floats, out: Floats) -> None:
    n_whole, n_left = divmod(layers.shape[1], CELLS)
    last = np.zeros((1, CELLS))  # A layer's edges after its whole tiles.
    for n in range(len(layers)):
        edges = layers[n]
        for start in range(0, n_left, LANES):
            store(last, start, load_some(edges, n_whole * CELLS + start, n_left - start))
        sums = load_tile(last, 0)
        for index in range(n_whole):
            sums += load_tile(edges, index)
        scale = 1 / total(column_sums(sums))
        parts = load_tile(last, 0) * scale
        terms = parts * log(parts)
        for index in range(n_whole):
            parts = load_tile(edges, index) * scale
            terms = multiply_add(parts, log(parts), terms)
        out[n] = 0.0 - total(column_sums(terms))


def row_totals(values: Floats) -> Floats:
    """`values.sum(-1)`, which is several times as slow on short rows."""
    return np.asarray(np.einsum("...k->...", values))


def shares(values: Floats, axis: int = -1) -> Floats:
    """Each value's share of the sum along `axis`, such as a level's nodes; NaN if that is 0."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values / values.sum(axis, keepdims=True))


def special_share(keyed: Floats, special: Bools) -> Floats:
    """From (..., layer, key) to the share of special keys (..., layer); NaN if all are 0."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.einsum("...lk,...k->...l", keyed, special * 1.0) / row_totals(keyed))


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
