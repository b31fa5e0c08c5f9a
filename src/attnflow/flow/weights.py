"""The weights that the model sent for some networks, and the capacities that follow from them.

There is a class for each `Layout`. N counts the networks, and T the nodes of a level.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.batches import stack_encodings
from attnflow.core.network.layout import (
    Layout,
    RelevanceLayout,
    SummedLayout,
    SummedRelevanceLayout,
    Sums,
)
from attnflow.core.network.relevance import token_relevance
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding
from attnflow.flow.measures import shares
from attnflow.flow.network import add_residuals, adjust
from attnflow.flow.sides import add_bypass_edges, mix_with_residual, with_bypass_weight

_SINK_NORM = 3  # times the median


class Capacities(NamedTuple):
    edges: Floats  # (N, layer, query, key), with the residual connections
    residuals: Floats  # (N, layer, T): their part of each node's edge to itself
    idle: Bools | None = (
        None  # (N, layer, T): in an encoder-decoder, the tokens that bypass a layer
    )


class Weights:
    """Attention between tokens, or that times a gradient. `--drop` and `--residual` are to come."""

    def __init__(self, spec: NetworkSpec, numbers: Floats, nodes: Encoding) -> None:
        """`numbers` is (N, real head, layer, number), and `nodes` is (N, T) or (1, T)."""
        self.spec, self._layout, self._numbers, self._nodes = spec, spec.layout, numbers, nodes
        self._length, self._kept = nodes.shape[-1], nodes["kept"]
        # A decoder's plain attention stays in its triangles, which saves a copy. Gradient weights
        # are scaled and scored as whole matrices.
        self.packed = spec.triangular and not spec.settings.weighting.explains

    @cached_property
    def signed(self) -> Floats:
        """(N, real head, layer, query, key), or (N, real head, layer, pair) if `packed`."""
        if self.packed:
            return self._numbers
        return self._layout.unpack(self._numbers, self._length)

    @cached_property
    def sinks(self) -> Bools:
        """(N, T): the patches whose hidden state is far longer than the median patch's."""
        norms, patches = (
            self._layout.norms(self._numbers[:, 0, 0], self._length),
            self._nodes["image"][0],
        )
        return np.asarray(
            patches & (norms > _SINK_NORM * np.median(norms[:, patches], -1)[:, None])
        )

    def of_sign(self, sign: int) -> Floats:
        """Like `signed`: the size of each weight that has this sign, and 0 for the others."""
        if not self.spec.settings.weighting.signed:
            return self.signed
        return np.maximum(sign * self.signed, 0)

    def capacities(self, edges: Floats, sign: int) -> Capacities:
        """`edges` are the weights `of_sign`, with their heads merged and their layers scaled."""
        settings, kept = self.spec.settings, self._kept
        if sides := self.spec.sides:
            mixed = mix_with_residual(edges, kept, settings.residual, sides, settings.drops)
            return self._with_residuals(*mixed)
        adjusted = adjust(
            edges, kept, settings.residual, settings.keys_first, settings.drops, self.packed
        )
        return Capacities(adjusted, settings.residual * kept[:, None])

    def transitions(self, capacities: Floats, idle: Bools | None) -> Floats:
        """The matrices (N, layer, key, query) that attention rollout multiplies."""
        return with_bypass_weight(capacities, idle, 1)

    def relevance(self, merged: Floats, residuals: Floats) -> Floats:
        """(N, T): the `relevance` score, from all heads' signed edges and the signed residuals."""
        kept = np.broadcast_to(self._kept, (len(merged), self._length))
        read = np.einsum("nlqk,nq->nlk", merged, kept, dtype=np.float64)
        return token_relevance(self.spec, read, residuals, self._nodes)

    def _with_residuals(self, edges: Floats, residuals: Floats) -> Capacities:
        if sides := self.spec.sides:
            idle = sides.idle(self._nodes["decoded"])
            return Capacities(*add_bypass_edges(edges, self._kept, residuals, idle), idle)
        residuals = residuals * self._kept[:, None]
        return Capacities(add_residuals(edges, self._kept, residuals), residuals)


class RelevanceWeights(Weights):
    """Relevance between tokens. The residual stream has its own, and nothing is rescaled."""

    _layout: RelevanceLayout

    def capacities(self, edges: Floats, sign: int) -> Capacities:
        residuals = self._layout.residuals(self._numbers[:, 0], self._length)
        return self._with_residuals(edges, np.maximum(sign * residuals, 0))


class SummedWeights(Weights):
    """Weights between groups of tokens. `--drop` and `--residual` were applied to the tokens."""

    _layout: SummedLayout

    @cached_property
    def signed(self) -> Floats:
        return self.of_sign(1)

    def of_sign(self, sign: int) -> Floats:
        return np.asarray(self._sums.edges[:, :, :, int(sign < 0)])

    def capacities(self, edges: Floats, sign: int) -> Capacities:
        return self._with_residuals(edges, self._sums.residuals[:, 0, :, int(sign < 0)])

    def transitions(self, capacities: Floats, idle: Bools | None) -> Floats:
        """Each query's weights are the mean of its tokens', not their sum."""
        return np.nan_to_num(shares(capacities, axis=-2))

    @cached_property
    def _sums(self) -> Sums:
        return self._layout.sums(self._numbers, self._length)


class SummedRelevanceWeights(SummedWeights):
    _layout: SummedRelevanceLayout

    @cached_property
    def signed(self) -> Floats:
        return self.of_sign(1) - self.of_sign(-1)

    def relevance(self, merged: Floats, residuals: Floats) -> Floats:
        """The score needs the tokens' own edges, so it was computed beside the model."""
        return np.asarray(self._layout.scores(self._numbers[:, 0], self._length), np.float64)


_BY_LAYOUT = {
    Layout: Weights,
    RelevanceLayout: RelevanceWeights,
    SummedLayout: SummedWeights,
    SummedRelevanceLayout: SummedRelevanceWeights,
}


class Block(NamedTuple):
    """N networks of equal size, which are solved together: one head for N sentences, or N heads
    for one sentence.
    """

    sentences: slice  # Which of the encodings they belong to.
    tokens: Sequence[Encoding]  # Of each network.
    heads: Sequence[int]  # Each network's `head`, as in the SQL views.
    nodes: Encoding  # (N, T), or (1, T) if they share a sentence
    weights: Weights


def blocks_of(
    spec: NetworkSpec, tensor: Floats, encodings: Sequence[Encoding], head: int | None = None
) -> Iterator[Block]:
    """Divide the tensor of one `head` for many sentences, or of all heads for one sentence."""
    assert head is not None or len(encodings) == 1
    heads = spec.heads if head is None else (head,)
    levels = list(map(spec.nodes, encodings))
    by_network = tensor.reshape(len(heads), spec.heads_per_network, -1)
    for rows, numbers in spec.layout.blocks(by_network, levels):
        # From (network's head, real head, sentence, ...) to (N, real head, ...).
        numbers = numbers[:, :, 0] if head is None else numbers[0].swapaxes(0, 1)
        nodes = stack_encodings(levels[rows])
        weights = _BY_LAYOUT[type(spec.layout)](spec, numbers, nodes)
        yield Block(rows, [*encodings[rows]] * len(heads), heads * len(nodes), nodes, weights)
