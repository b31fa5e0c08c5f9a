"""Finding nested circuits by pruning in rounds.

An edge's **slope** is the gradient of the score by that edge's mask: an estimate of how far the
score falls without it. In the whole model, slopes mislead, because other paths make up for a lost
edge. So each round takes them again inside the circuit so far, and drops the least important edges.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.core.circuits.graph import Graph

_FEW = 2500  # edges
# The weaker half of the edges is weighed at this strength. A gradient at full strength misses an
# edge that saturates its receiver, and those are the edges that may be dropped next.
_WEAKENED = 0.6
_LEAN, _MOST_LEAN = 2.0, 0.9  # See `importance_in`. Below 1, no edge counts for nothing.
MOST_PATCHED, _OF_THE_INPUT = 15, 3
_SMALLEST, _LARGEST, _LARGEST_PART = 32, 512, 0.05  # By default. The larger of the last two holds.


def importance_in(slopes: Floats, shortfall: float, gap: float) -> Floats:
    """Each edge's importance in one sentence, whose score in the circuit is `shortfall` below that
    on its text. `gap` is how far the counterfactuals move the score, on average.

    It is the size of the slope. That counts more if the edge moves the score towards the text's,
    and less if away, the further that the sentence is from that score. One such lean for the mean
    of all sentences made the circuits swing from round to round.
    """
    lean = _LEAN * shortfall / abs(gap) if gap else 0
    return np.asarray(abs(slopes) + np.clip(lean, -_MOST_LEAN, _MOST_LEAN) * slopes)


@dataclass(frozen=True)
class Pruning:
    """Round 0 scores the texts and their counterfactuals. Each later one weighs a circuit and
    prunes it, but for the last two, which are on the held-out sentences: one tests the circuits,
    and one really patches the leading edges, whose slopes can be far too small.
    """

    graph: Graph
    sizes: tuple[int, ...]  # Of the circuits that are wanted, from the smallest.
    round: int
    ranked: Ints  # The edges, best first. Each circuit so far is the first so many.
    # Of the edges of the smallest circuit so far; empty at first. After the test, it is the mean
    # slope of each edge of the largest.
    importance: Floats

    @classmethod
    def start(cls, graph: Graph, sizes: tuple[int, ...]) -> Self:
        return cls(graph, sizes, 0, graph.edges, np.empty(0))

    @cached_property
    def schedule(self) -> list[int]:
        """The number of edges before the first pruning, and after each.

        >>> Pruning.start(Graph(12, 12), (325, 650)).schedule
        [32491, 8122, 4061, 2030, 1421, 994, 650, 455, 325]
        """
        counts = [len(self.graph.edges)]
        for wanted in reversed(self.sizes):
            while counts[-1] > wanted:
                fewer = _kept_of(counts[-1], is_first=len(counts) == 1)
                counts.append(fewer if fewer > 1.1 * wanted else wanted)
        return counts

    @property
    def test_round(self) -> int:
        return len(self.schedule)

    @property
    def last_round(self) -> int:
        return self.test_round + 1

    @property
    def is_over(self) -> bool:
        return self.round > self.last_round

    @property
    def edges(self) -> Ints:
        """The circuit that a round of pruning weighs."""
        return self.ranked[: self.schedule[self.round - 1]]

    @property
    def strengths(self) -> Floats:
        """Of `edges`, while they are weighed."""
        strengths = np.ones(len(self.edges))
        if self.round > 1:  # Until then, none is known to be weaker.
            strengths[len(strengths) // 2 :] = _WEAKENED
        return strengths

    @property
    def leading(self) -> Ints:
        """The places in `ranked` of the edges that the last round patches. The input's are among
        them because they are few, so that all of a circuit may hang on one.
        """
        order = np.argsort(-abs(self.importance), kind="stable")
        senders, _ = self.graph.ends(self.ranked[order])
        return np.union1d(
            order[: MOST_PATCHED - _OF_THE_INPUT], order[senders == 0][:_OF_THE_INPUT]
        )

    def after(self, means: Floats) -> Self:
        """The search at its next round, given the mean of this round's number for each edge."""
        if 0 < self.round < self.test_round:
            return self._pruned(means)
        if self.round == self.test_round:
            return replace(self, round=self.round + 1, importance=means)
        return replace(self, round=self.round + 1)

    def _pruned(self, importance: Floats) -> Self:
        """The importance is averaged with the last round's."""
        importance = _as_shares(importance)
        if len(self.importance):
            importance += _as_shares(self.importance)
        order = np.argsort(-importance, kind="stable")
        size = self.schedule[self.round]
        order = order[best_first(self.graph, self.edges[order], size)]
        ranked = np.concatenate([self.edges[order], self.ranked[len(order) :]])
        return replace(
            self,
            round=self.round + 1,
            ranked=ranked[: max(size, self.sizes[-1])],
            importance=importance[order[:size]],
        )


def best_first(graph: Graph, ranked: Ints, size: int) -> Ints:
    """An order of the `ranked` edges that begins with the best circuit of that size.

    That is the most of the leading edges' whole paths that fit. Any room that is left goes to the
    next edges that join two parts of those paths.
    """
    fits, too_many = 0, len(ranked) + 1
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        if graph.on_whole_paths(ranked[:middle]).sum() <= size:
            fits = middle
        else:
            too_many = middle
    chosen = np.zeros(len(ranked), np.bool_)
    chosen[:fits] = graph.on_whole_paths(ranked[:fits])
    (fed, feeding), (senders, receivers) = graph.reach(ranked[chosen]), graph.ends(ranked)
    joins = fed[senders] & feeding[receivers]
    kept, dropped = np.split(np.lexsort((~joins, ~chosen)), [size])
    return np.concatenate([np.sort(kept), np.sort(dropped)])


def default_sizes(graph: Graph) -> tuple[int, ...]:
    """
    >>> default_sizes(Graph(12, 12))
    (32, 64, 128, 256, 512, 1024, 2048)
    """
    sizes = [min(_SMALLEST, len(graph.edges) // 2)]
    enough = max(_LARGEST, _LARGEST_PART * len(graph.edges))
    while sizes[-1] < enough and 2 * sizes[-1] < len(graph.edges):
        sizes.append(2 * sizes[-1])
    return tuple(sizes)


def _kept_of(n_edges: int, *, is_first: bool) -> int:
    """A round keeps few edges while most are noise, and more once they matter."""
    if n_edges <= _FEW:
        return int(0.7 * n_edges)
    return n_edges // 4 if is_first and n_edges > 4 * _FEW else n_edges // 2


def _as_shares(weights: Floats) -> Floats:
    return np.asarray(weights / (weights.sum() or 1))
