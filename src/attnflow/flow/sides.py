"""The capacities of an encoder-decoder's network; `core/network/sides.py` has its layers."""

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.sides import Sides
from attnflow.flow.network import add_residuals, adjust

# Cross-attention has no edge by which a token keeps its own state. With no residual there, nothing
# but the last layer would reach the answer.
_LEAST_CROSSING_RESIDUAL = 0.5
# A token that is no query in a layer crosses it on a bypass edge, of this many times the last
# layer's total capacity: never a part of the cut, and hardly a drag on the flow.
_BYPASS_FACTOR = 10


def mix_with_residual(
    edges: Floats, kept: Bools, residual: float, sides: Sides, rescale: bool
) -> tuple[Floats, Floats]:
    """Like `adjust`, but returns the residual (network, layer, token) apart from the edges."""
    shares = np.maximum(residual, _LEAST_CROSSING_RESIDUAL * sides.crossing)[:, None]
    return adjust(edges, kept, 0, True, rescale) * (1 - shares[..., None]), shares * kept[:, None]


def add_bypass_edges(
    edges: Floats, kept: Bools, residuals: Floats, idle: Bools
) -> tuple[Floats, Floats]:
    """The capacities, and the residuals' part of them, with a bypass for each `idle` token."""
    last = edges[:, -1].sum((1, 2)) + (residuals * ~idle)[:, -1].sum(-1)
    residuals = np.where(idle, _BYPASS_FACTOR * last[:, None, None], residuals) * kept[:, None]
    return add_residuals(edges, kept, residuals), residuals


def with_bypass_weight(edges: Floats, idle: Bools | None, weight: float) -> Floats:
    """A copy of `edges` (network, layer, T, T), with each bypass edge set to `weight`."""
    if idle is None:
        return edges
    copy = edges.copy()
    np.copyto(np.einsum("nlii->nli", copy), weight, where=idle)
    return copy
