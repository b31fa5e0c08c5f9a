"""How a batch's edge weights lie in memory, and travel from the model to the solver.

A head's tensor is flat: sentence after sentence, and layer after layer. Each class here is one way
to fill a layer. Several heads' tensors are the rows of one array, and every method keeps such
leading axes. A tensor is NumPy's or torch's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import same_length
from attnflow.core.text.records import Encoding

NUMBER = np.dtype("<f4")


@dataclass(frozen=True)
class Layout:
    """A layer holds a weight for each pair of tokens, query after query.

    >>> Layout(1, triangular=True).unpack(np.array([[1.0, 2, 3]]), 2).tolist()
    [[[1.0, 0.0], [2.0, 3.0]]]
    """

    n_layers: int
    triangular: bool = False  # A query has only the keys up to itself; later ones weigh 0.
    with_norms: bool = False  # The pairs are followed by each token's norm, to find the sinks by.
    conserved: ClassVar[bool] = False  # The weights are relevance, so heads add up.

    def n_pairs(self, length: int) -> int:
        return length * (length + 1) // 2 if self.triangular else length**2

    def width(self, length: int) -> int:
        """How many numbers one layer of a sentence takes."""
        return self.n_pairs(length) + length * self.with_norms

    def norms(self, layers: Any, length: int) -> Any:
        """A view (..., position) of `layers` (..., number). All layers have the same."""
        assert self.with_norms
        return layers[..., self.n_pairs(length) : self.n_pairs(length) + length]

    def size(self, lengths: Sequence[int]) -> int:
        """How many numbers one head's tensor takes."""
        return self.n_layers * sum(map(self.width, lengths))

    def n_bytes(self, lengths: Sequence[int]) -> int:
        return NUMBER.itemsize * self.size(lengths)

    def blocks(self, tensor: Any, encodings: Sequence[Encoding]) -> Iterator[tuple[slice, Any]]:
        """The sentences of each length, and a view (..., sentence, layer, number) of their part.

        `encodings` are ordered by length.
        """
        groups = [(rows, self.width(len(encodings[rows.start]))) for rows in same_length(encodings)]
        size = self.n_layers * sum((rows.stop - rows.start) * width for rows, width in groups)
        if tensor.shape[-1] != size:
            raise ValueError(f"These sentences have {size} numbers, not {tensor.shape[-1]}.")
        start = 0
        for rows, width in groups:
            count = rows.stop - rows.start
            stop = start + count * self.n_layers * width
            yield rows, tensor[..., start:stop].reshape(*tensor.shape[:-1], count, -1, width)
            start = stop

    def unpack(self, layers: Floats, length: int) -> Floats:
        """From (..., number) to the weights (..., query, key)."""
        shape = (*layers.shape[:-1], length, length)
        if not self.triangular:
            return layers[..., : length**2].reshape(shape)
        squares = np.zeros(shape, layers.dtype)
        for query in range(length):
            start = self.n_pairs(query)
            squares[..., query, : query + 1] = layers[..., start : start + query + 1]
        return squares

    def sentences(self, tensor: Floats, encodings: Sequence[Encoding]) -> list[Floats]:
        """Each sentence's (..., layer, query, key)."""
        return [
            sentence
            for rows, block in self.blocks(tensor, encodings)
            for sentence in np.moveaxis(self.unpack(block, len(encodings[rows.start])), -4, 0)
        ]


class RelevanceLayout(Layout):
    """A layer's pairs are followed by the residual stream's relevance at each position."""

    conserved = True

    def width(self, length: int) -> int:
        return super().width(length) + length

    def residuals(self, layers: Any, length: int) -> Any:
        """A view (..., position) of `layers` (..., number)."""
        return layers[..., -length:]


class Sums(NamedTuple):
    """Views of a tensor whose nodes are groups of tokens."""

    edges: Any  # (..., layer, sign, query, key)
    residuals: Any  # (..., layer, sign, node)


class SummedLayout(Layout):
    """The nodes are groups of tokens. A layer holds finished capacities, and then the residuals."""

    n_signs: ClassVar[int] = 1

    def width(self, length: int) -> int:
        return self.n_signs * (length**2 + length)

    def sums(self, layers: Any, length: int) -> Sums:
        """`layers` is (..., layer, number)."""
        n_pairs = length**2
        by_sign = layers[..., : self.n_signs * (n_pairs + length)]
        by_sign = by_sign.reshape(*layers.shape[:-1], self.n_signs, -1)
        edges = by_sign[..., :n_pairs].reshape(*by_sign.shape[:-1], length, length)
        return Sums(edges, by_sign[..., n_pairs:])


class SummedRelevanceLayout(SummedLayout):
    """A layer holds those for the positive relevance, and then for the negative: signs are split
    before tokens are summed. Layer 0 ends with the nodes' `relevance` score, and the others with 0.
    """

    conserved = True
    n_signs = 2

    def width(self, length: int) -> int:
        return super().width(length) + length

    def scores(self, layers: Any, length: int) -> Any:
        """A view (..., node) of `layers` (..., layer, number)."""
        return layers[..., 0, -length:]
