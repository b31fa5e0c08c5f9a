"""The flows of attention heads: from `attention[..., layer, query, key]` to every measure."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.records import Encoding
from attnflow.core.settings import Settings
from attnflow.flow import weightings
from attnflow.flow.dinic import try_dinic
from attnflow.flow.joint import LayerHeads, share_out
from attnflow.flow.measures import entropy, special_share
from attnflow.flow.network import adjust, by_level, orient
from attnflow.flow.solve import UNPROVED, Flow, try_max_flow


@dataclass(frozen=True, eq=False)
class HeadFlows:
    """A stack of networks of one length: many sentences of a head, or many heads of a sentence."""

    attention: Floats
    """(N, L, query, key): the capacities, after any drop and residual."""
    flow: Flow
    encodings: Encoding
    keys_first: bool
    opposing: "HeadFlows | None" = None
    """With signed weights, these are the positive ones' flows, and those the negative ones'."""
    layer_heads: LayerHeads | None = None
    """In a joint network, each real head's part: (N, L, head)."""

    @property
    def edge_flows(self) -> Floats:
        """(N, L, query, key)"""
        return orient(self.flow.edges, self.keys_first)

    @cached_property
    def received(self) -> Floats:
        """(N, L, key): the attention that each key receives."""
        return np.asarray(np.einsum("nlqk->nlk", self.attention))

    @property
    def node_attention(self) -> Floats:
        """(N, L + 1, T): `received` by level, NaN on the level that holds no keys."""
        return by_level(self.received, self.keys_first)

    # The layer measures, each (N, L).

    def cut_share(self) -> Floats:
        return self.flow.cut_shares

    def flow_entropy(self) -> Floats:
        return entropy(self.flow.edges)

    def attention_entropy(self) -> Floats:
        return entropy(self.attention)

    def flow_special_share(self) -> Floats:
        keys = self.flow.nodes[:, :-1] if self.keys_first else self.flow.nodes[:, 1:]
        return special_share(keys, self.encodings["special"])

    def attention_special_share(self) -> Floats:
        return special_share(self.received, self.encodings["special"])

    def attention_total(self) -> Floats:
        return np.asarray(self.received.sum(-1))

    def failures(self) -> dict[int, str]:
        """Why each network that has no flow has none."""
        invalid = "the model's attention is NaN, infinite or negative"
        opposing = self.opposing.failures() if self.opposing else {}
        return opposing | {
            int(n): UNPROVED
            if (self.attention[n] >= 0).all() and np.isfinite(self.attention[n]).all()
            else invalid
            for n in np.flatnonzero(np.isnan(self.flow.value))
        }


def solve_heads(weights: Floats, encodings: Encoding, settings: Settings, maths: int) -> HeadFlows:
    """Solve `weights` (N, L, query, key), for `encodings` of shape (N, T) or (1, T).

    A joint network's are (N, head, L, query, key).
    """
    rescale = settings.drop != "none" and maths > 1
    with np.errstate(invalid="ignore"):  # NaN attention fails its network.
        signed = settings.weighting.signed
        sides = [np.maximum(weights, 0), np.maximum(-weights, 0)] if signed else [weights]
        merged = [side.mean(1, np.float64) for side in sides] if settings.joint else sides
        networks = getattr(weightings, settings.weights)(*merged)
        helping, *opposing = (_solve(each, encodings, settings, rescale) for each in networks)
        if settings.joint:
            residuals = settings.residual * encodings["kept"]
            shared = share_out(
                sides[0], helping.attention, residuals, helping.flow, settings.keys_first
            )
            helping = replace(helping, layer_heads=shared)
    return replace(helping, opposing=opposing[0]) if opposing else helping


def _solve(attention: Floats, encodings: Encoding, settings: Settings, rescale: bool) -> HeadFlows:
    weights = adjust(attention, encodings["kept"], settings.residual, settings.keys_first, rescale)
    solver = try_dinic if settings.solver == "dinic" else try_max_flow
    flow = solver(orient(weights, settings.keys_first), encodings["target"])
    return HeadFlows(weights, flow, encodings, settings.keys_first)
