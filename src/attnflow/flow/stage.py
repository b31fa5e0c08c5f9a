"""From the model's weights to flows and scores. `show`, `run`, workers and `evaluate` call this."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from attnflow.core.arrays import Floats
from attnflow.core.network.layout import Layout
from attnflow.core.network.predictors import unpredictable
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding
from attnflow.errors import AttnflowError, SentenceError, SolverError
from attnflow.flow.heads import HeadFlows, merge_heads, solve_heads
from attnflow.flow.scores import methods
from attnflow.flow.scores.stack import Scores, Stack
from attnflow.flow.warmup import warm_up, warm_up_scores
from attnflow.version import MATHS_VERSION


class Solved(NamedTuple):
    flows: HeadFlows
    scores: dict[str, Scores]
    failures: dict[int, AttnflowError]  # by network
    # By method, where one network holds every step of an answer: each one's (step, token).
    steps: dict[str, list[Floats]]

    def checked(self) -> Self:
        """For the heads of one sentence, which fails if any of them does."""
        for failure in self.failures.values():
            raise failure
        return self


def warm_up_for(settings: Settings) -> None:
    warm_up()
    if settings.count_solves(1):
        warm_up_scores()


def solve_stack(
    weights: Floats,
    encodings: Encoding,
    heads: Sequence[int],
    settings: Settings,
    maths: int = MATHS_VERSION,
    *,
    layout: Layout | None = None,
    drained: bool = True,
) -> Solved:
    """`weights` is (N, L, query, key) or, with a `layout`, one of its blocks (N, L, pair). A joint
    network has an axis of real heads before L. `encodings` is (N, T) or (1, T), and `heads` has N
    entries. Conserved weights come only as a block.
    """
    warm_up_for(settings)
    length, residuals = encodings.shape[-1], None
    if settings.weighting.conserved:
        weights, residuals = weights[..., :-length], weights[..., -length:]
        residuals = residuals[:, 0] if settings.joint else residuals
    if layout and settings.weighting.explains:  # Its scaling and scores need matrices.
        weights = layout.unpack(weights, length)
    flows = solve_heads(weights, encodings, settings, maths, residuals, drained=drained)
    causal, one_head = bool(layout and layout.triangular), settings.splits_relevance and maths > 2
    stack = Stack(merge_heads(weights, settings), flows, settings, causal, one_head)
    scores = {name: getattr(methods, name.replace("-", "_"))(stack) for name in settings.scores}
    failures: dict[int, AttnflowError] = {
        n: SentenceError(why) for n, why in unpredictable(encodings, settings).items()
    }
    for n, why in flows.failures().items():
        failures.setdefault(n, SolverError(f"{settings.head_name(heads[n])}: {why}"))
    steps = {}
    if settings.answers:
        aimed = [name for name, each in scores.items() if each.targets is not None]
        for name in () if settings.weighting.explains else aimed:
            steps[name] = [scores[name].steps(n) for n in range(len(weights))]
        scores = {name: each.over_targets() for name, each in scores.items()}
    return Solved(flows, scores, failures, steps)


class Alone(NamedTuple):
    """Solving all the heads of one sentence, from its tensors."""

    settings: Settings
    heads: Sequence[int]
    layout: Layout
    maths: int

    def solve(self, tensors: Floats, encoding: Encoding, *, drained: bool = True) -> Solved:
        ((_, block),) = self.layout.blocks(tensors, [encoding])
        weights = block.swapaxes(0, 1) if self.settings.joint else block[:, 0]
        given = (weights, encoding[None], self.heads, self.settings, self.maths)
        return solve_stack(*given, layout=self.layout, drained=drained).checked()

    def score(self, tensors: Floats, encoding: Encoding) -> dict[str, Floats]:
        """By method, (head, token): the scores of one step of an answer."""
        needed = any(SCORES[name].needs_closest_flow for name in self.settings.scores)
        scores = self.solve(tensors, encoding, drained=needed).scores
        return {name: each.values for name, each in scores.items()}
