"""The rankings under test. Each gives a sentence's tokens a score, and the highest comes first."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import predictors
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.options.weightings import WEIGHTINGS
from attnflow.core.text.records import Tokenized
from attnflow.errors import SentenceError
from attnflow.evaluation.masking import Masked
from attnflow.flow.stage import Solved, solve_sentence

if TYPE_CHECKING:
    from attnflow.attention.explaining.experiments import Experiments
    from attnflow.attention.explaining.model import GradientModel

STEPS = 16  # of integrated gradients


@dataclass(frozen=True, eq=False)
class Case:
    """One sentence, with its model's results, each computed when first needed."""

    pieces: Tokenized
    settings: Settings
    model: "GradientModel"
    _weights: dict[tuple[str, Any], tuple[Floats, Any]] = field(default_factory=dict)
    _hidden: dict[Masked, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def experiments(self) -> "Experiments":
        from attnflow.attention.explaining.experiments import Experiments

        return Experiments(self.model, self.pieces.encoding, self.pieces.objective, self.settings)

    @cached_property
    def ordinary(self) -> Any:
        """The positions to rank and hide: no special or answer token, and no predicted mask."""
        encoding = self.pieces.encoding
        gaps = (
            encoding["mask"] & predictors(encoding, self.settings) & self.model.task.predicts_tokens
        )
        return np.flatnonzero(~encoding["special"] & ~encoding["answer"] & ~gaps)

    def hiding(self, maskings: list[Masked]) -> tuple[Floats, Floats]:
        """The explained score and the confidence, with each set of `ordinary` tokens hidden."""
        if new := [masked for masked in maskings if masked not in self._hidden]:
            shown = np.ones((len(new), len(self.pieces.encoding)))
            for variant, masked in zip(shown, new, strict=True):
                variant[self.ordinary[list(masked)]] = 0
            self._hidden.update(zip(new, np.transpose(self.experiments.hiding(shown)), strict=True))
        scores, confidences = np.transpose([self._hidden[masked] for masked in maskings])
        return scores, confidences

    def edge_weights(self, weights: str, heads: Any = "mean") -> tuple[Floats, Any]:
        """The tensors that a run would get from the model, and any explanation."""
        if (weights, heads) not in self._weights:
            settings = replace(self.settings, weights=weights, heads=heads)
            self.model.check_weighting(settings)
            spec, asked = self.model.info.network(settings), self.experiments.scorer.objective
            tensors, (explanation,) = self.model.edge_weights(spec, [self.pieces.encoding], [asked])
            self._weights[weights, heads] = tensors, explanation
        return self._weights[weights, heads]

    def solve(self, settings: Settings) -> Solved:
        """The flows to the positions that predict, unless the settings' target is `all`."""
        encoding = self.pieces.encoding.copy()
        has_sink = self.model.info.parks_attention and self.pieces.spans[0] is None
        if has_sink and not settings.weighting.explains:  # As a run does by default.
            settings, encoding["kept"][0] = replace(settings, drop="first"), False
        encoding["target"] = predictors(encoding, self.settings)
        if self.settings.predictor != "target":
            encoding["target"] |= encoding["kept"] & (settings.target == "all")
        spec = self.model.info.network(
            replace(settings, encoder_layers=self.settings.encoder_layers)
        )
        return solve_sentence(
            spec, self.edge_weights(settings.weights, settings.heads)[0], encoding
        )

    def score(self, method: str, preset: str) -> Any:
        """A score of the mean of heads, as `preset` stores it; summed over any targets."""
        settings = Settings.from_options(
            preset=preset, heads="mean", scores=method, predictor=self.settings.predictor
        ).predicting_from(str(self.settings.predictor))
        scores = self.solve(settings).scores[method]
        values = scores.values[0]
        return values if scores.targets is None else np.nansum(values[:, scores.targets[0]], -1)

    def input_flows(self, preset: str) -> Any:
        """The flow through level 0, averaged over the heads."""
        flows = self.solve(Settings.from_options(preset=preset)).flows
        return flows.flow.nodes[:, 0].mean(0)

    def random(self) -> Any:
        """Seeded by the tokens, so that the corpus's order makes no difference."""
        ids = self.pieces.encoding["id"].tolist()
        return np.random.default_rng(ids).random(len(ids))

    def last_attention(self) -> Any:
        encoding, layout = self.pieces.encoding, self.model.info.layout
        (attention,) = layout.sentences(self.edge_weights("attention")[0], [encoding])
        return attention[0, -1, predictors(encoding, self.settings)].mean(0)

    def integrated_gradients(self) -> Any:
        """From all ordinary tokens hidden to none, by Gauss-Legendre quadrature."""
        points, weights = np.polynomial.legendre.leggauss(STEPS)
        shown = np.ones((STEPS, len(self.pieces.encoding)))
        shown[:, self.ordinary] = (points[:, None] + 1) / 2
        return weights / 2 @ self.experiments.gradients(shown)

    def occlusion(self) -> Any:
        """The fall in the score when that token alone is hidden."""
        falls = np.zeros(len(self.pieces.encoding))
        scores, _ = self.hiding([frozenset([n]) for n in range(len(self.ordinary))])
        falls[self.ordinary] = self.experiments.intact.explained_score - scores
        return falls

    def alti(self) -> Any:
        from attnflow.attention.explaining.alti import alti

        scorer = self.experiments.scorer
        return alti(self.model, scorer)[scorer.sentence.predicting].sum(0)


class Ranking(NamedTuple):
    rank: Callable[[Case], Floats]
    # From the number of ordinary tokens to the numbers of forward and backward passes.
    passes: Callable[[int], tuple[int, int]] = lambda n: (1, 0)
    # Raises `ModelError` or `SentenceError` if the method does not suit the model.
    check: Callable[["GradientModel", Settings], None] = lambda model, settings: None


def _of_score(name: str, preset: str) -> Ranking:
    weights = PRESETS[preset].get("weights", "attention")

    def check(model: "GradientModel", settings: Settings) -> None:
        model.check_weighting(replace(settings, weights=weights))
        if not WEIGHTINGS[weights].explains:
            _check_plain(model, settings)

    return Ranking(
        partial(Case.score, method=name, preset=preset),
        lambda n: (1, int(WEIGHTINGS[weights].explains)),
        check,
    )


def _check_plain(model: "GradientModel", settings: Settings) -> None:
    if settings.dtype == "float16" and model.info.parks_attention:
        raise SentenceError("float16 rounds away the attention that a decoder's sink leaves")


def _check_one_sided(model: "GradientModel", settings: Settings) -> None:
    _check_plain(model, settings)
    if settings.encoder_layers:
        raise SentenceError("an encoder-decoder has no query-to-key network")


def _check_alti(model: "GradientModel", settings: Settings) -> None:
    from attnflow.attention.explaining.alti import alti

    alti(model, model.scorer_for(*model.trial_sentence(), settings))


RANKINGS: dict[str, Ranking] = {
    "random": Ranking(Case.random, lambda n: (0, 0)),
    "last-layer-attention": Ranking(Case.last_attention),
    "gradient-norm": Ranking(
        lambda case: case.edge_weights("gradient")[1].gradient_norms, lambda n: (1, 1)
    ),
    "paper": Ranking(lambda case: case.input_flows("paper"), check=_check_one_sided),
    "heads": Ranking(lambda case: case.input_flows("heads"), check=_check_plain),
    **{name: _of_score(name, score.preset) for name, score in SCORES.items() if score.preset},
    "integrated-gradients": Ranking(Case.integrated_gradients, lambda n: (STEPS, STEPS)),
    "occlusion": Ranking(Case.occlusion, lambda n: (n + 1, 0)),
    "alti": Ranking(Case.alti, check=_check_alti),
}
