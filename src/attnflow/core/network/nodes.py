"""What a network's nodes are. This is the interface, and its simplest case: tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from attnflow.core.grouping import Grouping
from attnflow.core.network.layout import Layout, RelevanceLayout
from attnflow.core.text.answers import up_to_step
from attnflow.core.text.records import Encoding, Tokenized


@dataclass(frozen=True)  # So that a kind equals its copy in another process.
class NodeKind(ABC):
    """A division of a text into nodes, and of its answer into steps.

    A run solves networks of one kind. It may also give their results for a coarser kind, as sums.
    """

    unit: ClassVar[str]  # What one node is called. Results and views are named after it.
    summed: ClassVar[bool]  # A node may hold several tokens, whose edges the model adds up.

    @abstractmethod
    def of_tokens(self, encoding: Encoding) -> Grouping:
        """The node that each token is in."""

    @abstractmethod
    def level(self, encoding: Encoding) -> Encoding:
        """The nodes of one level of the network, with the flags of their tokens."""

    @abstractmethod
    def labels(self, text: str, pieces: Tokenized) -> list[str]:
        """A name for each node."""

    def route_starts(self, level: Encoding) -> Sequence[int] | None:
        """The nodes that a route may begin at. None is all of them."""
        return None

    @abstractmethod
    def layout(self, n_layers: int, causal: bool, conserved: bool) -> Layout:
        """How the weights travel from the model to the solver."""

    @abstractmethod
    def of_answer(self, encoding: Encoding) -> Grouping:
        """The step that each token of the answer is in."""

    @abstractmethod
    def steps(self, encoding: Encoding) -> Iterator[Encoding]:
        """The tokens and targets of each step that is explained apart from the whole answer."""

    @abstractmethod
    def step_lengths(self, encoding: Encoding) -> Sequence[int]:
        """The number of nodes in each of `steps`."""

    @abstractmethod
    def is_single_step(self, encoding: Encoding) -> bool:
        """Whether the whole answer's network is also that of its only step. It has no `steps`."""


class TokenNodes(NodeKind):
    """Each token is a node, and each token of an answer is a step."""

    unit = "token"
    summed = False

    def of_tokens(self, encoding: Encoding) -> Grouping:
        return Grouping.each_alone(len(encoding))

    def level(self, encoding: Encoding) -> Encoding:
        return encoding

    def labels(self, text: str, pieces: Tokenized) -> list[str]:
        return pieces.tokens

    def layout(self, n_layers: int, causal: bool, conserved: bool) -> Layout:
        return (RelevanceLayout if conserved else Layout)(n_layers, triangular=causal)

    def of_answer(self, encoding: Encoding) -> Grouping:
        return Grouping.each_alone(int(encoding["answer"].sum()))

    def steps(self, encoding: Encoding) -> Iterator[Encoding]:
        return (up_to_step(encoding, step) for step in range(encoding["answer"].sum()))

    def step_lengths(self, encoding: Encoding) -> Sequence[int]:
        return list(map(int, np.flatnonzero(encoding["answer"])))

    def is_single_step(self, encoding: Encoding) -> bool:
        return False  # Even one step's network lacks the token that it predicts.


TOKENS = TokenNodes()
