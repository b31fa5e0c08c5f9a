"""The backward pass, which weights each attention edge by its effect on the explained score.

An edge's weight is `attention * d score / d attention`. `--weights gradient` clips that at 0, and
`signed` does not. For `relevance`, the gradient is taken in the linearised model of `linear.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.folding import Folder
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.forward.blockwise import Blockwise
from attnflow.attention.forward.collector import Collector
from attnflow.core.arrays import Ints
from attnflow.core.options.weightings import Weighting


def gradients_of(
    scores: Tensor | Sequence[Tensor], inputs: Sequence[Tensor], *, again: bool = False
) -> tuple[Tensor, ...]:
    """The gradient of the scores' sum for each input. `again` retains the graph.

    It runs on this thread. A GPU's own autograd thread would not see that the job was cancelled.
    """
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(scores, inputs, retain_graph=again, materialize_grads=True)


class Trace(NamedTuple):
    """What a forward pass keeps for the backward pass."""

    outputs: list[list[Tensor]]  # Logits (prediction, class), by sentence and then by input row.
    embedded: Tensor
    attention: Sequence[Tensor]
    states: Sequence[Tensor]  # Hidden states: before the first layer, and after each.
    # The hidden state after each attention layer, unless cross-attention follows at once.
    states_after: Mapping[int, Tensor]
    layer_spans: Sequence[tuple[range, range]]  # The positions of each layer's queries and keys.
    # The hidden states (1, prediction, width) that a language model's output matrix reads.
    head_inputs: Tensor | None = None

    def pad(self, layer: int, values: Tensor) -> Tensor:
        """Pad a layer's (row, query) or (row, head, query, key) with zeros to all positions."""
        axes = self.layer_spans[layer][: values.ndim // 2]
        pads = [n for axis in axes[::-1] for n in (axis.start, self.embedded.shape[1] - axis.stop)]
        return torch.nn.functional.pad(values, pads) if any(pads) else values


class Backward(NamedTuple):
    trace: Trace
    rows: PassInputs
    weighting: Weighting
    linear: Linearised
    check_last: Callable[[Tensor], None]  # Called with the gradient of the last layer's attention.
    blockwise: Blockwise | None = None  # If given, it reports the edges: `trace` has no attention.
    # It gets the relevance of each position's embedding, as (row, position).
    on_positions: Callable[[Tensor], None] = lambda relevance: None

    def collect(self, scores: Sequence[Tensor], collector: Collector, *, again: bool) -> Tensor:
        """Give `collector` each layer's weights, and return the gradient of the embeddings.

        Hooks use each gradient as it arrives, so none is kept. `again` retains the graph.
        """
        trace, conserved = self.trace, self.weighting.conserved
        edge_sums: dict[int, Tensor] = {}  # By layer: (per query, per key).
        node_relevance: dict[int, Tensor] = {}

        def take_edges(layer: int, attention: Tensor, gradient: Tensor) -> None:
            if layer == len(trace.attention) - 1:
                self.check_last(trace.pad(layer, gradient))
            take_block(layer, self.rows.fold_edges(trace.pad(layer, attention.float() * gradient)))

        def take_block(layer: int, weights: Tensor, start: int = 0) -> None:
            collector.add(layer, weights if self.weighting.signed else weights.relu_(), start)
            if conserved:
                merged = weights.sum(1).to(trace.embedded.device)
                if layer not in edge_sums:
                    edge_sums[layer] = merged.new_zeros((2, len(merged), self.rows.length))
                edge_sums[layer][0, :, start : start + merged.shape[1]] += merged.sum(-1)
                edge_sums[layer][1, :, : merged.shape[2]] += merged.sum(-2)

        def take_nodes(layer: int, state: Tensor, gradient: Tensor) -> None:
            parts = trace.pad(layer, (state.float() * gradient).sum(-1))
            node_relevance[layer] = self.rows.fold_nodes(parts).to(trace.embedded.device)

        if self.blockwise:
            plain = self.rows.is_plain
            self.blockwise.on_relevance = take_block if plain else Folder(self.rows, take_block).add
        logits = [each for outputs in trace.outputs for each in outputs]
        with ExitStack() as hooks:
            for layer, attention in enumerate(trace.attention):
                _on_gradient(hooks, attention, partial(take_edges, layer))
            for layer, state in trace.states_after.items() if conserved else ():
                _on_gradient(hooks, state, partial(take_nodes, layer))
            to_inputs, _, *to_logits = gradients_of(
                scores, [trace.embedded, self.linear.anchor, *logits], again=again
            )
        if conserved:
            with torch.no_grad():
                wholes = [(a * b).sum() for a, b in zip(logits, to_logits, strict=True)]
                tokens = (trace.embedded.float() * to_inputs).sum(-1)
                self.linear.check(torch.stack(wholes), tokens, to_inputs.dtype)
                self._add_residuals(collector, tokens, edge_sums, node_relevance)
                self.on_positions(tokens)
        return to_inputs

    def for_steps(self, steps: Ints) -> tuple["Backward", Sequence[Tensor]]:
        """A score with the gradient of each step of an answer, and the `Backward` to collect it.

        `steps` has the step of each of the answer's tokens.
        A token's score depends only on its own row of the output matrix's input. So one pass
        through that large matrix serves all steps, and their own passes begin below it.
        """
        (scorer,), (outputs,) = self.rows.scorers, self.trace.outputs
        inputs = outputs[0] if self.trace.head_inputs is None else self.trace.head_inputs
        (slopes,) = gradients_of(scorer.score(outputs), [inputs], again=True)
        self.linear.forget_biases()
        below = self._replace(trace=self.trace._replace(outputs=[[inputs]]))
        by_token = (inputs * slopes).reshape(len(outputs[0]), -1).sum(-1)
        return below, [part.sum() for part in torch.split(by_token, np.bincount(steps).tolist())]

    def _add_residuals(
        self,
        collector: Collector,
        tokens: Tensor,
        edge_sums: Mapping[int, Tensor],
        node_relevance: Mapping[int, Tensor],
    ) -> None:
        """A residual edge's relevance, biases included, is its node's (hidden state x gradient)
        minus that of the incoming attention edges. In an encoder's or decoder's first layer, it is
        the embedding's minus the outgoing edges', so that level 0 holds the embeddings' relevance.
        """
        own = self.rows.fold_nodes(tokens * self.rows.own.to(tokens.device))
        queries = [place[0] for place in self.trace.layer_spans]
        residuals = own
        for layer in sorted(edge_sums, reverse=True):
            received, sent = edge_sums[layer]
            if queries.index(queries[layer]) == layer:
                residuals = own - sent
            else:
                residuals = node_relevance.get(layer, residuals) - received
            collector.add_residuals(layer, residuals)


def _on_gradient(hooks: ExitStack, tensor: Tensor, take: Callable[[Tensor, Tensor], None]) -> None:
    hooks.enter_context(tensor.register_hook(partial(take, tensor.detach())))  # type: ignore[no-untyped-call]
