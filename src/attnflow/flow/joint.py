"""Real heads, as the parallel edges of one network.

The closest flow fills parallel edges to the same degree. So the network of their sums is solved,
and each head takes its part of every edge.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.flow.network import orient
from attnflow.flow.solve import Flow


class LayerHeads(NamedTuple):
    """Each is (..., layer, real head). A residual belongs to no head."""

    attention: Floats
    """The capacity of the head's edges."""
    flow: Floats
    """The flow on them."""
    cut_share: Floats
    """Their part of the minimum cut; NaN at zero flow."""


def share_out(
    parts: Floats, capacities: Floats, residuals: Floats, flow: Flow, keys_first: bool
) -> LayerHeads:
    """`parts` (N, head, L, ...) weigh each head's edges, as matrices or as a block of a `Layout`.

    `capacities` (N, L, query, key) are the solved network's, with `residuals` (N, L, T) added.
    """
    (n_networks, n_heads, n_layers), n_tokens = parts.shape[:3], capacities.shape[-1]
    pairs: Bools = np.tri(n_tokens, dtype=np.bool_) | (parts[0, 0, 0].size == n_tokens**2)
    shared = np.empty((3, n_networks, n_layers, n_heads))
    for layer in range(n_layers):
        whole = capacities[:, layer]
        own = np.maximum(whole - residuals[:, layer, None] * np.eye(n_tokens), 0)
        fill = _ratio(orient(flow.edges[:, layer], keys_first), whole)
        leaving = flow.source_side[:, layer, :, None] & ~flow.source_side[:, layer + 1, None]
        cut = np.where(leaving.mT if keys_first else leaving, own, 0)
        amounts = np.stack([own, own * fill, cut])[..., pairs]
        given = parts[:, :, layer].reshape(n_networks, n_heads, -1)
        weights = _ratio(given, given.sum(1, np.float64, keepdims=True))
        shared[:, :, layer] = np.einsum("snp,nhp->snh", amounts, weights)
    attention, carried, cut = shared
    return LayerHeads(attention, carried, cut / flow.cut.sum(-1)[:, None, None])


def _ratio(part: Floats, whole: Floats) -> Floats:
    return np.asarray(np.divide(part, whole, out=np.zeros(part.shape), where=whole > 0))
