"""The scores that `--scores` names, for a stack of solved heads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.predictors import predictors
from attnflow.core.settings import Settings
from attnflow.flow.heads import HeadFlows
from attnflow.flow.network import adjust, orient
from attnflow.flow.scores.cost import count_solves
from attnflow.flow.scores.game import leave_one_out, solo
from attnflow.flow.scores.pairs import pair_flows, rollout
from attnflow.flow.scores.shapley import shapley
from attnflow.flow.warmup import warm_up_scores


class Scores(NamedTuple):
    """One method's scores for a stack of networks."""

    values: Floats
    """(N, token); or (N, token, target position) for a method that has `targets`."""
    errors: Floats | None = None
    targets: Bools | None = None
    """(N, T): the target positions whose columns were computed."""

    def series(self, n: int) -> Floats:
        """(4, rows): network `n`'s position, target, score and error, with NaN for none."""
        positions = np.arange(self.values.shape[1])
        if self.targets is None:
            errors = np.nan if self.errors is None else self.errors[n]
            columns = np.broadcast_arrays(positions, np.nan, self.values[n], errors)
        else:
            targets = np.flatnonzero(self.targets[n])
            values = self.values[n].T[targets]
            columns = np.broadcast_arrays(positions, targets[:, None], values, np.nan)
        return np.reshape(columns, (4, -1))


def score_heads(weights: Floats, flows: HeadFlows, settings: Settings) -> dict[str, Scores]:
    """The scores of `flows`, solved from `weights` as the model gave them.

    A network that has no flow is scored as an empty one; its sentence fails.
    """
    if count_solves(settings, 1):
        warm_up_scores()
    stack = _Stack(weights, flows, settings)
    return {name: _METHODS[name](stack) for name in settings.scores}


@dataclass(frozen=True, eq=False)
class _Stack:
    weights: Floats
    flows: HeadFlows
    settings: Settings

    @cached_property
    def capacities(self) -> Floats:
        return orient(self.where_solved(self.flows.attention), self.flows.keys_first)

    @cached_property
    def even_capacities(self) -> Floats:
        """Those of a decoder whose every query attends evenly to itself and what came before."""
        allowed = np.tri(self.capacities.shape[-1])
        even = np.broadcast_to(allowed / allowed.sum(-1, keepdims=True), self.capacities.shape)
        return adjust(even, self.flows.encodings["kept"], self.settings.residual, True).mT

    @cached_property
    def pair_flows(self) -> Floats:
        return pair_flows(self.capacities, self.targets)

    @property
    def targets(self) -> Bools:
        return self.for_each(self.flows.encodings["target"])

    def for_each(self, flags: Bools) -> Bools:
        return np.broadcast_to(flags, (len(self.weights), flags.shape[-1]))

    def where_solved(self, edges: Floats) -> Floats:
        return np.where(np.isnan(self.flows.flow.value)[:, None, None, None], 0.0, edges)

    def by_target(self, pairs: Floats) -> Scores:
        return Scores(pairs, targets=self.targets)


def _normalised(pairs: Floats) -> Floats:
    """Each token's part of its target's sum; NaN if nothing reaches that target."""
    with np.errstate(invalid="ignore"):
        return np.asarray(pairs / pairs.sum(-2, keepdims=True))


def _corrected(pairs: Floats, even: Floats) -> Floats:
    return _normalised(np.divide(pairs, even, out=np.zeros(pairs.shape), where=even > 0))


def _throughput(flows: HeadFlows | None) -> Floats:
    """(N, T): the flow through each position, summed over every level but the last."""
    assert flows
    return np.asarray(flows.flow.nodes[:, :-1].sum(1))


def _gradient_rollout(stack: _Stack) -> Scores:
    layers = orient(stack.where_solved(stack.weights), True) + np.eye(stack.weights.shape[-1])
    return Scores(
        rollout(layers), targets=stack.for_each(predictors(stack.flows.encodings, stack.settings))
    )


_METHODS: dict[str, Callable[[_Stack], Scores]] = {
    "shapley": lambda s: Scores(*shapley(s.capacities, s.targets, samples=s.settings.samples)),
    "leave-one-out": lambda s: Scores(leave_one_out(s.capacities, s.targets)),
    "solo": lambda s: Scores(solo(s.capacities, s.targets)),
    "pair-flow": lambda s: s.by_target(_normalised(s.pair_flows)),
    "rollout": lambda s: s.by_target(rollout(s.capacities)),
    "pair-flow-corrected": lambda s: s.by_target(
        _corrected(s.pair_flows, pair_flows(s.even_capacities, s.targets))
    ),
    "rollout-corrected": lambda s: s.by_target(
        _corrected(rollout(s.capacities), rollout(s.even_capacities))
    ),
    "gradient-flow": lambda s: Scores(_throughput(s.flows)),
    "gradient-rollout": _gradient_rollout,
    "net-flow": lambda s: Scores(_throughput(s.flows) - _throughput(s.flows.opposing)),
    "net-attention": lambda s: Scores(s.where_solved(s.weights).sum((1, 2), dtype=np.float64)),
}
