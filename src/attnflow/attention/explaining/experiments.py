"""What a sentence's score would be with tokens hidden, or with attention removed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.question import Question
from attnflow.core.arrays import Floats
from attnflow.core.network.removal import EVERY_HEAD, Removal
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Encoding
from attnflow.errors import SentenceError

_PASS_TOKENS = 2048


def predict_without(
    model: GradientModel, trials: Sequence[tuple[Question, Removal]]
) -> list[Prediction]:
    """The prediction after each removal, which zeroes attention weights after the softmax and does
    not renormalise the rest. The questions are ordered by length, and share passes.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def one_pass(part: Sequence[tuple[Question, Removal]]) -> list[Prediction]:
        questions, removals = zip(*part, strict=True)
        with _Removing(model, rows := PassInputs(questions), removals) as removing:
            outputs = model.trace(rows).outputs
        removing.check()
        return [each.describe(out) for each, out in zip(questions, outputs, strict=True)]

    found = [
        each for part in _passes(model, trials) for each in model.guarded(partial(one_pass, part))
    ]
    _require_finite([each.explained_score for each in found])
    return found


def _passes(model: GradientModel, trials: Sequence[tuple[Question, Removal]]) -> Iterator[Any]:
    start = n_tokens = 0
    for index, (question, _) in enumerate(trials):
        first, encoding = trials[start][0], question.sentence.encoding
        fits = first is question or (
            not model.needs_own_pass(encoding)
            and model.may_pad(len(first.sentence.encoding), len(encoding))
        )
        n_tokens += (size := sum(len(row.encoding) for row in question.rows))
        if index > start and (n_tokens > _PASS_TOKENS or not fits):
            yield trials[start:index]
            start, n_tokens = index, size
    yield from filter(None, [trials[start:]])


class Experiments:
    """On one sentence. Whatever is changed, the label stays that of the sentence as it is.

    In `shown` (variant, position), 1 is a token itself, and 0 is `Embeddings.blank` in its place.
    """

    def __init__(
        self, model: GradientModel, encoding: Encoding, objective: Objective, settings: Settings
    ) -> None:
        self._model, self.question = model, model.ask(encoding, objective, settings)
        self.question.require_prediction()
        (self.intact,) = self.without([Removal()])

    def without(self, removals: Sequence[Removal]) -> list[Prediction]:
        return predict_without(self._model, [(self.question, removal) for removal in removals])

    def hiding(self, shown: Floats) -> tuple[Floats, Floats]:
        """Each variant's score and confidence."""

        def one_pass(rows: PassInputs, part: Floats) -> list[Any]:
            outputs = self._model.trace(
                rows, partial(self._blend, rows, torch.tensor(part))
            ).outputs
            measures = (self.question.score, self.question.confidence)
            return [[float(measure(each)) for measure in measures] for each in outputs]

        scores, confidences = _require_finite(self._in_passes(one_pass, shown)).T
        return scores, confidences

    def slopes(self, shown: Floats) -> Floats:
        """(variant, position): the score's gradient by `shown`."""

        @torch.enable_grad()
        def one_pass(rows: PassInputs, part: Floats) -> Any:
            amounts = torch.tensor(part, requires_grad=True)
            outputs = self._model.trace(rows, partial(self._blend, rows, amounts)).outputs
            score = torch.stack(list(map(self.question.score, outputs))).sum()
            return torch.autograd.grad(score, amounts)[0].numpy()

        return _require_finite(self._in_passes(one_pass, shown))

    def _in_passes(self, one_pass: Callable[[PassInputs, Any], Any], variants: Any) -> list[Any]:
        step = max(1, _PASS_TOKENS // sum(len(row.encoding) for row in self.question.rows))
        parts = (variants[start : start + step] for start in range(0, len(variants), step))
        with torch.inference_mode(False), torch.no_grad():
            passes = (
                partial(one_pass, PassInputs([self.question] * len(part)), part) for part in parts
            )
            return list(chain.from_iterable(map(self._model.guarded, passes)))

    def _blend(self, rows: PassInputs, shown: Tensor, embedded: Tensor) -> Tensor:
        amounts = shown[rows.sentences].take_along_dim(rows.places, -1).where(rows.own, 1)
        blank = self._model.embedded.blank.expand_as(embedded)
        return torch.lerp(blank, embedded.detach(), amounts[..., None].float().to(embedded))


class _Removing(TorchFunctionMode):
    def __init__(self, model: GradientModel, rows: PassInputs, removals: Sequence[Removal]) -> None:
        super().__init__()
        self._model, self._rows, self._removals, self._layer = model, rows, removals, 0
        self._places = model.places(rows)

    def check(self) -> None:
        if self._layer != self._model.info.n_layers:
            raise SentenceError("the model's attention is no plain softmax, and cannot be removed")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        rows = self._rows
        if getattr(func, "__name__", "") == "softmax" and self._model.is_attention(rows, result):
            weights = result.view(len(rows.encodings), -1, *result.shape[-2:])
            for queries, keys in self._places[self._layer : self._layer + 1]:
                for row, sentence in enumerate(rows.sentences):
                    block = weights[row, ..., : len(keys)]
                    self._remove(block, row, self._removals[sentence], queries, keys)
            self._layer += 1
        return result

    def _remove(
        self, weights: Tensor, row: int, removal: Removal, queries: range, keys: range
    ) -> None:
        """`weights` is (head, query, key)."""
        edges, heads = (part[part[:, 0] == self._layer, 1:] for part in removal)
        weights[heads[:, 0].tolist()] = 0
        if len(edges):
            places = self._rows.places[row].numpy()
            marked = np.zeros((len(weights) + 1, places[-1] + 1, places[-1] + 1), np.bool_)
            marked[*edges.T] = True
            spread = (marked[:EVERY_HEAD] | marked[EVERY_HEAD])[
                :, places[queries, None], places[keys]
            ]
            removed = torch.from_numpy(spread) & self._rows.own[row, keys]
            weights.masked_fill_(removed.to(weights.device), 0)


def _require_finite(values: Any) -> Floats:
    if not np.isfinite(found := np.array(values, float)).all():
        raise SentenceError("the model's output is NaN or infinite")
    return found
