"""The backward pass: attention weighted by what it does for the prediction.

The weights are `G = relu(attention * d score / d attention)`, where the score is the logit of a
class or a token less the log-sum-exp of the others: the log of its odds. Signed weights leave out
the relu.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from attnflow.attention.collector import Collector
from attnflow.attention.model import Explanation, Model
from attnflow.attention.model_info import ModelInfo
from attnflow.attention.spelling import Spelling
from attnflow.attention.task import CLASSIFIER, fit_to_task, require_task
from attnflow.core.arrays import Floats
from attnflow.core.layout import Layout
from attnflow.core.predictors import predictors
from attnflow.core.records import UNSTORABLE, Encoding
from attnflow.core.settings import MEAN_HEAD, Settings
from attnflow.errors import ModelError, SentenceError, first_line


class GradientModel(Model):
    """A network with its trained head."""

    def __init__(self, network: Any, info: ModelInfo, name: str, tokenizer: Any) -> None:
        super().__init__(network, info, name)
        self._network, self._spelling = network, Spelling(tokenizer)
        self.task = require_task(info.task, name)
        self.mask_id: int | None = tokenizer.mask_token_id
        # These read the last token, or all of them, and would find that among the padding.
        self._pads &= self.task.kind != CLASSIFIER or self.task.predictor == "first"
        self._probe_gradients()

    def weigh(
        self,
        encodings: Sequence[Encoding],
        heads: Sequence[int],
        settings: Settings,
        layout: Layout | None = None,
    ) -> tuple[Floats, list[Explanation | None]]:
        """Unscaled G. A sentence with nothing to predict has zeros."""
        explanations: list[Explanation | None] = []
        one_pass = partial(self._backward, settings, explanations)
        tensors = self._guarded(lambda: self._collect(encodings, heads, layout, one_pass))
        return tensors, explanations

    def classify(self, encodings: Sequence[Encoding]) -> Floats:
        """(sentence, class): a classifier's log-probabilities. `encodings` go by length."""
        return self._guarded(lambda: self._classify(encodings))

    def _classify(self, encodings: Sequence[Encoding]) -> Floats:
        with torch.inference_mode(), self._any_batch():
            logits = [
                self._network(**self._inputs(together), return_dict=True).logits.cpu()
                for together in self._passes(encodings)
            ]
            return torch.cat(logits).double().log_softmax(-1).numpy()

    def _backward(
        self,
        settings: Settings,
        explanations: list[Explanation | None],
        encodings: Sequence[Encoding],
        collector: Collector,
    ) -> None:
        marked = np.zeros((len(encodings), len(encodings[-1])), np.bool_)
        for flags, encoding in zip(marked, encodings, strict=True):
            flags[: len(encoding)] = predictors(encoding, settings)
        predicting = torch.from_numpy(marked)
        last_to_mix = None if self.info.hybrid else self.info.n_layers - 1

        def take(layer: int, attention: torch.Tensor, slope: torch.Tensor) -> None:
            """As the backward pass reaches a layer, so that no gradient is kept."""
            if layer == last_to_mix:
                self._check_predictors(slope, predicting)
            weights = attention.float() * slope
            collector.add(layer, weights if settings.weighting.signed else weights.relu_())

        with torch.enable_grad():
            logits, attention, embedded = self._trace(encodings, predicting)
            chosen = logits.argmax(-1)
            if settings.label is not None:
                chosen = torch.full_like(chosen, self.task.class_number(settings.label))
            # No sentence sees another, so the sum's gradient holds each one's own.
            score = _log_odds(logits.float(), chosen).sum()
            for layer, each in enumerate(attention):
                each.register_hook(partial(take, layer, each.detach()))  # type: ignore[no-untyped-call]
            (to_inputs,) = torch.autograd.grad(score, [embedded])
        counts = np.ones(len(encodings), int) if self.task.kind == CLASSIFIER else marked.sum(-1)
        parts = torch.split(logits.detach().float(), counts.tolist())
        norms = to_inputs.float().norm(dim=-1).cpu().numpy()
        explanations += [
            self._describe(part, norm[: len(encoding)]) if len(part) else None
            for part, norm, encoding in zip(parts, norms, encodings, strict=True)
        ]

    def _check_predictors(self, last_slope: torch.Tensor, predicting: torch.Tensor) -> None:
        if (last_slope.abs().amax((1, 3)).cpu()[~predicting] > 0).any():
            raise SentenceError(
                f"{self.name} does not predict from its {self.task.predictor} token, as attnflow "
                "expects of it"
            )

    def _trace(
        self, encodings: Sequence[Encoding], predicting: torch.Tensor
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor], torch.Tensor]:
        """A row of logits for each prediction, and the attention and embeddings behind them."""
        embedded: list[torch.Tensor] = []
        narrowed = False

        def watch(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # Some models add to it in place.

        def narrow(module: Any, inputs: Any) -> Any:
            """A whole vocabulary of logits at every position would cost more than the layers."""
            nonlocal narrowed
            narrowed = True
            return (inputs[0][predicting][None], *inputs[1:])

        with ExitStack() as stack:
            stack.enter_context(self._any_batch())
            stack.enter_context(self._embeddings.register_forward_hook(watch))
            if self.task.kind != CLASSIFIER and (head := self._network.get_output_embeddings()):
                stack.enter_context(head.register_forward_pre_hook(narrow))
            outputs = self._network(
                **self._inputs(encodings), output_attentions=True, return_dict=True
            )
        logits, attention = outputs.logits, self._layers(outputs, encodings)
        if self.task.kind != CLASSIFIER:
            logits = logits[0] if narrowed else logits[predicting]
        return logits, attention, embedded[0]

    @contextmanager
    def _any_batch(self) -> Iterator[None]:
        """A decoder's classifier refuses a batch unless some id means padding, even with none."""
        config = self._network.config
        padding = getattr(config, "pad_token_id", None)
        config.pad_token_id = -1 if padding is None else padding
        try:
            yield
        finally:
            config.pad_token_id = padding

    def _describe(self, logits: torch.Tensor, gradient_norms: Floats) -> Explanation:
        """Several predictions in a sentence are joined, and their probabilities multiplied."""
        best = logits.cpu().double().log_softmax(-1).max(-1)
        names = " ".join(map(self._name, best.indices.tolist()))
        return Explanation(
            UNSTORABLE.sub("\ufffd", names), float(best.values.sum().exp()), gradient_norms
        )

    def _name(self, number: int) -> str:
        if self.task.kind == CLASSIFIER:
            return self.task.labels[number]
        return self._spelling.name(number)

    def _probe_gradients(self) -> None:
        tokens = self._probe_tokens()
        tokens["mask"][-1] = True
        settings = fit_to_task(Settings(self.name, weights="gradient"), self.task)
        try:
            self._collect([tokens], [MEAN_HEAD], None, partial(self._backward, settings, []))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self.name} gives no usable gradients on {self.device}: {first_line(error)}. "
                "Choose another --model, or --weights attention."
            ) from error


def _log_odds(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    others = logits.scatter(-1, chosen[:, None], -torch.inf)
    return logits.gather(-1, chosen[:, None])[:, 0] - others.logsumexp(-1)
