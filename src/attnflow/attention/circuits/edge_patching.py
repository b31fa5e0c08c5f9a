"""Edge patching: a sentence's score when only some edges carry its own activations, and all the
others carry those of its counterfactual.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from attnflow.attention.circuits.layers import Layer, find_layers, require_decoder, unsupported
from attnflow.attention.circuits.stream import PatchedStream, Reference, recording
from attnflow.attention.devices import is_out_of_memory
from attnflow.attention.explaining.backward import gradients_of
from attnflow.attention.explaining.experiments import in_passes, require_finite
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.patching import Contrast
from attnflow.core.arrays import Floats, Ints
from attnflow.core.circuits.graph import Graph
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Prediction
from attnflow.errors import ModelError, SentenceError, first_line
from attnflow.helpers.machine import usable_memory
from attnflow.helpers.sizes import format_size

Result = TypeVar("Result")
_Outputs = list[list[Tensor]]  # As in `Trace`.

_PASS_BYTES_ON_CPU, _PASS_BYTES_ON_GPU = 1 << 28, 1 << 32
# The check's error may be this part of the difference between the logits of its two texts.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 0.2
_CHECKED: WeakKeyDictionary[GradientModel, tuple[list[Layer], nn.Module]] = WeakKeyDictionary()


class Weighed(NamedTuple):
    score: float
    slopes: Floats  # By edge: the gradient of the score by its mask.


class Changed(NamedTuple):
    text_score: float
    counterfactual_score: float
    after: Prediction

    @property
    def scores(self) -> tuple[float, float, float]:
        return self.text_score, self.counterfactual_score, self.after.explained_score


class EdgePatcher:
    """Raises `ModelError` unless the model passes `_check`. Order sentences by length."""

    _layers: tuple[list[Layer], nn.Module]  # With the last normalisation.

    def __init__(self, model: GradientModel) -> None:
        self._model, self.graph = model, Graph(model.info.n_layers, model.info.n_heads)
        if model not in _CHECKED:
            require_decoder(model.info, model.name)
            with model.in_trial():
                self._check_or_refuse()
            _CHECKED[model] = self._layers
        self._layers = _CHECKED[model]

    def scores(self, contrasts: Sequence[Contrast], circuits: Sequence[Ints] = ()) -> Floats:
        """(sentence, 2 + circuit): the score on the text, on the counterfactual, and in each
        circuit. Where a scorer has no label, the text's prediction becomes it.
        """

        @torch.no_grad()
        def one_pass(some: Sequence[Contrast]) -> list[list[float]]:
            rows = _rows(some)
            own = _scored(rows, self._model.trace(rows).outputs)
            other, reference = self._record(_rows(some, other=True))
            masks = map(self.graph.mask, circuits)
            patched = (self._patch(rows, reference, mask) for mask in masks)
            found = [own, _scored(rows, other), *(_scored(rows, each) for each in patched)]
            return torch.stack(found, 1).tolist()

        return require_finite(self._in_passes(one_pass, contrasts))

    def weigh(
        self, contrasts: Sequence[Contrast], edges: Ints, strengths: Floats | float = 1.0
    ) -> list[Weighed]:
        """Each sentence's score in a circuit, with the slopes of its edges. Give them labels."""

        @torch.enable_grad()
        def one_pass(some: Sequence[Contrast]) -> list[Weighed]:
            rows = _rows(some)
            with torch.no_grad():
                _, reference = self._record(_rows(some, other=True))
            mask = self.graph.mask(edges, strengths)
            with PatchedStream(*self._layers, reference, mask) as stream:
                trace = self._model.trace(rows)
                scores = _scored(rows, trace.outputs)
                gradients_of(scores.sum(), [trace.embedded])
            slopes = np.zeros((len(some), len(edges)), np.float32)
            np.add.at(slopes, rows.sentences, stream.slopes.flatten(1).numpy()[:, edges])
            return [*map(Weighed, scores.tolist(), slopes)]

        found = self._in_passes(one_pass, contrasts)
        require_finite([each.score + each.slopes.sum() for each in found])
        return found

    def along(self, contrasts: Sequence[Contrast], edges: Ints) -> list[Changed]:
        """What each text gives when these edges alone carry the counterfactual's change. That is
        the counterfactual's pass in this circuit, with every other edge patched from the text.
        """

        @torch.no_grad()
        def one_pass(some: Sequence[Contrast]) -> list[Changed]:
            rows, others = _rows(some), _rows(some, other=True)
            own, reference = self._record(rows)
            scores = [_scored(rows, x).tolist() for x in (own, self._model.trace(others).outputs)]
            patched = self._patch(others, reference, self.graph.mask(edges))
            after = (x.describe_changed(out) for x, out in zip(rows.scorers, patched, strict=True))
            return [*map(Changed, *scores, after)]

        found = self._in_passes(one_pass, contrasts)
        require_finite([each.scores for each in found])
        return found

    def _record(self, rows: PassInputs) -> tuple[_Outputs, Reference]:
        with recording(*self._layers) as reference:
            return self._model.trace(rows).outputs, reference

    def _patch(self, rows: PassInputs, reference: Reference, mask: Floats) -> _Outputs:
        with PatchedStream(*self._layers, reference, mask):
            return self._model.trace(rows).outputs

    @torch.inference_mode(False)
    def _in_passes(
        self, one_pass: Callable[[Sequence[Contrast]], list[Result]], contrasts: Sequence[Contrast]
    ) -> list[Result]:
        found: list[Result] = []
        for some in self._passes(contrasts):
            found += self._model.run_or_diagnose(partial(one_pass, some))
        return found

    def _passes(self, contrasts: Sequence[Contrast]) -> Iterator[Sequence[Contrast]]:
        """A CPU that runs out of memory raises no error, so too long a text is refused first."""
        token_bytes = self.graph.bytes_for_a_token(self._model.stack.config.hidden_size)
        on_cpu = self._model.device.type == "cpu"
        needed = token_bytes * max(sum(len(r.encoding) for r in x.scorer.rows) for x in contrasts)
        if on_cpu and needed > usable_memory():
            raise SentenceError(
                f"patching its edges takes about {format_size(needed)}, more than this machine's "
                "memory; use shorter texts"
            )
        budget = _PASS_BYTES_ON_CPU if on_cpu else _PASS_BYTES_ON_GPU
        return in_passes(self._model, contrasts, budget // token_bytes)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _check_or_refuse(self) -> None:
        model = self._model
        try:
            self._layers = find_layers(model.stack, model.dtype, model.device)
            self._check()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise unsupported(model.name, first_line(error)) from error

    def _check(self) -> None:
        """All edges must give the text's logits, and none the counterfactual's. So must all but
        the input's, or else the text reaches some receiver by a way that is no edge.
        """
        model, graph = self._model, self.graph
        tokens, objective = model.trial_sentence()
        objective = objective._replace(counterfactual=tuple(tokens["id"][::-1].tolist()))
        settings = Settings(model.name, weights="gradient", predictor=model.task.predictor)
        contrast = [Contrast.of(model, tokens, objective, settings)]
        rows, (other, reference) = _rows(contrast), self._record(_rows(contrast, other=True))
        own, (senders, _) = model.trace(rows).outputs, graph.ends(graph.edges)
        tolerance = _TOLERANCE if model.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
        trials = {
            "keeping all edges does not give the text's score": (graph.edges, own),
            "keeping no edge does not give the counterfactual's score": (graph.edges[:0], other),
            "its layers read the text by other ways than its edges": (
                graph.edges[senders > 0],
                other,
            ),
        }
        for fault, (edges, expected) in trials.items():
            found = self._patch(rows, reference, graph.mask(edges))
            if not _distance(found, expected) <= tolerance * _distance(own, other):
                raise ModelError(fault)


def _rows(contrasts: Sequence[Contrast], *, other: bool = False) -> PassInputs:
    return PassInputs([each.other if other else each.scorer for each in contrasts])


def _scored(rows: PassInputs, outputs: _Outputs) -> Tensor:
    return torch.stack([each.score(x) for each, x in zip(rows.scorers, outputs, strict=True)])


def _distance(ours: _Outputs, theirs: _Outputs) -> float:
    """Between one sentence's logits. A softmax ignores what they all share."""
    difference = ours[0][0] - theirs[0][0]
    if difference.shape[-1] > 2:
        difference = difference - difference.mean()
    return float(difference.norm())
