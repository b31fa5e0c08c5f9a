"""The backward pass: attention weighted by what it does for the prediction.

The weights are `attention * d score / d attention`. Gradient weights are cut off at 0, and signed
ones are not. For relevance, the gradient is that of the model made `linear`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnflow.attention.collector import Collector
from attnflow.attention.devices import full_precision
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.question import Question
from attnflow.attention.explaining.rows import Rows
from attnflow.attention.explaining.widening import widened
from attnflow.attention.model import Explanation, Model
from attnflow.attention.model_info import ModelInfo
from attnflow.attention.spelling import Spelling
from attnflow.attention.task import ANSWER, TAGGER, require_task
from attnflow.core.arrays import Floats
from attnflow.core.layout import Layout
from attnflow.core.objective import Choice, Objective
from attnflow.core.predictors import predictors
from attnflow.core.records import Encoding
from attnflow.core.settings import MEAN_HEAD, Settings
from attnflow.core.weightings import Weighting
from attnflow.errors import ModelError, SentenceError, first_line


class Trace(NamedTuple):
    """A forward pass."""

    outputs: list[list[Tensor]]  # For each sentence and each of its rows: (prediction, class).
    embedded: Tensor
    attention: Sequence[Tensor]
    states: Sequence[Tensor]  # Before the first layer, and after each.


class GradientModel(Model):
    """A network with its trained head. None of its weights may ask for a gradient."""

    def __init__(self, network: Any, info: ModelInfo, name: str, tokenizer: Any) -> None:
        super().__init__(network, info, name)
        self.network, self._spelling = network, Spelling(tokenizer)
        self.task = require_task(info.task, name)
        self._mask_id: int | None = tokenizer.mask_token_id
        # These read the last token, or all of them, and would find that among the padding.
        self._pads &= not self.task.pooled or self.task.predictor == "first"
        self._proven: set[bool] = set()

    @cached_property
    def blank(self) -> Tensor:
        """The embedding that hides a token: the mask's, or else the mean of all."""
        ids = range(len(self.embeddings.weight)) if self._mask_id is None else [self._mask_id]
        parts = torch.tensor(ids, device=self.device).split(4096)  # type: ignore[no-untyped-call]
        # Past its hooks, one of which may be waiting for this.
        sums = sum(self.embeddings.forward(part).float().sum(0) for part in parts)
        return (torch.as_tensor(sums) / len(ids)).to(self.dtype)

    def prove(self, settings: Settings) -> None:
        """Try these weights on a short input. Relevance must add up to the score there."""
        if (conserved := settings.weighting.conserved) in self._proven:
            return
        tokens = self._probe_tokens()
        tokens["mask"][-1] = tokens["target"][-1] = True
        objective = Objective(context=("",) * len(tokens) * (self.task.kind == ANSWER))
        trial = Settings(self.name, weights=settings.weights, predictor=self.task.predictor)
        narrow = conserved and self.dtype != torch.float32  # Its rounding would hide a fault.
        try:
            with full_precision(self.device), widened() if narrow else nullcontext():
                self._weigh([tokens], [MEAN_HEAD], trial, None, [objective])
        except ModelError:
            raise
        except Exception as error:
            what, fix = ("relevance", "signed") if conserved else ("gradients", "attention")
            raise ModelError(
                f"{self.name} gives no usable {what} on {self.device}: {first_line(error)}. "
                f"Choose another --model, or --weights {fix}."
            ) from error
        self._proven.add(conserved)

    def weigh(
        self,
        encodings: Sequence[Encoding],
        heads: Sequence[int],
        settings: Settings,
        layout: Layout | None = None,
        objectives: Sequence[Objective] = (),
    ) -> tuple[Floats, list[Explanation | None]]:
        """Unscaled. A sentence with nothing to predict has zeros."""
        objectives = objectives or [Objective()] * len(encodings)
        return self.guarded(lambda: self._weigh(encodings, heads, settings, layout, objectives))

    def ask(self, encoding: Encoding, objective: Objective, settings: Settings) -> Question:
        if settings.label and self.task.pooled and not objective.label:  # As format 1 stored it.
            number = self.task.class_number(settings.label)
            objective = objective._replace(label=Choice(self.task.labels[number], (number,)))
        flags = predictors(encoding, settings)
        return Question(self.task, encoding, flags, objective, self._spelling.name)

    def trace(
        self, rows: Rows, edit: Callable[[Tensor], Tensor] = Tensor.clone, *, layers: bool = False
    ) -> Trace:
        """`edit` gives the embeddings to use, as a copy: some models add to them in place."""
        if not self._pads and min(map(len, rows.encodings)) < rows.width:
            raise SentenceError("padding changes this model, so its labels must be single tokens")
        embedded: list[Tensor] = []
        narrowed = False

        def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_(torch.is_grad_enabled()))
            return edit(embedded[-1])

        def narrow(module: Any, inputs: Any) -> Any:
            """A whole vocabulary of logits at every position would cost more than the layers."""
            nonlocal narrowed
            narrowed = True
            return (inputs[0][rows.predicting][None], *inputs[1:])

        with ExitStack() as stack:
            stack.enter_context(self._any_batch())
            stack.enter_context(self.embeddings.register_forward_hook(watch))
            if self.task.writes and (head := self.network.get_output_embeddings()):
                stack.enter_context(head.register_forward_pre_hook(narrow))
            wanted = {"output_attentions": layers, "output_hidden_states": layers}
            found = self.network(**self._inputs(rows.encodings), **wanted, return_dict=True)
        outputs = rows.by_sentence(self._by_row(found, rows, narrowed))
        attention = self._layers(found, rows.encodings) if layers else ()
        return Trace(outputs, embedded[0], attention, getattr(found, "hidden_states", None) or ())

    def is_attention(self, rows: Rows, weights: Tensor) -> bool:
        """Whether a softmax gave attention, perhaps with a column for a sink."""
        count = len(rows.encodings) * self.info.n_heads * rows.width
        shaped = weights.ndim > 2 and weights.shape[-2] == rows.width <= weights.shape[-1]
        return shaped and weights.shape[:-1].numel() == count

    def _by_row(self, found: Any, rows: Rows, narrowed: bool) -> Sequence[Tensor]:
        """In float64, on the host: a large vocabulary's softmax needs the digits."""
        if self.task.kind == ANSWER:
            ends = torch.stack([found.start_logits, found.end_logits], 1).cpu().double()
            return [each[:, : len(row)] for each, row in zip(ends, rows.encodings, strict=True)]
        if self.task.pooled:
            return found.logits.cpu().double()[:, None].unbind()  # type: ignore[no-any-return]
        assert self.task.writes or self.task.kind == TAGGER
        logits = found.logits[0] if narrowed else found.logits[rows.predicting]
        return torch.split(logits.cpu().double(), rows.predicting.sum(-1).tolist())

    def _weigh(
        self,
        encodings: Sequence[Encoding],
        heads: Sequence[int],
        settings: Settings,
        layout: Layout | None,
        objectives: Sequence[Objective],
    ) -> tuple[Floats, list[Explanation | None]]:
        explanations: list[Explanation | None] = []

        def one_pass(together: Sequence[Encoding], collector: Collector) -> None:
            asked = zip(together, objectives[len(explanations) :], strict=False)
            rows = Rows([self.ask(*each, settings) for each in asked])
            explanations.extend(self._backward(rows, settings, collector))

        layout = (layout or Layout(self.info.n_layers)).of(settings.weighting)
        return self._collect(encodings, heads, layout, one_pass), explanations

    @torch.enable_grad()
    def _backward(
        self, rows: Rows, settings: Settings, collector: Collector
    ) -> list[Explanation | None]:
        weighting = settings.weighting
        linear = Linearised(partial(self.is_attention, rows), self.device)
        with linear.running(self.network) if weighting.conserved else nullcontext():
            trace = self.trace(rows, layers=True)
        self._hook_up(trace, rows, weighting, collector)
        answered = list(zip(rows.questions, trace.outputs, strict=True))
        # No sentence sees another, so the sum's gradient holds each one's own.
        scores = [q.score(out) if len(out[0]) else out[0].sum() for q, out in answered]
        logits = [each for outputs in trace.outputs for each in outputs]
        to_inputs, _, *to_logits = torch.autograd.grad(
            scores, [trace.embedded, linear.anchor, *logits], materialize_grads=True
        )
        with torch.no_grad():
            if weighting.conserved:
                wholes = torch.stack(
                    [(a * b).sum() for a, b in zip(logits, to_logits, strict=True)]
                )
                linear.check(wholes, (trace.embedded.float() * to_inputs).sum(-1), to_inputs.dtype)
            norms = rows.fold_nodes(to_inputs.float() * rows.own[..., None].to(to_inputs.device))
            return [
                Explanation(q.describe(out), q.objective, norm[: len(q.sentence.encoding)])
                if len(out[0])
                else None
                for (q, out), norm in zip(answered, norms.norm(dim=-1).cpu().numpy(), strict=True)
            ]

    def _hook_up(
        self, trace: Trace, rows: Rows, weighting: Weighting, collector: Collector
    ) -> None:
        """Weigh each layer as the backward pass reaches it, so that no gradient is kept.

        A node's relevance is its state times its gradient. What its edges do not bring came along
        the residual stream, or from a bias. Layer 0 is reckoned from below, so that level 0 holds
        the tokens' own parts.
        """
        sent: list[Tensor] = []  # By each key of layer 0.
        nodes: dict[int, Tensor] = {}

        def take_edges(layer: int, attention: Tensor, slope: Tensor) -> None:
            if layer == self.info.n_layers - 1 and not self.info.hybrid:
                self._check_predictors(slope, rows.predicting)
            weights = rows.fold_edges(attention.float() * slope)
            collector.add(layer, weights if weighting.signed else weights.relu_())
            if weighting.conserved and layer:
                collector.add_residuals(layer, nodes.pop(layer) - weights.sum((1, 3)))
            elif weighting.conserved:
                sent.append(weights.sum((1, 2)))

        def take_nodes(layer: int, state: Tensor, slope: Tensor) -> None:
            parts = (state.float() * slope).sum(-1)
            if layer:
                nodes[layer] = rows.fold_nodes(parts)
            else:
                tokens = rows.fold_nodes(parts * rows.own.to(parts.device))
                collector.add_residuals(0, tokens - sent[0].to(parts.device))

        for layer, attention in enumerate(trace.attention):
            _on_gradient(attention, partial(take_edges, layer))
            if weighting.conserved:
                after = trace.states[1 + (self.info.layers or range(layer + 1))[layer]]
                _on_gradient(after if layer else trace.embedded, partial(take_nodes, layer))

    def _check_predictors(self, last_slope: Tensor, predicting: Tensor) -> None:
        if (last_slope.abs().amax((1, 3)).cpu()[~predicting] > 0).any():
            raise SentenceError(
                f"{self.name} does not predict from its {self.task.predictor} token, as attnflow "
                "expects of it"
            )

    @contextmanager
    def _any_batch(self) -> Iterator[None]:
        """A decoder's classifier refuses a batch unless some id means padding, even with none."""
        config = self.network.config
        padding = getattr(config, "pad_token_id", None)
        config.pad_token_id = -1 if padding is None else padding
        try:
            yield
        finally:
            config.pad_token_id = padding


def _on_gradient(tensor: Tensor, take: Callable[[Tensor, Tensor], None]) -> None:
    tensor.register_hook(partial(take, tensor.detach()))  # type: ignore[no-untyped-call]
