"""Activation patching: how far a sentence's score falls when a part of the model gives the output
that it has on another text, the counterfactual.

Exact patching takes a forward pass for each part. Attribution patching (Syed et al. 2023) estimates
all of them from one gradient, as `(output - other output) . d score / d output`. With several
steps, that gradient is averaged on the line between the two texts' embeddings (Hanna et al. 2024).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.backward import Trace, gradients_of
from attnflow.attention.explaining.experiments import in_passes, require_finite
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.parts import Site, editing_parts
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.core.arrays import Floats, Ints
from attnflow.core.network.removal import EVERY_POSITION, MLP
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Encoding
from attnflow.errors import SentenceError

# Rows of layer, head or MLP, and position or EVERY_POSITION, which are all patched together.
Places = Sequence[Sequence[int]]


class Contrast(NamedTuple):
    """A sentence and its counterfactual. The sentence's scorer scores both, for the same label."""

    scorer: PredictionScorer
    other: PredictionScorer

    @classmethod
    def of(
        cls, model: GradientModel, encoding: Encoding, objective: Objective, settings: Settings
    ) -> "Contrast":
        other, settings = encoding.copy(), replace(settings, weights="gradient")
        other["id"] = objective.counterfactual
        contrast = cls(*(model.scorer_for(each, objective, settings) for each in (encoding, other)))
        contrast.scorer.require_prediction()
        return contrast

    @property
    def changed(self) -> Ints:
        """The positions at which the two texts have different tokens."""
        ours, theirs = (each.sentence.encoding["id"] for each in self)
        return np.flatnonzero(ours != theirs)


class Estimates(NamedTuple):
    parts: Ints  # (part, 2): the layer, and the head or MLP
    falls: Floats  # (part, position)
    score: float
    counterfactual_score: float


def estimate(model: GradientModel, contrasts: Sequence[Contrast], steps: int) -> list[Estimates]:
    """`contrasts` must be ordered by length, and are batched."""
    found: list[Estimates] = []
    for some in in_passes(model, contrasts):
        found += model.run_or_diagnose(partial(_estimate, model, some, steps))
    for each in found:
        require_finite([each.falls.sum(), each.score, each.counterfactual_score])
    return found


def exact_falls(model: GradientModel, contrast: Contrast, places: Places) -> list[float]:
    """The fall in the score when each of these places is patched alone."""
    (intact, *after), _ = patched(model, contrast, [[], *([place] for place in places)])
    return [intact.explained_score - each.explained_score for each in after]


def patched(
    model: GradientModel, contrast: Contrast, variants: Sequence[Places]
) -> tuple[list[Prediction], float]:
    """The prediction under each variant, and the counterfactual's own score."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def work() -> tuple[list[Prediction], float]:
        contrast.scorer.score(
            model.trace(PassInputs([contrast.scorer])).outputs[0]
        )  # Fixes the label.
        other, theirs = _record(model, PassInputs([contrast.other]))
        found, with_mlp = list[Prediction](), [site.layer for site in theirs if site.is_mlp]
        for layer, head, _ in chain.from_iterable(variants):
            if head == MLP and layer not in with_mlp:
                raise SentenceError(f"it has MLPs in the layers {with_mlp}, and none in {layer}")
        for some in in_passes(model, [(contrast.scorer, places) for places in variants]):
            rows = PassInputs([contrast.scorer] * len(some))
            with editing_parts(model, rows, partial(_patch, rows, [v for _, v in some], theirs)):
                found += map(contrast.scorer.describe_changed, model.trace(rows).outputs)
        return found, float(contrast.scorer.score(other.outputs[0]))

    found, other_score = model.run_or_diagnose(work)
    require_finite([other_score, *(each.explained_score for each in found)])
    return found, other_score


@torch.inference_mode(False)
def _estimate(model: GradientModel, contrasts: Sequence[Contrast], steps: int) -> list[Estimates]:
    scorers = [contrast.scorer for contrast in contrasts]
    rows = PassInputs(scorers)
    with torch.no_grad():
        own, ours = _record(model, rows)
        other, theirs = _record(model, PassInputs([contrast.other for contrast in contrasts]))
        scores = [
            [float(s.score(out)) for s, out in zip(scorers, each.outputs, strict=True)]
            for each in (own, other)
        ]
        changes = {site: ours[site].float() - theirs.pop(site).float() for site in ours}
    falls = {site: change.new_zeros(change.shape[:3]) for site, change in changes.items()}
    for step in range(steps):
        with torch.enable_grad():
            blend = partial(
                torch.lerp, end=other.embedded, weight=(step + 0.5 * (steps > 1)) / steps
            )
            trace, outputs = _record(model, rows, blend)
            total = [s.score(out) for s, out in zip(scorers, trace.outputs, strict=True)]
            slopes = gradients_of(total, [*outputs.values()])
        for site, slope in zip(outputs, slopes, strict=True):
            falls[site] += (changes[site] * slope).sum(-1) / steps
    parts, columns = [], []
    for site, each in falls.items():
        parts += [(site.layer, MLP if site.is_mlp else head) for head in range(each.shape[1])]
        padding = site.positions.start, rows.width - site.positions.stop
        columns.append(torch.nn.functional.pad(each, padding).mT.cpu())
    by_sentence = rows.fold_nodes(torch.cat(columns, -1)).mT.numpy()
    return [
        Estimates(np.array(parts), each[:, : len(scorer.sentence.encoding)], *both)
        for scorer, each, *both in zip(scorers, by_sentence, *scores, strict=True)
    ]


def _record(
    model: GradientModel, rows: PassInputs, edit: Callable[[Tensor], Tensor] = Tensor.clone
) -> tuple[Trace, dict[Site, Tensor]]:
    outputs: dict[Site, Tensor] = {}

    def keep(site: Site, output: Tensor) -> Tensor:
        outputs[site] = output
        return output.clone()  # The model may go on to change it in place.

    with editing_parts(model, rows, keep):
        return model.trace(rows, edit), outputs


def _patch(
    rows: PassInputs,
    variants: Sequence[Places],
    theirs: dict[Site, Tensor],
    site: Site,
    ours: Tensor,
) -> Tensor:
    marked, positions = (
        torch.zeros(ours.shape[:3], dtype=torch.bool),
        rows.positions[:, site.positions],
    )
    for row, variant in enumerate(rows.sentences):
        for layer, head, position in variants[variant]:
            if (layer, head == MLP) == (site.layer, site.is_mlp):
                marked[row, head] |= (positions[row] == position) | (position == EVERY_POSITION)
    if not marked.any():
        return ours
    return (
        theirs[site].repeat(len(variants), 1, 1, 1).where(marked[..., None].to(ours.device), ours)
    )
