"""A function for each entry of `SCORES` in `core/options/scores.py`, with the same name."""

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import predictors
from attnflow.core.network.relevance import discount_attention_sink
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import shares
from attnflow.flow.scores import game, pairs
from attnflow.flow.scores.shapley import shapley as shapley_values
from attnflow.flow.scores.stack import ScoreInputs, Scores


def shapley(inputs: ScoreInputs) -> Scores:
    samples = inputs.settings.samples
    return Scores(*shapley_values(inputs.capacities, inputs.targets, samples=samples))


def leave_one_out(inputs: ScoreInputs) -> Scores:
    return Scores(game.leave_one_out(inputs.capacities, inputs.targets))


def solo(inputs: ScoreInputs) -> Scores:
    return Scores(game.solo(inputs.capacities, inputs.targets))


def pair_flow(inputs: ScoreInputs) -> Scores:
    return inputs.by_target(shares(inputs.pair_flows, axis=-2))


def rollout(inputs: ScoreInputs) -> Scores:
    return inputs.by_target(pairs.rollout(inputs.transitions))


def pair_flow_corrected(inputs: ScoreInputs) -> Scores:
    uniform = pairs.pair_flows(inputs.uniform_capacities, inputs.targets)
    return inputs.by_target(_corrected(inputs.pair_flows, uniform))


def rollout_corrected(inputs: ScoreInputs) -> Scores:
    uniform = pairs.rollout(inputs.uniform_capacities)
    return inputs.by_target(_corrected(pairs.rollout(inputs.capacities), uniform))


def gradient_flow(inputs: ScoreInputs) -> Scores:
    return Scores(_throughput(inputs.flows))


def gradient_rollout(inputs: ScoreInputs) -> Scores:
    layers = inputs.weights.mT + np.eye(inputs.weights.shape[-1])
    targets = inputs.per_network(predictors(inputs.flows.encodings, inputs.settings))
    return Scores(pairs.rollout(layers), targets=targets)


def net_flow(inputs: ScoreInputs) -> Scores:
    return Scores(_throughput(inputs.flows) - _throughput(inputs.flows.opposing))


def net_attention(inputs: ScoreInputs) -> Scores:
    return Scores(inputs.weights.sum((1, 2), dtype=np.float64))


def relevance(inputs: ScoreInputs) -> Scores:
    flows = inputs.flows
    assert flows.opposing
    residuals = flows.residuals - flows.opposing.residuals
    return Scores(inputs.block.weights.relevance(inputs.weights, residuals))


def relevance_flow(inputs: ScoreInputs) -> Scores:
    helping, opposing = inputs.flows, inputs.flows.opposing
    assert opposing
    first = (helping.attended_flows(slice(1)) - opposing.attended_flows(slice(1))).sum((1, 2))
    fed = helping.flow.nodes[:, 0] - opposing.flow.nodes[:, 0]
    if inputs.settings.splits_relevance:
        fed -= _residual_only_flow(helping) - _residual_only_flow(opposing)
    return Scores(discount_attention_sink(inputs.spec.triangular, fed, first))


def saliency(inputs: ScoreInputs) -> Scores:
    """A sink holds what concerns the whole image, not its own patch. So it gets the median."""
    patches = inputs.flows.encodings["image"][0]
    flows = inputs.flows.flow.nodes[:, :-1].mean(1) * patches
    return Scores(
        np.where(inputs.block.weights.sinks, np.median(flows[:, patches], -1)[:, None], flows)
    )


def sink(inputs: ScoreInputs) -> Scores:
    return Scores(inputs.block.weights.sinks.astype(float))


def cut_share(inputs: ScoreInputs) -> Scores:
    """Each token's share of the minimum cut, as the key of its edges."""
    flows, side = inputs.flows, inputs.flows.flow.source_side
    crossing = (flows.flow.edges * (side[:, :-1, :, None] & ~side[:, 1:, None])).sum(1)
    return Scores(np.nan_to_num(shares(crossing.sum(-1 if flows.keys_first else -2))))


def _residual_only_flow(flows: HeadFlows) -> Floats:
    """(N, T): the flow from each token that stays on the residual stream through every layer."""
    staying = np.einsum("nlii->nli", flows.edge_flows - flows.attended_flows())
    leaving = flows.flow.nodes[:, :-1]
    parts = np.divide(staying, leaving, out=np.zeros(leaving.shape), where=leaving > 0)
    return np.asarray(leaving[:, 0] * parts.prod(1))


def _corrected(values: Floats, uniform: Floats) -> Floats:
    return shares(np.divide(values, uniform, out=np.zeros(values.shape), where=uniform > 0), -2)


def _throughput(flows: HeadFlows | None) -> Floats:
    """(N, T): the flow through each position, summed over every level but the last."""
    assert flows
    return np.asarray(flows.flow.nodes[:, :-1].sum(1))
