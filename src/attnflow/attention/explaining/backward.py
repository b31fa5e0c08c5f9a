"""The backward pass: attention weighted by what it does for a score.

The weights are `attention * d score / d attention`. Gradient weights are cut off at 0, and signed
ones are not. For relevance, the gradient is that of the model made `linear`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.forward.collector import Collector
from attnflow.core.options.weightings import Weighting


class Trace(NamedTuple):
    """A forward pass."""

    outputs: list[list[Tensor]]  # For each sentence and each of its rows: (prediction, class).
    embedded: Tensor
    attention: Sequence[Tensor]
    states: Sequence[Tensor]  # Before the model's first layer, and after each.
    # By layer of attention. One that has none is followed at once by another.
    states_after: Mapping[int, Tensor]
    places: Sequence[tuple[range, range]]  # The positions of each layer's queries and keys.

    def spread(self, layer: int, values: Tensor) -> Tensor:
        """A layer's (row, query) or (row, head, query, key), over all positions."""
        axes = self.places[layer][: values.ndim // 2]
        pads = [n for axis in axes[::-1] for n in (axis.start, self.embedded.shape[1] - axis.stop)]
        return torch.nn.functional.pad(values, pads) if any(pads) else values


class Backward(NamedTuple):
    trace: Trace
    rows: PassInputs
    weighting: Weighting
    linear: Linearised
    check_last: Callable[[Tensor], None]  # Sees the gradient of the last layer's attention.

    def weigh(self, scores: Sequence[Tensor], collector: Collector, *, again: bool) -> Tensor:
        """Returns the embeddings' gradient. The trace is used up, unless it is needed `again`.

        Each layer is weighed as the pass reaches it, so that no gradient is kept.
        """
        trace, conserved = self.trace, self.weighting.conserved
        sums: dict[int, tuple[Tensor, Tensor]] = {}  # Of each layer's edges, by query and by key.
        nodes: dict[int, Tensor] = {}

        def take_edges(layer: int, attention: Tensor, slope: Tensor) -> None:
            if layer == len(trace.attention) - 1:
                self.check_last(trace.spread(layer, slope))
            weights = self.rows.fold_edges(trace.spread(layer, attention.float() * slope))
            collector.add(layer, weights if self.weighting.signed else weights.relu_())
            if conserved:
                merged = weights.sum(1).to(trace.embedded.device)
                sums[layer] = merged.sum(-1), merged.sum(-2)

        def take_nodes(layer: int, state: Tensor, slope: Tensor) -> None:
            parts = trace.spread(layer, (state.float() * slope).sum(-1))
            nodes[layer] = self.rows.fold_nodes(parts).to(trace.embedded.device)

        logits = [each for outputs in trace.outputs for each in outputs]
        with ExitStack() as hooks:
            for layer, attention in enumerate(trace.attention):
                _on_gradient(hooks, attention, partial(take_edges, layer))
            for layer, state in trace.states_after.items() if conserved else ():
                _on_gradient(hooks, state, partial(take_nodes, layer))
            to_inputs, _, *to_logits = torch.autograd.grad(
                scores,
                [trace.embedded, self.linear.anchor, *logits],
                retain_graph=again,
                materialize_grads=True,
            )
        if conserved:
            with torch.no_grad():
                wholes = [(a * b).sum() for a, b in zip(logits, to_logits, strict=True)]
                tokens = (trace.embedded.float() * to_inputs).sum(-1)
                self.linear.check(torch.stack(wholes), tokens, to_inputs.dtype)
                self._add_residuals(collector, tokens, sums, nodes)
        return to_inputs

    def _add_residuals(
        self,
        collector: Collector,
        tokens: Tensor,
        sums: Mapping[int, tuple[Tensor, Tensor]],
        nodes: Mapping[int, Tensor],
    ) -> None:
        """A node's relevance is its state times its gradient. What its edges do not bring came
        along the residual stream, or from a bias. The first layer to read some tokens is reckoned
        from below, so that level 0 holds their own parts.
        """
        own = self.rows.fold_nodes(tokens * self.rows.own.to(tokens.device))
        queries = [place[0] for place in self.trace.places]
        residuals = own
        for layer in sorted(sums, reverse=True):
            received, sent = sums[layer]
            if queries.index(queries[layer]) == layer:
                residuals = own - sent
            else:
                residuals = nodes.get(layer, residuals) - received
            collector.add_residuals(layer, residuals)


def _on_gradient(hooks: ExitStack, tensor: Tensor, take: Callable[[Tensor, Tensor], None]) -> None:
    hooks.enter_context(tensor.register_hook(partial(take, tensor.detach())))  # type: ignore[no-untyped-call]
