"""What is measured on a flow, beside the attention that it came from.

Edge arrays here are `[..., layer, query, key]`, whichever way the flow runs.
"""

from collections.abc import Iterator

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints, read_only
from attnflow.flow.jit import entry
from attnflow.flow.simd.logarithm import log
from attnflow.flow.simd.tiles import CELLS, by_row, column_sums, load_tile
from attnflow.flow.simd.vectors import LANES, load, load_some, splat, store, total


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
    size = layers.shape[1]
    padded = np.zeros((-(-size // CELLS), CELLS))
    for n in range(len(layers)):
        sums, terms = splat(0.0), by_row(0.0)
        for start in range(0, size, LANES):
            store(padded, start, load_some(layers[n], start, size - start))
            sums += load(padded, start)
        scale = 1 / total(sums)
        for index in range(len(padded)):
            parts = load_tile(padded, index) * scale
            terms += parts * log(parts)
        out[n] = 0.0 - total(column_sums(terms))


def shares(values: Floats, axis: int = -1) -> Floats:
    """Each value's share of the sum along `axis`, such as a level's nodes; NaN if that is 0."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values / values.sum(axis, keepdims=True))


def special_share(keyed: Floats, special: Bools) -> Floats:
    """From (..., layer, key) to the share of special keys (..., layer); NaN if all are 0."""
    with np.errstate(invalid="ignore"):
        return np.asarray((keyed * special[..., None, :]).sum(-1) / keyed.sum(-1))


def strongest_edges(
    attention: Floats, flow: Floats, most: int | None
) -> Iterator[tuple[Ints, Floats]]:
    """The `EDGE_SERIES` of each (query, key) matrix, or of its `most` edges with most flow. Yields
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
