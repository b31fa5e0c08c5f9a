"""A decoder as a graph: which part's output each part reads from the residual stream.

The **senders** are the input, the heads and the MLPs. The **receivers** are each head's query, key
and value, the MLPs and the logits. An edge joins a sender to every later receiver, which makes
32,491 in GPT-2, as in Mueller et al. (2025). Both are numbered in the order that they run.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints

INPUT, LOGITS, PORTS = "input", "logits", ("q", "k", "v")


class Edge(NamedTuple):
    """The parts are named `input`, `9.9` (head 9 of layer 9), `mlp 3` and `logits`."""

    sender: str
    receiver: str
    port: str | None = None  # Of a head: q, k or v.


@dataclass(frozen=True)
class Graph:
    """A circuit is an array of its edges' numbers: their flat indices in (receiver, sender).

    >>> graph = Graph(12, 12)
    >>> len(graph.edges), graph.edge(graph.edges[0])
    (32491, Edge(sender='input', receiver='0.0', port='q'))
    """

    n_layers: int
    n_heads: int

    @cached_property
    def parts(self) -> list[str]:
        """The senders, and then the logits."""
        names = [INPUT]
        for layer in range(self.n_layers):
            names += [*(f"{layer}.{head}" for head in range(self.n_heads)), f"mlp {layer}"]
        return [*names, LOGITS]

    @cached_property
    def receivers(self) -> list[tuple[int, str | None]]:
        """Each one's part and port. A layer has its queries, its keys, its values and its MLP."""
        found: list[tuple[int, str | None]] = []
        for layer in range(self.n_layers):
            first = 1 + layer * (self.n_heads + 1)
            found += [(first + head, port) for port in PORTS for head in range(self.n_heads)]
            found.append((first + self.n_heads, None))
        return [*found, (len(self.parts) - 1, None)]

    @cached_property
    def receiver_numbers(self) -> dict[tuple[int, str | None], int]:
        return {receiver: number for number, receiver in enumerate(self.receivers)}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.receivers), len(self.parts) - 1

    @cached_property
    def stages(self) -> Ints:
        """When each part runs: 0 for the input, 1 for the first layer's heads, 2 for its MLP."""
        layer, place = np.divmod(np.arange(len(self.parts)) - 1, self.n_heads + 1)
        return np.asarray(2 * layer + 1 + (place == self.n_heads))

    @cached_property
    def edges(self) -> Ints:
        """All of them."""
        return np.flatnonzero(self.stages[self._part_of, None] > self.stages[:-1])

    def bytes_for_a_token(self, width: int) -> int:
        """About how much memory edge patching takes, where the residual stream is that wide: each
        receiver's input, and each sender's output with its gradients.
        """
        n_receivers, n_senders = self.shape
        return 4 * width * (2 * n_receivers + 4 * n_senders)

    def ends(self, edges: Ints) -> tuple[Ints, Ints]:
        """The part that sends along each edge, and the part that receives."""
        receivers, senders = np.divmod(edges, self.shape[1])
        return senders, self._part_of[receivers]

    def edge(self, number: int) -> Edge:
        receiver, sender = divmod(int(number), self.shape[1])
        part, port = self.receivers[receiver]
        return Edge(self.parts[sender], self.parts[part], port)

    def mask(self, edges: Ints, strengths: Floats | float = 1.0) -> Floats:
        """(receiver, sender): how much of each edge is kept."""
        mask = np.zeros(self.shape, np.float32)
        mask.flat[edges] = strengths
        return mask

    def on_whole_paths(self, edges: Ints) -> Bools:
        """Which of a circuit's edges lie on a path from the input to the logits. No other can
        change its score.
        """
        senders, receivers = self.ends(edges)
        fed, feeding = self.reach(edges)
        return np.asarray(fed[senders] & feeding[receivers])

    def reach(self, edges: Ints) -> tuple[Bools, Bools]:
        """By part: whether the input leads to it, and whether it leads to the logits."""
        n_parts = len(self.parts)
        joined = np.zeros((n_parts, n_parts), np.bool_)
        joined[self.ends(edges)] = True
        fed, feeding = np.arange(n_parts) == 0, np.arange(n_parts) == n_parts - 1
        for stage in range(self.stages[-1]):
            fed |= joined[fed & (self.stages == stage)].any(0)
            feeding |= joined[:, feeding & (self.stages == self.stages[-1] - stage)].any(1)
        return fed, feeding

    @cached_property
    def _part_of(self) -> Ints:
        return np.array([part for part, _ in self.receivers])
