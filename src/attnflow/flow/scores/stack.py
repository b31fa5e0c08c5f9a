"""What a score is computed from, and what it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.network.spec import Block, NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding
from attnflow.core.text.spans import sum_by_span
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import shares
from attnflow.flow.network import adjust, orient
from attnflow.flow.scores import pairs
from attnflow.flow.sides import with_bypass_weight


class Scores(NamedTuple):
    """One method's scores for N networks of T tokens."""

    values: Floats
    """(N, token); or (N, token, target position) for a method that has `targets`."""
    errors: Floats | None = None
    targets: Bools | None = None
    """(N, T): the target positions whose columns were computed."""

    @classmethod
    def from_series(cls, networks: Sequence[Floats], n_tokens: int) -> Self:
        """The inverse of `series`, for one sentence's networks. Non-target columns are NaN."""
        _, targets, values, errors = np.stack(networks, axis=1).reshape(
            4, len(networks), -1, n_tokens
        )
        if np.isnan(targets).all():
            return cls(values[:, 0], None if np.isnan(errors).all() else errors[:, 0])
        marked = np.isin(np.arange(n_tokens), targets)
        pairs = np.full((len(networks), n_tokens, n_tokens), np.nan)
        pairs[..., marked] = values.mT
        return cls(pairs, targets=np.tile(marked, (len(networks), 1)))

    def by_span(self, n: int, tokens: Encoding) -> Floats:
        """Network `n`'s `series`, with spans in the place of the tokens that are scored."""
        _, targets, values, _ = self.series(n).reshape(4, -1, len(tokens))
        sums = sum_by_span(values, tokens)
        columns = np.broadcast_arrays(np.arange(sums.shape[1]), targets[:, :1], sums, np.nan)
        return np.reshape(columns, (4, -1))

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

    def series(self, n: int) -> Floats:
        """(4, rows): network `n`'s `SCORE_SERIES`, with NaN for none."""
        return np.asarray(self._series(np.array([n]))[0])

    def all_series(self) -> Iterator[tuple[Ints, Floats]]:
        """Groups of equal length: network indices, and (network, 4, rows). Skips the targetless."""
        counts = np.ones(len(self.values)) if self.targets is None else self.targets.sum(-1)
        for count in np.unique(counts[counts > 0]):
            networks = np.flatnonzero(counts == count)
            yield networks, self._series(networks).astype(np.float32)

    def _series(self, networks: Ints) -> Floats:
        """These `networks` must all have the same number of targets."""
        values, positions = self.values[networks], np.arange(self.values.shape[1])
        if self.targets is None:
            errors = np.nan if self.errors is None else self.errors[networks]
            columns = np.broadcast_arrays(positions, np.nan, values, errors)
        else:
            targets = np.nonzero(self.targets[networks])[1].reshape(len(networks), -1, 1)
            values = np.take_along_axis(values.mT, targets, 1)
            columns = np.broadcast_arrays(positions, targets, values, np.nan)
        return np.stack(columns, 1).reshape(len(networks), 4, -1)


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
        return self.zero_if_unsolved(self.spec.merge_heads(self.block.weights))

    @cached_property
    def capacities(self) -> Floats:
        return orient(self.zero_if_unsolved(self.flows.attention), self.flows.keys_first)

    @property
    def transitions(self) -> Floats:
        """`capacities`, with a weight of 1 for an encoder-decoder's bypass edges.

        Between spans, each query's weights are the mean of its tokens', not their sum.
        """
        if self.block.pooled:
            return np.nan_to_num(shares(self.capacities, axis=-2))
        return with_bypass_weight(self.capacities, self.flows.idle, 1)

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
