"""A function for each record in `core/options/scores.py`, under its name."""

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import predictors
from attnflow.flow.heads import HeadFlows
from attnflow.flow.scores import game, pairs
from attnflow.flow.scores.shapley import shapley as shapley_values
from attnflow.flow.scores.stack import Scores, Stack


def shapley(stack: Stack) -> Scores:
    return Scores(*shapley_values(stack.capacities, stack.targets, samples=stack.settings.samples))


def leave_one_out(stack: Stack) -> Scores:
    return Scores(game.leave_one_out(stack.capacities, stack.targets))


def solo(stack: Stack) -> Scores:
    return Scores(game.solo(stack.capacities, stack.targets))


def pair_flow(stack: Stack) -> Scores:
    return stack.by_target(_normalised(stack.pair_flows))


def rollout(stack: Stack) -> Scores:
    return stack.by_target(pairs.rollout(stack.transitions))


def pair_flow_corrected(stack: Stack) -> Scores:
    even = pairs.pair_flows(stack.even_capacities, stack.targets)
    return stack.by_target(_corrected(stack.pair_flows, even))


def rollout_corrected(stack: Stack) -> Scores:
    even = pairs.rollout(stack.even_capacities)
    return stack.by_target(_corrected(pairs.rollout(stack.capacities), even))


def gradient_flow(stack: Stack) -> Scores:
    return Scores(_throughput(stack.flows))


def gradient_rollout(stack: Stack) -> Scores:
    layers = stack.weights.mT + np.eye(stack.weights.shape[-1])
    targets = stack.for_each(predictors(stack.flows.encodings, stack.settings))
    return Scores(pairs.rollout(layers), targets=targets)


def net_flow(stack: Stack) -> Scores:
    return Scores(_throughput(stack.flows) - _throughput(stack.flows.opposing))


def net_attention(stack: Stack) -> Scores:
    return Scores(stack.weights.sum((1, 2), dtype=np.float64))


def relevance(stack: Stack) -> Scores:
    """The mean of a token's own part, and of all that attention reads at its position.

    Where the first token gathers the text, the others rank better by all that passes through their
    positions. Elsewhere that would favour the word that the model predicts from. A source token
    ranks best by what the decoder reads of it.

    The residual stream belongs to no head, so a single head's score leaves it out.
    """
    kept = stack.flows.encodings["kept"]
    read = np.einsum("nlqk,nq->nlk", stack.weights, stack.for_each(kept), dtype=np.float64)
    assert stack.flows.opposing
    residuals = stack.flows.residuals - stack.flows.opposing.residuals
    passing = read if stack.spec.scores_own_edges else read + residuals
    values = (passing[:, 0] + read.sum(1)) / 2
    if depth := stack.settings.encoder_layers:
        decoded = (passing[:, depth] + read.sum(1)) / 2
        values = np.where(stack.flows.encodings["decoded"], decoded, read[:, depth:].sum(1))
    elif stack.settings.predictor == "first":
        values[:, 1:] = passing.mean(1)[:, 1:]
    return Scores(_but_the_sink(stack, values, read[:, 0]) * kept)


def relevance_flow(stack: Stack) -> Scores:
    helping, opposing = stack.flows, stack.flows.opposing
    assert opposing
    first = (helping.attended_flows(slice(1)) - opposing.attended_flows(slice(1))).sum((1, 2))
    fed = helping.flow.nodes[:, 0] - opposing.flow.nodes[:, 0]
    if stack.spec.scores_own_edges:
        fed -= _never_attended(helping) - _never_attended(opposing)
    return Scores(_but_the_sink(stack, fed, first))


def _never_attended(flows: HeadFlows) -> Floats:
    """(N, T): the flow from each token that stays on the residual stream all the way up."""
    staying = np.einsum("nlii->nli", flows.edge_flows - flows.attended_flows())
    leaving = flows.flow.nodes[:, :-1]
    parts = np.divide(staying, leaving, out=np.zeros(leaving.shape), where=leaving > 0)
    return np.asarray(leaving[:, 0] * parts.prod(1))


def _but_the_sink(stack: Stack, whole: Floats, first_layer: Floats) -> Floats:
    """Past layer 0, a decoder's first position is where idle attention goes, and says much the
    same whatever its word.
    """
    if stack.spec.causal:
        whole[:, 0] = first_layer[:, 0]
    return whole


def _normalised(values: Floats) -> Floats:
    """Each token's part of its target's sum; NaN if nothing reaches that target."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values / values.sum(-2, keepdims=True))


def _corrected(values: Floats, even: Floats) -> Floats:
    return _normalised(np.divide(values, even, out=np.zeros(values.shape), where=even > 0))


def _throughput(flows: HeadFlows | None) -> Floats:
    """(N, T): the flow through each position, summed over every level but the last."""
    assert flows
    return np.asarray(flows.flow.nodes[:, :-1].sum(1))
