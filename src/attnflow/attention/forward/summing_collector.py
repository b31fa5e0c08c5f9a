"""Summing one text's edges between tokens into edges between groups of them, on the device."""

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.forward.collector import Collector
from attnflow.core.arrays import Floats
from attnflow.core.network.layout import SummedLayout, SummedRelevanceLayout
from attnflow.core.network.relevance import token_relevance
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding


class SummingCollector(Collector):
    """`--drop`, `--residual` and the split by sign are applied to the tokens' edges first. So a
    capacity between two nodes is the sum of the capacities that the network of tokens would have.
    """

    def __init__(self, spec: NetworkSpec, encoding: Encoding, device: torch.device) -> None:
        assert isinstance(spec.layout, SummedLayout)
        self._spec, self._encoding, self._nodes = spec, encoding, spec.kind.of_tokens(encoding)
        shape = len(spec.tensor_heads), spec.n_layers
        self._out = torch.zeros(
            (*shape, spec.layout.width(self._nodes.size)), dtype=torch.float32, device=device
        )
        super().__init__(
            self._out.flatten(1), [spec.nodes(encoding)], spec.tensor_heads, spec.layout
        )
        self._edges, self._residuals = spec.layout.sums(self._out, self._nodes.size)
        self._owners = torch.from_numpy(self._nodes.groups).to(device)
        self._kept = torch.from_numpy(encoding["kept"].astype(np.float32)).to(device)
        # For the `relevance` score: each key's edges summed, and each token's residual.
        self._read = self._out.new_zeros((*shape, len(encoding)))
        self._stream = self._out.new_zeros((spec.n_layers, len(encoding)))
        if not spec.layout.conserved:
            self._residuals.index_add_(
                -1, self._owners, (spec.settings.residual * self._kept).expand(*shape, 1, -1)
            )

    def add(self, layer: int, weights: Tensor, start: int = 0) -> None:
        """`weights` is (1, head, query, key), for some queries from `start` and the first keys."""
        chosen = self._choose(weights)[0].to(self._device)
        queries, keys = slice(start, start + chosen.shape[1]), slice(chosen.shape[2])
        if self._spec.settings.drops:
            chosen = chosen * self._kept[keys] * self._kept[queries, None]
        if self._layout.conserved:
            self._read[:, layer, keys] += chosen.sum(1)
            parts = [chosen.relu(), chosen.neg().relu_()]
        else:
            parts = [self._as_capacities(chosen)]
        nodes, rows = np.unique(self._nodes.groups[queries], return_inverse=True)
        members = torch.from_numpy(np.arange(len(nodes))[:, None] == rows).to(chosen)
        for sign, part in enumerate(parts):
            sums = part.new_zeros((len(part), len(nodes), self._edges.shape[-1]))
            sums.index_add_(-1, self._owners[keys], members @ part)
            self._edges[:, layer, sign, nodes.tolist()] += sums
        self._missing.discard(layer)

    def add_residuals(self, layer: int, residuals: Tensor) -> None:
        self._stream[layer] = kept = residuals[0].to(self._device) * self._kept
        by_sign = torch.stack([kept, -kept]).relu_().expand(len(self._heads), -1, -1)
        self._residuals[:, layer].index_add_(-1, self._owners, by_sign)
        self._missing_residuals.remove(layer)

    def result(self) -> Floats:
        """The text's tensor, as (head, `Layout`)."""
        self.check()
        if isinstance(self._layout, SummedRelevanceLayout):
            step = self._spec.heads_per_network
            read = self._read.unflatten(0, (-1, step)).sum(1)  # type: ignore[no-untyped-call]
            parts = (each.cpu().double().numpy() for each in (read, self._stream))
            scores = token_relevance(self._spec, next(parts), next(parts), self._encoding)
            place = self._layout.scores(self._out, self._nodes.size)
            place[::step] = torch.from_numpy(self._nodes.sum(scores)).float()
        return self._out.flatten(1).cpu().numpy()

    def _as_capacities(self, attention: Tensor) -> Tensor:
        """As `flow.network.adjust` does. Parallel heads are scaled together."""
        share = 1 - self._spec.settings.residual
        if not self._spec.settings.drops:
            return attention if share == 1 else attention * share
        by_network = attention.view(-1, self._spec.heads_per_network, *attention.shape[1:])
        sums = by_network.sum(-1, keepdim=True).mean(1, keepdim=True)
        return (by_network / sums.where(sums > 0, 1) * share).flatten(0, 1)
