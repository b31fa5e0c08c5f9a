"""`--heads joint`: one network, in which the heads of a layer are parallel edges.

The closest flow uses the same fraction of each parallel edge's capacity. So the solver gets the
summed edges, and each edge's flow is then divided among the heads in proportion to capacity.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.flow.network import orient
from attnflow.flow.solve import Flow


class LayerHeads(NamedTuple):
    """Each field is (..., layer, head). The residual connection is not counted in any head."""

    attention: Floats
    """The capacity of the head's edges."""
    flow: Floats
    """The flow on the head's edges."""
    cut_share: Floats
    """The head's fraction of the minimum cut's capacity; NaN if the maximum flow is 0."""


def split_among_heads(
    parts: Floats, packed: bool, capacities: Floats, attended: Floats, flow: Flow, keys_first: bool
) -> LayerHeads:
    """Divide each edge's capacity, flow and cut among the heads, in proportion to `parts`.

    `parts` (network, head, layer, ...) are the heads' weights: only lower triangles if `packed`.
    `capacities` (network, layer, query, key) include the residual; `attended` excludes it.
    """
    (n_networks, n_heads, n_layers), n_tokens = parts.shape[:3], capacities.shape[-1]
    pairs: Bools = np.tri(n_tokens, dtype=np.bool_) | (not packed)
    shared = np.empty((3, n_networks, n_layers, n_heads))
    for layer in range(n_layers):
        whole, own = capacities[:, layer], attended[:, layer]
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
