"""What is measured on a flow, beside the attention that it came from.

Edge arrays here are `[..., layer, query, key]`, whichever way the flow runs.
"""

import numpy as np

from attnflow.arrays import Bools, Floats


def entropy(edges: Floats) -> Floats:
    """The entropy in nats of each layer's edges, as one distribution; NaN if all are zero.

    >>> round(float(entropy(np.full((2, 2), 3.0))), 4)
    1.3863
    """
    flat = edges.reshape(*edges.shape[:-2], -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = (flat / flat.sum(-1, keepdims=True)).astype(np.float32)
    terms = np.log(np.maximum(shares, np.finfo(np.float32).tiny)) * shares
    return np.asarray(0.0 - terms.sum(-1))


def shares(nodes: Floats) -> Floats:
    """Each node's part of its level's sum; NaN if that is zero."""
    with np.errstate(invalid="ignore"):
        return np.asarray(nodes / nodes.sum(-1, keepdims=True))


def special_share(keyed: Floats, special: Bools) -> Floats:
    """The part of each layer's `[..., layer, key]` whose key is special; NaN if all are zero."""
    with np.errstate(invalid="ignore"):
        return np.asarray((keyed * special[..., None, :]).sum(-1) / keyed.sum(-1))


def strongest_edges(attention: Floats, flow: Floats, most: int | None) -> Floats:
    """Rows of query, key, attention and flow: a layer's edges, or the `most` with most flow.

    A pair with no attention is no edge. Ties go to the earlier query, then the earlier key.
    """
    queries, keys = np.nonzero(attention)
    if most is not None:
        chosen = np.sort(np.argsort(-flow[queries, keys], kind="stable")[:most])
        queries, keys = queries[chosen], keys[chosen]
    return np.array([queries, keys, attention[queries, keys], flow[queries, keys]], np.float32)
