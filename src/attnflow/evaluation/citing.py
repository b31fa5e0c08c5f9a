"""Testing rankings of spans: how far an answer's log-probability falls without their top spans."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.span_nodes import SPANS
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.settings import Settings
from attnflow.core.text.context import without
from attnflow.core.text.records import Record, Tokenized
from attnflow.errors import SentenceError
from attnflow.evaluation.gold import gold_words
from attnflow.evaluation.masking import highest_first
from attnflow.flow.stage import Solved, solve_sentence
from attnflow.flow.weights import blocks_of

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel

MEASURES, WITH_EVIDENCE = ("fall_without_1", "fall_without_3"), ("cited_first",)
# As in ContextCite (Cohen-Wang et al. 2024).
ABLATIONS, _PENALTY = 32, 0.01


@dataclass(frozen=True, eq=False)
class SpanCase:
    """One prompt and its answer, with the model's results, each computed when first needed."""

    pieces: Tokenized
    settings: Settings
    model: "GradientModel"
    _chances: dict[frozenset[int], Floats] = field(default_factory=dict)

    @cached_property
    def ordinary(self) -> list[int]:
        """The spans to rank and delete."""
        present = SPANS.level(self.pieces.encoding)["kept"]
        return [
            n
            for n, span in enumerate(self.pieces.text_spans)
            if present[n] and span.start is not None
            if self.settings.context_field in (None, span.field)
        ]

    def log_probabilities(self, deleted: Iterable[int] = ()) -> Floats:
        """Of each token of the answer, with the tokens of these spans deleted from the prompt."""
        if (key := frozenset(deleted)) not in self._chances:
            shorter = without(self.pieces.encoding, np.isin(self.pieces.encoding["span"], [*key]))
            if shorter is None:
                raise SentenceError("without its spans no prompt is left; add --start-token")
            self._chances[key] = self.model.log_probabilities(
                shorter, self.pieces.objective, self.settings
            )
        return self._chances[key]

    def fall(self, deleted: Iterable[int]) -> float:
        return float(self.log_probabilities().sum() - self.log_probabilities(deleted).sum())

    def random(self) -> Floats:
        return self._rng().random(len(self.ordinary))

    def mean_attention(self) -> Floats:
        """From the positions that predict the answer, over all layers and heads."""
        encoding = self.pieces.encoding.copy()
        encoding["span"][encoding["target"]] = encoding["span"][-1]
        encoding["span"][-1] -= 1  # It predicts nothing, so it joins the template.
        spec = self.model.info.network(replace(self.settings, weights="attention", scores=()))
        tensors, _ = self.model.edge_weights(spec, [encoding], [self.pieces.objective])
        (block,) = blocks_of(spec, tensors, [encoding])
        return np.asarray(block.weights.signed[0, 0, :, -1].sum(0)[self.ordinary])

    def score(self, method: str) -> Floats:
        return np.asarray(self._solved.scores[method].values[0, self.ordinary])

    def leave_one_out(self) -> Floats:
        return np.array([self.fall([span]) for span in self.ordinary])

    def ablation_lasso(self) -> Floats:
        """Delete random halves of the spans, and fit a lasso to the answer's log-odds."""
        kept = self._rng().random((ABLATIONS, len(self.ordinary))) < 0.5
        chances = [self.log_probabilities(np.array(self.ordinary)[~row].tolist()) for row in kept]
        whole = np.minimum(np.sum(chances, 1), -1e-12)
        return lasso(kept, (whole - np.log(-np.expm1(whole))) / len(chances[0]), _PENALTY)

    @cached_property
    def _solved(self) -> Solved:
        spec = self.model.info.network(replace(self.settings, **PRESETS["cite"]))
        tensors, _ = self.model.edge_weights(spec, [self.pieces.encoding], [self.pieces.objective])
        return solve_sentence(spec, tensors, self.pieces.encoding)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.pieces.encoding["id"].tolist())


class SpanRanking(NamedTuple):
    rank: Callable[[SpanCase], Floats]
    passes: Callable[[int], tuple[int, int]]  # From the number of spans: forward and backward.


SPAN_RANKINGS: Mapping[str, SpanRanking] = {
    "random": SpanRanking(SpanCase.random, lambda n: (0, 0)),
    "mean-attention": SpanRanking(SpanCase.mean_attention, lambda n: (1, 0)),
    **{
        name: SpanRanking(partial(SpanCase.score, method=name), lambda n: (1, 1))
        for name in PRESETS["cite"]["scores"]
    },
    "leave-one-out": SpanRanking(SpanCase.leave_one_out, lambda n: (n + 1, 0)),
    "ablation-lasso": SpanRanking(SpanCase.ablation_lasso, lambda n: (ABLATIONS, 0)),
}


def measure_spans(case: SpanCase, record: Record, names: list[str]) -> dict[str, tuple[float, ...]]:
    if case.pieces.error:
        raise SentenceError(case.pieces.error)
    if not case.ordinary:
        context = case.settings.context_field
        raise SentenceError(f"it has no span in {context}" if context else "it has no span")
    gold, measures = _gold_spans(record, case) if record.evidence else None, {}
    for name in names:
        order = [case.ordinary[n] for n in highest_first(SPAN_RANKINGS[name].rank(case))]
        hit = () if gold is None else (float(order[0] in gold),)
        measures[name] = (case.fall(order[:1]), case.fall(order[:3]), *hit)
    return measures


def lasso(features: Bools, outcomes: Floats, penalty: float) -> Floats:
    """The coefficients, by coordinate descent on standardised features.

    >>> features = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    >>> lasso(features, features @ np.array([4.0, 0.1]), 0.5).tolist()
    [3.0, 0.0]
    """
    spreads = np.where(features.std(0) > 0, features.std(0), 1)
    columns, left = ((features - features.mean(0)) / spreads).T, outcomes - outcomes.mean()
    weights = np.zeros(len(columns))
    for _ in range(1000):
        before = weights.copy()
        for n, column in enumerate(columns):
            free = weights[n] + column @ left / len(left)
            weights[n] = np.sign(free) * max(abs(free) - penalty, 0)
            left = left - column * (weights[n] - before[n])
        if abs(weights - before).max() < 1e-8:
            break
    return np.asarray(weights / spreads)


def _gold_spans(record: Record, case: SpanCase) -> set[int]:
    marked, pieces = gold_words(record, case.pieces), case.pieces
    owners = zip(pieces.encoding["span"].tolist(), pieces.word_indices, strict=True)
    gold = {span for span, word in owners if word is not None and marked[word]} & {*case.ordinary}
    if not gold:
        raise SentenceError("its evidence is in none of the spans that are ranked")
    return gold
