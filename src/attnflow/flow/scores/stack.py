"""What a score is computed from, and what it gives."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.grouping import Grouping
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.flow.heads import HeadFlows
from attnflow.flow.network import adjust, orient
from attnflow.flow.scores import pairs
from attnflow.flow.weights import Block


class Scores(NamedTuple):
    """One method's scores for N networks of T tokens."""

    values: Floats
    """(N, token); or (N, token, target position) for a method that has `targets`."""
    errors: Floats | None = None
    targets: Bools | None = None
    """(N, T): the target positions whose columns were computed."""

    @classmethod
    def from_series(cls, networks: Floats, n_tokens: int) -> Self:
        """The inverse of `series`, for one sentence's networks. Non-target columns are NaN."""
        _, targets, values, errors = networks.swapaxes(0, 1).reshape(4, len(networks), -1, n_tokens)
        if np.isnan(targets).all():
            return cls(values[:, 0], None if np.isnan(errors).all() else errors[:, 0])
        marked = np.isin(np.arange(n_tokens), targets)
        pairs = np.full((len(networks), n_tokens, n_tokens), np.nan)
        pairs[..., marked] = values.mT
        return cls(pairs, targets=np.tile(marked, (len(networks), 1)))

    def summed(self, n: int, groups: Grouping) -> Self:
        """Network `n` alone, with groups in the place of the nodes that are scored."""
        targets = None if self.targets is None else self.targets[n, None]
        return type(self)(groups.sum(self.values[n, None], axis=1), targets=targets)

    def steps(self, n: int) -> Floats:
        """(target, token): network `n`'s values, with NaN for the tokens after a target."""
        assert self.targets is not None
        targets, later = np.flatnonzero(self.targets[n]), np.arange(self.values.shape[1])
        return np.where(later > targets[:, None], np.nan, self.values[n].T[targets])

    def over_targets(self) -> Self:
        """The mean over the target positions, if the scores have that axis."""
        if self.targets is None:
            return self
        sums = np.where(self.targets[:, None], self.values, 0).sum(-1)
        return type(self)(sums / self.targets.sum(-1, keepdims=True))

    def series(self) -> Floats | list[Floats]:
        """Each network's (field, record), with the fields of `series.SCORES` and NaN for none."""
        nodes = np.arange(self.values.shape[1])
        if self.targets is None:
            errors = np.nan if self.errors is None else self.errors
            return np.stack(np.broadcast_arrays(nodes, np.nan, self.values, errors), 1)
        found = []
        for values, marked in zip(self.values, self.targets, strict=True):
            targets = np.flatnonzero(marked)
            fields = np.broadcast_arrays(nodes, targets[:, None], values.T[targets], np.nan)
            found.append(np.reshape(fields, (len(fields), -1)))
        return found


@dataclass(frozen=True, eq=False)
class ScoreInputs:
    """What scores are computed from. An unsolved network counts as empty; its sentence fails."""

    spec: NetworkSpec
    block: Block
    flows: HeadFlows

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @cached_property
    def weights(self) -> Floats:
        """(N, L, query, key): gradient weights or relevance, signed and unscaled."""
        return self.zero_if_unsolved(self.spec.merge_heads(self.block.weights.signed))

    @cached_property
    def capacities(self) -> Floats:
        return orient(self.zero_if_unsolved(self.flows.attention), self.flows.keys_first)

    @property
    def transitions(self) -> Floats:
        return self.block.weights.transitions(self.capacities, self.flows.idle)

    @cached_property
    def uniform_capacities(self) -> Floats:
        """The capacities of a decoder whose queries attend uniformly to all allowed keys."""
        allowed = np.tri(self.capacities.shape[-1])
        uniform = np.broadcast_to(allowed / allowed.sum(-1, keepdims=True), self.capacities.shape)
        return adjust(uniform, self.flows.encodings["kept"], self.settings.residual, True).mT

    @cached_property
    def pair_flows(self) -> Floats:
        return pairs.pair_flows(self.capacities, self.targets)

    @property
    def targets(self) -> Bools:
        return self.per_network(self.flows.encodings["target"])

    def per_network(self, flags: Bools) -> Bools:
        return np.broadcast_to(flags, (len(self.block.heads), flags.shape[-1]))

    def zero_if_unsolved(self, edges: Floats) -> Floats:
        return np.where(np.isnan(self.flows.flow.value)[:, None, None, None], 0.0, edges)

    def by_target(self, values: Floats) -> Scores:
        return Scores(values, targets=self.targets)
