"""Ablations: a sentence's explained score with tokens hidden, or with attention knocked out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnflow.attention.explaining.backward import gradients_of
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.core.arrays import Floats
from attnflow.core.network.nodes import NodeKind
from attnflow.core.network.removal import EVERY_HEAD, Removal
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Encoding
from attnflow.errors import SentenceError

_PASS_TOKENS = 2048
Trial = TypeVar("Trial", bound=tuple[PredictionScorer, Any])
_Trials = Sequence[tuple[PredictionScorer, Removal]]


class Outcome(NamedTuple):
    prediction: Prediction
    probabilities: Floats | None  # Of an answer's tokens.


def predict_without(model: GradientModel, trials: _Trials, settings: Settings) -> list[Prediction]:
    return [each.prediction for each in _outcomes(model, trials, settings)]


def _outcomes(model: GradientModel, trials: _Trials, settings: Settings) -> list[Outcome]:
    """The prediction after each removal, which zeroes attention weights after the softmax and does
    not renormalise the rest. `trials` must be ordered by length, and are batched.
    """
    kind = model.info.network(settings).kind

    @torch.inference_mode(False)
    @torch.no_grad()
    def one_pass(part: _Trials) -> list[Outcome]:
        scorers, removals = zip(*part, strict=True)
        knockout = _Knockout(model, rows := PassInputs(scorers), removals, kind)
        with (
            model.in_blocks(settings, knockout.edit) as blockwise,
            nullcontext() if blockwise else knockout,
        ):
            outputs = model.trace(rows).outputs
        knockout.check()
        return [
            Outcome(each.describe_changed(out), each.token_probabilities(out))
            for each, out in zip(scorers, outputs, strict=True)
        ]

    found: list[Outcome] = []
    for part in in_passes(model, trials):
        found += model.run_or_diagnose(partial(one_pass, part))
    require_finite([each.prediction.explained_score for each in found])
    return found


def in_passes(
    model: GradientModel, trials: Sequence[Trial], most_tokens: int | None = None
) -> Iterator[Sequence[Trial]]:
    """Divide trials, each a scorer and what to do to its sentence, into passes."""
    start = n_tokens = 0
    most_tokens = _PASS_TOKENS if most_tokens is None else min(most_tokens, _PASS_TOKENS)
    for index, (scorer, _) in enumerate(trials):
        first, encoding = trials[start][0], scorer.sentence.encoding
        fits = first is scorer or (
            not model.needs_own_pass(encoding)
            and model.may_pad(len(first.sentence.encoding), len(encoding))
        )
        n_tokens += (size := sum(len(row.encoding) for row in scorer.rows))
        if index > start and (n_tokens > most_tokens or not fits):
            yield trials[start:index]
            start, n_tokens = index, size
    yield from filter(None, [trials[start:]])


class Experiments:
    """Ablations of one sentence. All of them score the label of the unablated sentence.

    `shown` (variant, position) blends each embedding: 1 is the token, 0 is `Embeddings.baseline`.
    """

    def __init__(
        self, model: GradientModel, encoding: Encoding, objective: Objective, settings: Settings
    ) -> None:
        self._model, self.scorer = model, model.scorer_for(encoding, objective, settings)
        self._settings = settings
        self.scorer.require_prediction()
        (self.intact,) = self.without([Removal()])

    def without(self, removals: Sequence[Removal]) -> list[Prediction]:
        return [each.prediction for each in self.outcomes(removals)]

    def outcomes(self, removals: Sequence[Removal]) -> list[Outcome]:
        trials = [(self.scorer, removal) for removal in removals]
        return _outcomes(self._model, trials, self._settings)

    def hiding(self, shown: Floats) -> tuple[Floats, Floats]:
        """Each variant's explained score and confidence, as two arrays (variant,)."""

        def one_pass(rows: PassInputs, part: Floats) -> list[Any]:
            blend = partial(self._blend, rows, torch.tensor(part))
            outputs = self._model.trace(rows, blend).outputs
            measures = (self.scorer.score, self.scorer.confidence)
            return [[float(measure(each)) for measure in measures] for each in outputs]

        scores, confidences = require_finite(self._in_passes(one_pass, shown)).T
        return scores, confidences

    def gradients(self, shown: Floats) -> Floats:
        """(variant, position): the gradient of the explained score with respect to `shown`."""

        @torch.enable_grad()
        def one_pass(rows: PassInputs, part: Floats) -> Any:
            amounts = torch.tensor(part, requires_grad=True)
            outputs = self._model.trace(rows, partial(self._blend, rows, amounts)).outputs
            score = torch.stack(list(map(self.scorer.score, outputs))).sum()
            return gradients_of(score, [amounts])[0].numpy()

        return require_finite(self._in_passes(one_pass, shown))

    def _in_passes(self, one_pass: Callable[[PassInputs, Any], Any], variants: Any) -> list[Any]:
        step = max(1, _PASS_TOKENS // sum(len(row.encoding) for row in self.scorer.rows))
        parts = (variants[start : start + step] for start in range(0, len(variants), step))
        with torch.inference_mode(False), torch.no_grad():
            passes = (
                partial(one_pass, PassInputs([self.scorer] * len(part)), part) for part in parts
            )
            return list(chain.from_iterable(map(self._model.run_or_diagnose, passes)))

    def _blend(self, rows: PassInputs, shown: Tensor, embedded: Tensor) -> Tensor:
        amounts = shown[rows.sentences].take_along_dim(rows.positions, -1).where(rows.own, 1)
        baseline = self._model.embedded.baseline.expand_as(embedded)
        return torch.lerp(baseline, embedded.detach(), amounts[..., None].float().to(embedded))


class _Knockout(TorchFunctionMode):
    """Edits the output of each attention softmax, or is given the blocks of blockwise attention."""

    def __init__(
        self, model: GradientModel, rows: PassInputs, removals: Sequence[Removal], kind: NodeKind
    ) -> None:
        super().__init__()
        self._model, self._rows, self._removals, self._kind = model, rows, removals, kind
        self._positions, self._n_layers = model.layer_spans(rows), 0

    def check(self) -> None:
        if self._n_layers != self._model.info.n_layers:
            raise SentenceError("the model's attention is no plain softmax, and cannot be removed")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        rows = self._rows
        if getattr(func, "__name__", "") == "softmax" and self._model.is_attention(rows, result):
            self.edit(self._n_layers, result.view(len(rows.encodings), -1, *result.shape[-2:]), 0)
        return result

    def edit(self, layer: int, weights: Tensor, start: int) -> None:
        """`weights` is (row, head, query, key), for the layer's queries from `start`."""
        self._n_layers = layer + 1
        for queries, keys in self._positions[layer : layer + 1]:
            queries, keys = queries[start : start + weights.shape[2]], keys[: weights.shape[3]]
            for row in range(len(weights)):
                self._remove(layer, weights[row, ..., : len(keys)], row, queries, keys)

    def _remove(self, layer: int, weights: Tensor, row: int, queries: range, keys: range) -> None:
        """`weights` is (head, query, key)."""
        sentence, positions = self._rows.sentences[row], self._rows.positions[row].numpy()
        removal, own = self._removals[sentence], self._rows.own[row, keys]
        encoding = self._rows.scorers[sentence].sentence.encoding
        edges, heads = (part[part[:, 0] == layer, 1:] for part in removal[:2])
        weights[heads[:, 0].tolist()] = 0
        if removal.spans:
            unread = (
                torch.from_numpy(np.isin(encoding["span"][positions[keys]], removal.spans)) & own
            )
            weights.masked_fill_(unread.to(weights.device), 0)
        if len(edges):
            nodes = self._kind.of_tokens(encoding).groups[positions]
            size = max(nodes.max(), edges[:, 1:].max()) + 1
            marked = np.zeros((len(weights) + 1, size, size), np.bool_)
            marked[*edges.T] = True
            by_head = marked[:EVERY_HEAD] | marked[EVERY_HEAD]
            removed = torch.from_numpy(by_head[:, nodes[queries, None], nodes[keys]]) & own
            weights.masked_fill_(removed.to(weights.device), 0)


def require_finite(values: Any) -> Floats:
    if not np.isfinite(found := np.array(values, float)).all():
        raise SentenceError("the model's output is NaN or infinite")
    return found
