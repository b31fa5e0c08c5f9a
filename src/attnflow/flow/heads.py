"""The flows of attention heads: from `attention[..., layer, query, key]` to every measure."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.sides import Sides
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding
from attnflow.flow import weightings
from attnflow.flow.dinic import try_dinic
from attnflow.flow.joint import LayerHeads, share_out
from attnflow.flow.measures import entropy, special_share
from attnflow.flow.network import add_residuals, adjust, by_level, orient
from attnflow.flow.sides import mix_with_residual, with_ample_edges, with_idle_edges
from attnflow.flow.solve import UNPROVED, Flow, try_max_flow

_LEAST_SHARE = 1e-6  # A flow is proved to this part of its value.


@dataclass(frozen=True, eq=False)
class HeadFlows:
    """A stack of networks of one length: many sentences of a head, or many heads of a sentence."""

    attention: Floats
    """(N, L, query, key): the capacities, after any drop and residual."""
    flow: Flow
    encodings: Encoding
    keys_first: bool
    residuals: Floats
    """(N, L, T): the residual's part of the capacity from each position to itself."""
    opposing: "HeadFlows | None" = None
    """With signed weights, these are the positive ones' flows, and those the negative ones'."""
    layer_heads: LayerHeads | None = None
    """In a joint network, each real head's part: (N, L, head)."""
    idle: Bools | None = None
    """(N, L, T), in an encoder-decoder: where the residual is an ample edge."""

    @property
    def real_attention(self) -> Floats:
        """`attention` without any ample edges, which no measure counts."""
        return with_idle_edges(self.attention, self.idle, 0)

    @property
    def real_flows(self) -> Floats:
        """Likewise, `edge_flows`. Where the flow bypasses a layer on ample edges, what is left
        there is the solver's rounding error, and counts as 0.
        """
        flows = with_idle_edges(self.edge_flows, self.idle, 0)
        if self.idle is not None:
            flows[flows.sum((2, 3)) < _LEAST_SHARE * self.flow.value[:, None]] = 0
        return flows

    @property
    def edge_flows(self) -> Floats:
        """(N, L, query, key)"""
        return orient(self.flow.edges, self.keys_first)

    def attended_capacities(self) -> Floats:
        """(N, L, query, key): `attention`, less the residual's part."""
        return np.maximum(
            self.attention - self.residuals[..., None] * np.eye(self.residuals.shape[-1]), 0
        )

    def attended_flows(self, layers: slice = slice(None)) -> Floats:
        """(N, L, query, key): `edge_flows`, less the residual's part."""
        flows = self.edge_flows[:, layers].copy()
        whole = np.einsum("nlii->nli", self.attention[:, layers])
        own = np.maximum(whole - self.residuals[:, layers], 0)
        np.einsum("nlii->nli", flows)[...] *= own / np.where(whole > 0, whole, 1)
        return flows

    @cached_property
    def received(self) -> Floats:
        """(N, L, key): the attention that each key receives."""
        return np.asarray(np.einsum("nlqk->nlk", self.real_attention))

    @property
    def node_attention(self) -> Floats:
        """(N, L + 1, T): `received` by level, NaN on the level that holds no keys."""
        return by_level(self.received, self.keys_first)

    # The layer measures, each (N, L).

    def cut_share(self) -> Floats:
        return self.flow.cut_shares

    def flow_entropy(self) -> Floats:
        return entropy(self.real_flows)

    def attention_entropy(self) -> Floats:
        return entropy(self.real_attention)

    def flow_special_share(self) -> Floats:
        keys = self.flow.nodes[:, :-1] if self.keys_first else self.flow.nodes[:, 1:]
        if self.idle is not None:
            keys = self.real_flows.sum(-2)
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


def solve_heads(
    weights: Floats,
    encodings: Encoding,
    settings: Settings,
    maths: int,
    residuals: Floats | None = None,
    *,
    drained: bool = True,
) -> HeadFlows:
    """Solve `weights` (N, L, query, key), for `encodings` of shape (N, T) or (1, T).

    A joint network's are (N, head, L, query, key). Conserved ones bring `residuals` (N, L, T).
    Unless the targets are `drained`, nothing flows, which is quick.
    """
    signs = (1, -1) if settings.weighting.signed else (1,)
    solver = try_dinic if settings.solver == "dinic" else try_max_flow
    with np.errstate(invalid="ignore"):  # NaN attention fails its network.
        sides = [np.maximum(sign * weights, 0) for sign in signs] if signs[1:] else [weights]
        merged = [merge_heads(side, settings, np.float64) for side in sides]
        networks = []
        scaled = getattr(weightings, settings.weights)(*merged)
        for sign, edges in zip(signs, scaled, strict=True):
            own = None if residuals is None else np.maximum(sign * residuals, 0)
            capacities, own, idle = _capacities(edges, own, encodings, settings, maths)
            flow = solver(orient(capacities, settings.keys_first), encodings["target"] & drained)
            own = np.broadcast_to(own, capacities.shape[:3])
            networks.append(
                HeadFlows(capacities, flow, encodings, settings.keys_first, own, idle=idle)
            )
        helping, *opposing = networks
        if settings.joint:
            shared = share_out(
                sides[0], helping.attention, helping.residuals, helping.flow, settings.keys_first
            )
            helping = replace(helping, layer_heads=shared)
    return replace(helping, opposing=opposing[0]) if opposing else helping


def merge_heads(weights: Floats, settings: Settings, dtype: Any = None) -> Floats:
    """A joint network's real heads as one. Other weights stay as they are."""
    merge = np.sum if settings.weighting.conserved else np.mean
    return np.asarray(merge(weights, 1, dtype)) if settings.joint else weights


def _capacities(
    edges: Floats, own: Floats | None, encodings: Encoding, settings: Settings, maths: int
) -> tuple[Floats, Floats, Bools | None]:
    """With the residuals among them, and where those are ample. Conserved edges bring `own`."""
    kept, residual, rescale = encodings["kept"], settings.residual, settings.drop != "none"
    if settings.encoder_layers:
        sides = Sides.of(edges.shape[1], settings.encoder_layers)
        if own is None:
            edges, own = mix_with_residual(edges, kept, residual, sides, rescale)
        idle = sides.idle(encodings["decoded"])
        return *with_ample_edges(edges, kept, own, idle), idle
    if own is None:
        capacities = adjust(edges, kept, residual, settings.keys_first, rescale and maths > 1)
        return capacities, residual * kept[:, None], None
    return add_residuals(edges, kept, own := own * kept[:, None]), own, None
