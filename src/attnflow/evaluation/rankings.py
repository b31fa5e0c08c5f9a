"""The rankings under test. Each gives a sentence's tokens a score, and the highest comes first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.predictors import predictors
from attnflow.core.records import Encoding
from attnflow.core.scores import SCORES
from attnflow.core.settings import Settings
from attnflow.flow.stage import Solved, solve_stack


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the model shows of one sentence."""

    index: int
    encoding: Encoding
    settings: Settings
    attention: Floats  # (head, L, query, key)
    means: dict[str, Floats]  # (1, L, query, key): the mean of heads, for each of the weights
    gradient_norms: Floats

    def solve(self, weights: Floats, settings: Settings) -> Solved:
        """The flows to the positions that predict, unless the settings' target is `all`."""
        encoding = self.encoding.copy()
        if settings.target != "all":
            encoding["target"] = predictors(encoding, self.settings)
        heads = settings.head_ids(len(weights))
        return solve_stack(weights, encoding[None], heads, settings).checked()

    def score(self, method: str, preset: str) -> Any:
        """A score of the mean of heads, just as that preset stores it; summed over any targets."""
        settings = Settings.from_options(
            preset=preset, heads="mean", scores=method, predictor=self.settings.predictor
        ).predicting_from(str(self.settings.predictor))
        scores = self.solve(self.means[settings.weights], settings).scores[method]
        values = scores.values[0]
        return values if scores.targets is None else np.nansum(values[:, scores.targets[0]], -1)

    def inputs(self, preset: str) -> Any:
        """The flow through level 0, averaged over the heads."""
        flows = self.solve(self.attention, Settings.from_options(preset=preset)).flows
        return flows.flow.nodes[:, 0].mean(0)

    def last_attention(self) -> Any:
        return self.attention[:, -1, predictors(self.encoding, self.settings)].mean((0, 1))


RANKINGS: dict[str, Callable[[Evidence], Floats]] = {
    "random": lambda e: np.random.default_rng(e.index).random(len(e.encoding)),
    "last-layer-attention": Evidence.last_attention,
    "gradient-norm": lambda e: e.gradient_norms,
    "paper": lambda e: e.inputs("paper"),
    "heads": lambda e: e.inputs("heads"),
    **{
        name: partial(Evidence.score, method=name, preset=score.preset)
        for name, score in SCORES.items()
        if score.preset
    },
}
