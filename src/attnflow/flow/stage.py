"""From the model's weights to flows and scores. `show`, `run`, workers and `evaluate` call this."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import missing_predictions
from attnflow.core.network.spec import Block, NetworkSpec
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding
from attnflow.errors import AttnflowError, SentenceError, SolverError
from attnflow.flow.heads import HeadFlows, solve_heads
from attnflow.flow.scores import methods
from attnflow.flow.scores.stack import ScoreInputs, Scores
from attnflow.flow.warmup import warm_up, warm_up_scores


class Solved(NamedTuple):
    flows: HeadFlows
    scores: dict[str, Scores]
    failures: dict[int, AttnflowError]  # by network
    # By method, the (step, node) scores of each answer that needs no weights for its steps.
    steps: dict[str, dict[int, Floats]]


def warm_up_for(settings: Settings) -> None:
    warm_up()
    if settings.count_solves(1):
        warm_up_scores()


def solve(spec: NetworkSpec, block: Block, *, with_flows: bool = True) -> Solved:
    """Without `with_flows`, the networks are only built and scored, which is quick."""
    settings = spec.settings
    warm_up_for(settings)
    flows = solve_heads(spec, block, with_flows=with_flows)
    inputs = ScoreInputs(spec, block, flows)
    scores = {name: getattr(methods, name.replace("-", "_"))(inputs) for name in settings.scores}
    failures: dict[int, AttnflowError] = {
        n: SentenceError(why) for n, why in _missing_predictions(block, settings).items()
    }
    for n, why in flows.failures().items():
        failures.setdefault(n, SolverError(f"{settings.head_name(block.heads[n])}: {why}"))
    steps = _steps(settings, block, scores) if settings.answers else {}
    if settings.answers:
        scores = {name: each.over_targets() for name, each in scores.items()}
    return Solved(flows, scores, failures, steps)


def _missing_predictions(block: Block, settings: Settings) -> dict[int, str]:
    if not block.pooled:
        return missing_predictions(block.nodes, settings)
    each = (missing_predictions(tokens[None], settings) for tokens in block.tokens)
    return {n: why[0] for n, why in enumerate(each) if why}


def _steps(
    settings: Settings, block: Block, scores: dict[str, Scores]
) -> dict[str, dict[int, Floats]]:
    """Under plain attention a step is a target. With gradients `score_step` scores each step,
    except that between spans an answer of one sentence is its own step.
    """
    networks = range(len(block.heads))
    if settings.pooled and settings.weighting.explains:
        single = np.broadcast_to(block.nodes["answer_span"][:, -1] == 0, len(networks))
        return {
            name: {n: each.over_targets().values[n, None] for n in networks if single[n]}
            for name, each in scores.items()
            if single.any()
        }
    return {
        name: {n: each.steps(n) for n in networks}
        for name, each in scores.items()
        if each.targets is not None and not (settings.pooled or settings.weighting.explains)
    }


def solve_sentence(
    spec: NetworkSpec,
    tensors: Floats,
    encoding: Encoding,
    head: int | None = None,
    *,
    with_flows: bool = True,
) -> Solved:
    """One `head` of one sentence, or all its heads. Raises the first failure, if any head fails."""
    (block,) = spec.blocks(tensors, [encoding], head)
    solved = solve(spec, block, with_flows=with_flows)
    for failure in solved.failures.values():
        raise failure
    return solved


def score_step(
    spec: NetworkSpec, tensors: Floats, encoding: Encoding, head: int | None = None
) -> dict[str, Floats]:
    """By method, (head, node): the scores of one step of an answer."""
    needed = any(SCORES[name].needs_closest_flow for name in spec.settings.scores)
    scores = solve_sentence(spec, tensors, encoding, head, with_flows=needed).scores
    return {name: each.values for name, each in scores.items()}
