"""Builds and solves the flow networks of attention heads, and computes their measures."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding
from attnflow.flow import weightings
from attnflow.flow.dinic import try_dinic
from attnflow.flow.joint import LayerHeads, split_among_heads
from attnflow.flow.measures import LayerMeasures, measure_layers
from attnflow.flow.network import by_level, orient
from attnflow.flow.routes import Route, routes_from, strongest_routes
from attnflow.flow.sides import with_bypass_weight
from attnflow.flow.solve import UNPROVED, Flow, try_max_flow
from attnflow.flow.weights import Block

_LEAST_SHARE = 1e-6  # The solver verifies a flow to this fraction of its value.


@dataclass(frozen=True, eq=False)
class HeadFlows:
    """N solved networks of T tokens and L layers, one for each sentence or for each head."""

    attention: Floats
    """(N, L, query, key): the edge capacities, with `--drop` and `--residual` applied."""
    flow: Flow
    encodings: Encoding
    keys_first: bool
    residuals: Floats
    """(N, L, T): the residual connection's part of each position's edge to itself."""
    opposing: "HeadFlows | None" = None
    """With signed weights, the network of the negative weights; `self` is the positive one."""
    layer_heads: LayerHeads | None = None
    """(N, L, head), under `--heads joint`: each head's part of the capacity, flow and cut."""
    idle: Bools | None = None
    """(N, L, T), in an encoder-decoder: the tokens that bypass a layer (see `flow/sides.py`)."""
    head_relevance: Floats | None = None
    """(N, L, head, key), in a joint network of relevance: each head's signed edges from a key."""

    @property
    def attention_without_bypass(self) -> Floats:
        """`attention` without an encoder-decoder's bypass edges, which no measure counts."""
        return with_bypass_weight(self.attention, self.idle, 0)

    @property
    def flows_without_bypass(self) -> Floats:
        """`edge_flows` without the bypass edges. Where all the flow bypasses a layer, what is left
        there is the solver's rounding error, and counts as 0.
        """
        flows = with_bypass_weight(self.edge_flows, self.idle, 0)
        if self.idle is not None:
            flows[flows.sum((2, 3)) < _LEAST_SHARE * self.flow.value[:, None]] = 0
        return flows

    @property
    def edge_flows(self) -> Floats:
        """(N, L, query, key)"""
        return orient(self.flow.edges, self.keys_first)

    def attended_capacities(self) -> Floats:
        """(N, L, query, key): `attention`, minus the capacity of the residual connections."""
        capacities = self.attention.copy()
        own = np.einsum("nlii->nli", capacities)
        np.maximum(own - self.residuals, 0, out=own)
        return capacities

    def attended_flows(self, layers: slice = slice(None)) -> Floats:
        """(N, L, query, key): `edge_flows`, minus the flow on the residual connections."""
        flows = self.edge_flows[:, layers].copy()
        whole = np.einsum("nlii->nli", self.attention[:, layers])
        own = np.maximum(whole - self.residuals[:, layers], 0)
        np.einsum("nlii->nli", flows)[...] *= own / np.where(whole > 0, whole, 1)
        return flows

    @cached_property
    def _of_attention(self) -> LayerMeasures:
        return measure_layers(self.attention_without_bypass, self.encodings["special"])

    @cached_property
    def _of_flow(self) -> LayerMeasures:
        return measure_layers(self.flows_without_bypass, self.encodings["special"])

    @property
    def node_attention(self) -> Floats:
        """(N, L + 1, T): the attention that each key receives; NaN on the level with no keys."""
        return by_level(self._of_attention.by_key, self.keys_first)

    # The layer measures, each (N, L).

    def cut_share(self) -> Floats:
        return self.flow.cut_shares

    def flow_entropy(self) -> Floats:
        return self._of_flow.entropy

    def attention_entropy(self) -> Floats:
        return self._of_attention.entropy

    def flow_special_share(self) -> Floats:
        return self._of_flow.special_share

    def attention_special_share(self) -> Floats:
        return self._of_attention.special_share

    def attention_total(self) -> Floats:
        return self._of_attention.total

    def routes(self, spec: NetworkSpec, n: int, most: int) -> list[Route]:
        """The paths that carry most of network `n`'s flow."""
        starts = spec.kind.route_starts(self.encodings[n % len(self.encodings)])
        if starts is not None:
            return routes_from(self.flow.edges[n], starts, most)
        has_sink = spec.triangular and spec.layout.conserved
        return strongest_routes(self.flow.edges[n], most, causal=has_sink)

    def failures(self) -> dict[int, str]:
        """By network, the reason why it could not be solved."""
        invalid = "the model's attention is NaN, infinite or negative"
        opposing = self.opposing.failures() if self.opposing else {}
        return opposing | {
            int(n): UNPROVED
            if (self.attention[n] >= 0).all() and np.isfinite(self.attention[n]).all()
            else invalid
            for n in np.isnan(self.flow.value).nonzero()[0]
        }


def solve_heads(spec: NetworkSpec, block: Block, *, with_flows: bool = True) -> HeadFlows:
    """Build and solve a block's networks. Signed weights give a positive and a negative one."""
    settings, keys_first, weights = spec.settings, spec.settings.keys_first, block.weights
    signs = (1, -1) if settings.weighting.signed else (1,)
    solver = try_dinic if settings.solver == "dinic" else partial(try_max_flow, threads=True)
    with np.errstate(invalid="ignore"):  # NaN attention fails its network.
        parts = [weights.of_sign(sign) for sign in signs]
        merged = (spec.merge_heads(part, np.float64) for part in parts)
        networks = []
        for sign, edges in zip(signs, getattr(weightings, settings.weights)(*merged), strict=True):
            capacities, residuals, idle = weights.capacities(edges, sign)
            flow = solver(orient(capacities, keys_first), block.nodes["target"] & with_flows)
            residuals = np.full(capacities.shape[:3], residuals)
            networks.append(
                HeadFlows(capacities, flow, block.nodes, keys_first, residuals, idle=idle)
            )
        helping, *opposing = networks
        if settings.joint:
            own = helping.attended_capacities()
            shared = split_among_heads(
                parts[0], weights.packed, helping.attention, own, helping.flow, keys_first
            )
            signed = _head_relevance(block) if spec.layout.conserved else None
            helping = replace(helping, layer_heads=shared, head_relevance=signed)
    return replace(helping, opposing=opposing[0]) if opposing else helping


def _head_relevance(block: Block) -> Floats:
    weights = block.weights.signed
    kept = np.broadcast_to(block.nodes["kept"], (len(weights), weights.shape[-1]))
    read = np.einsum("nhlqk,nq->nlhk", weights, kept, dtype=np.float64)
    return np.asarray(read * kept[:, None, None])
