"""Testing maps of an image: against the model, and against a mask of the object."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from attnflow.core.arrays import Bools, Floats
from attnflow.core.images.cells import corners
from attnflow.core.images.picture import Picture
from attnflow.core.network.predictors import predictors
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Record
from attnflow.errors import SentenceError
from attnflow.evaluation.masking import highest_first
from attnflow.evaluation.rankings import Case, Ranking
from attnflow.flow.stage import Solved
from attnflow.flow.weights import blocks_of

MEASURES, WITH_EVIDENCE = ("comprehensiveness",), ("iou", "peak_on_object")
FRACTIONS = (0.1, 0.3)
_CLASS_NUMBERS = 128  # A mask that is darker than this throughout is no picture of the object.
_OCCLUDED = 7  # Occlusion hides blocks of patches, at most so many each way.


class ImageCase(Case):
    """Every ranking gives a score for each token, as for text."""

    def solve(self, settings: Settings) -> Solved:
        return super().solve(replace(settings, images=self.settings.images))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of patches."""
        last = self.pieces.tokens[-1].removeprefix("r").split("c")
        return int(last[0]) + 1, int(last[1]) + 1

    @cached_property
    def _explained(self) -> Solved:
        chosen = {"preset": "explain", "scores": "saliency", "predictor": self.settings.predictor}
        return self.solve(Settings.from_options(**chosen))

    def saliency(self) -> Any:
        return self._explained.scores["saliency"].values[0]

    def node_relevance(self) -> Any:
        """The weights of `saliency`, with no flow: each node's positive relevance, likewise."""
        return self._sinks_aside(self._explained.flows.attention[0].sum(1).mean(0))

    def gradient_rollout_without_sinks(self) -> Any:
        return self._sinks_aside(self.score("gradient-rollout", "gradient"))

    def centre(self) -> Any:
        places = np.indices(self.shape).reshape(2, -1).T
        return self._for_tokens(-np.linalg.norm((places + 0.5) / self.shape - 0.5, axis=1))

    def last_attention(self) -> Any:
        encoding, spec = (
            self.pieces.encoding,
            self.model.info.network(replace(self.settings, weights="attention")),
        )
        (attention,) = spec.layout.sentences(self.edge_weights("attention")[0], [encoding])
        return attention[0, -1, predictors(encoding, self.settings)].mean(0)

    def legrad(self) -> Any:
        from attnflow.attention.images.legrad import legrad

        return legrad(self.model, self.experiments.scorer)

    def occlusion(self) -> Any:
        rows, columns = np.indices(self.shape).reshape(2, -1) * _OCCLUDED // np.c_[[*self.shape]]
        _, blocks = np.unique(rows * _OCCLUDED + columns, return_inverse=True)
        hidden = [frozenset(np.flatnonzero(blocks == n).tolist()) for n in range(blocks.max() + 1)]
        falls = self.experiments.intact.explained_score - self.hiding(hidden)[0]
        return self._for_tokens(falls[blocks])

    def _sinks_aside(self, scores: Floats) -> Any:
        chosen = {"preset": "explain", "scores": "sink", "predictor": self.settings.predictor}
        spec = self.model.info.network(
            replace(Settings.from_options(**chosen), images=self.settings.images)
        )
        (block,) = blocks_of(spec, self.edge_weights("relevance")[0], [self.pieces.encoding])
        return np.where(block.weights.sinks[0], np.median(scores[self.ordinary]), scores)

    def _for_tokens(self, of_patches: Floats) -> Any:
        return np.append(np.zeros(self.ordinary[0]), of_patches)


def _once_each_way(rank: Any) -> Ranking:
    return Ranking(rank, lambda n: (1, 1))


IMAGE_RANKINGS: Mapping[str, Ranking] = {
    "random": Ranking(ImageCase.random, lambda n: (0, 0)),
    "centre": Ranking(ImageCase.centre, lambda n: (0, 0)),  # type: ignore[arg-type]
    "last-layer-attention": Ranking(ImageCase.last_attention),  # type: ignore[arg-type]
    "rollout": Ranking(partial(Case.score, method="rollout", preset="abnar")),
    "gradient-rollout": _once_each_way(
        partial(Case.score, method="gradient-rollout", preset="gradient")
    ),
    "gradient-rollout-no-sinks": _once_each_way(ImageCase.gradient_rollout_without_sinks),
    "legrad": _once_each_way(ImageCase.legrad),
    "node-relevance": _once_each_way(ImageCase.node_relevance),
    "saliency": _once_each_way(ImageCase.saliency),
    "occlusion": Ranking(ImageCase.occlusion, lambda n: (min(n, _OCCLUDED**2) + 1, 0)),  # type: ignore[arg-type]
}


def measure_image(
    case: ImageCase, record: Record, names: Sequence[str]
) -> dict[str, tuple[float, ...]]:
    if case.pieces.error:
        raise SentenceError(case.pieces.error)
    mask = read_mask(record.evidence, case.pieces.images[0]) if record.evidence else None
    found = {}
    for name in names:
        scores = IMAGE_RANKINGS[name].rank(case)[case.ordinary]
        order = highest_first(scores)
        tops = [frozenset(order[: max(1, round(part * len(order)))]) for part in FRACTIONS]
        whole, *without = case.hiding([frozenset(), *tops])[1]
        of_mask = (
            ()
            if mask is None
            else _against(mask, scores.reshape(case.shape), corners(case.pieces.cells))
        )
        found[name] = (float(whole - np.mean(without)), *of_mask)
    return found


def read_mask(path: str, picture: Picture) -> Bools:
    """(y, x): where the mask is brighter than half of its brightest."""
    try:
        mask = np.asarray(Picture.of(Path(path)).pixels().convert("L"))
    except SentenceError as error:
        raise SentenceError(f"as to its mask, {error}") from None
    if mask.max() < _CLASS_NUMBERS and (mask.min() or len(np.unique(mask)) > 2):
        raise SentenceError("its mask holds class numbers; make the object white, the rest black")
    bright = np.asarray(mask > mask.max() / 2)
    if mask.shape != (picture.height, picture.width) or bright.all() or not bright.any():
        raise SentenceError(
            "its mask must be as large as its image, and bright on a dark, opaque ground"
        )
    return bright


def _against(mask: Bools, scores: Floats, boxes: Floats) -> tuple[float, float]:
    """As in Chefer et al. (2021): enlarge the map, divide it at its mean, and average the IoU of
    the object and of the background. Only what the model saw counts.
    """
    x0, y0, x1, y1 = np.round([*boxes[0, :2], *boxes[-1, 2:]]).astype(int)
    seen = mask[y0:y1, x0:x1]
    small = Image.fromarray(scores.astype(np.float32))
    large = np.asarray(small.resize(seen.shape[::-1], Image.Resampling.BILINEAR))
    found = large > large.mean()
    ious = [(a & b).sum() / max((a | b).sum(), 1) for a, b in ((found, seen), (~found, ~seen))]
    return float(np.mean(ious)), float(seen.flat[large.argmax()])
