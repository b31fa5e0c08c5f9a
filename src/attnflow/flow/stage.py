"""From the model's weights to flows and scores. `show`, `run`, workers and `evaluate` call this."""

from typing import NamedTuple

from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import missing_prediction
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.wording import head_name
from attnflow.core.text.records import Encoding
from attnflow.errors import AttnflowError, SentenceError, SolverError
from attnflow.flow.heads import HeadFlows, solve_heads
from attnflow.flow.scores import methods
from attnflow.flow.scores.stack import ScoreInputs, Scores
from attnflow.flow.warmup import warm_up, warm_up_scores
from attnflow.flow.weights import Block, blocks_of

# The scores of an answer's steps in one network: by method, (step, node). A node that a step has
# not read has NaN.
StepScores = dict[str, Floats]


class Solved(NamedTuple):
    """All that the solver knows of a block's N networks. `flow/results.py` keeps a part of it."""

    flows: HeadFlows
    scores: dict[str, Scores]
    steps: list[StepScores]  # For each network. Steps with their own weights are added later.
    failures: dict[int, AttnflowError]  # by network


def warm_up_for(spec: NetworkSpec) -> None:
    warm_up()
    if spec.count_solves(1):
        warm_up_scores()


def solve(spec: NetworkSpec, block: Block, *, with_flows: bool = True) -> Solved:
    """Without `with_flows`, the networks are only built and scored, which is quick."""
    settings = spec.settings
    warm_up_for(spec)
    flows = solve_heads(spec, block, with_flows=with_flows)
    inputs = ScoreInputs(spec, block, flows)
    scores = {name: getattr(methods, name.replace("-", "_"))(inputs) for name in settings.scores}
    steps: list[StepScores] = [{} for _ in block.heads]
    if settings.answers:
        steps = [_steps_within(spec, scores, n, tokens) for n, tokens in enumerate(block.tokens)]
        scores = {name: each.over_targets() for name, each in scores.items()}
    return Solved(flows, scores, steps, _failures(spec, block, flows))


def solve_sentence(
    spec: NetworkSpec,
    tensors: Floats,
    encoding: Encoding,
    head: int | None = None,
    *,
    with_flows: bool = True,
) -> Solved:
    """One `head` of one sentence, or all its heads. Raises the first failure, if any head fails."""
    (block,) = blocks_of(spec, tensors, [encoding], head)
    solved = solve(spec, block, with_flows=with_flows)
    for failure in solved.failures.values():
        raise failure
    return solved


def _failures(spec: NetworkSpec, block: Block, flows: HeadFlows) -> dict[int, AttnflowError]:
    failures: dict[int, AttnflowError] = {}
    if spec.settings.weighting.explains:
        for n, tokens in enumerate(block.tokens):
            if why := missing_prediction(tokens, spec.settings):
                failures[n] = SentenceError(why)
    for n, why in flows.failures().items():
        failures.setdefault(n, SolverError(f"{head_name(spec.settings, block.heads[n])}: {why}"))
    return failures


def _steps_within(
    spec: NetworkSpec, scores: dict[str, Scores], n: int, tokens: Encoding
) -> StepScores:
    """The steps that the whole answer's network `n` gives by itself. See also `flow/steps.py`."""
    if not spec.weighs_steps:  # Under plain attention, each step is one of the network's targets.
        return {name: scores[name].steps(n) for name in spec.step_scores}
    if spec.kind.is_single_step(tokens):
        return {name: each.over_targets().values[n, None] for name, each in scores.items()}
    return {}
