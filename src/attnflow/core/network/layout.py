"""How a batch's edge weights lie in memory, and travel from the model to the solver."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import same_length
from attnflow.core.text.records import Encoding

NUMBER = np.dtype("<f4")


class Layout(NamedTuple):
    """A head's tensor is flat: sentence after sentence, layer after layer, query after query.

    Several heads' tensors are the rows of one array, and every method keeps such leading axes.

    >>> Layout(1, triangular=True).unpack(np.array([[1.0, 2, 3]]), 2).tolist()
    [[[1.0, 0.0], [2.0, 3.0]]]
    """

    n_layers: int
    triangular: bool = False  # A query has only the keys up to itself; later ones weigh 0.
    # The weights are relevance, so heads are summed, not averaged. Each layer's (query, key) pairs
    # are followed by the residual stream's relevance at each position.
    conserved: bool = False
    # The nodes are spans. A layer holds its finished capacities and then its residuals. Relevance
    # has those for each sign, followed by the spans' `relevance` score in layer 0, and zeros above.
    pooled: bool = False

    def n_pairs(self, length: int) -> int:
        return length * (length + 1) // 2 if self.triangular else length**2

    def width(self, length: int) -> int:
        """How many numbers one layer of a sentence takes."""
        networks = (1 + self.conserved) * self.pooled
        return self.n_pairs(length) * (networks or 1) + length * (networks + self.conserved)

    def pooled_parts(self, layers: Any, length: int) -> tuple[Any, Any, Any]:
        """Views of (..., layer, number): the edges (..., layer, sign, query, key), the residuals
        (..., layer, sign, span), and any relevance score (..., span).
        """
        n_signs, n_pairs = 1 + self.conserved, length**2
        end = n_signs * (n_pairs + length)
        by_sign = layers[..., :end].reshape(*layers.shape[:-1], n_signs, -1)
        edges = by_sign[..., :n_pairs].reshape(*by_sign.shape[:-1], length, length)
        return edges, by_sign[..., n_pairs:], layers[..., 0, end:]

    def size(self, lengths: Sequence[int]) -> int:
        """How many numbers one head's tensor takes."""
        return self.n_layers * sum(map(self.width, lengths))

    def n_bytes(self, lengths: Sequence[int]) -> int:
        return NUMBER.itemsize * self.size(lengths)

    def blocks(self, tensor: Any, encodings: Sequence[Encoding]) -> Iterator[tuple[slice, Any]]:
        """The sentences of each length, and a view (..., sentence, layer, pair) of their part.

        `tensor` is NumPy's or torch's, and `encodings` are ordered by length.
        """
        groups = [(rows, self.width(len(encodings[rows.start]))) for rows in same_length(encodings)]
        size = self.n_layers * sum((rows.stop - rows.start) * pairs for rows, pairs in groups)
        if tensor.shape[-1] != size:
            raise ValueError(f"These sentences have {size} numbers, not {tensor.shape[-1]}.")
        start = 0
        for rows, pairs in groups:
            count = rows.stop - rows.start
            stop = start + count * self.n_layers * pairs
            yield rows, tensor[..., start:stop].reshape(*tensor.shape[:-1], count, -1, pairs)
            start = stop

    def unpack(self, block: Floats, length: int) -> Floats:
        """From (..., pair) to (..., query, key)."""
        shape = (*block.shape[:-1], length, length)
        if not self.triangular:
            return block[..., : length**2].reshape(shape)
        squares = np.zeros(shape, block.dtype)
        for query in range(length):
            start = self.n_pairs(query)
            squares[..., query, : query + 1] = block[..., start : start + query + 1]
        return squares

    def sentences(self, tensor: Floats, encodings: Sequence[Encoding]) -> list[Floats]:
        """Each sentence's (..., layer, query, key)."""
        return [
            sentence
            for rows, block in self.blocks(tensor, encodings)
            for sentence in np.moveaxis(self.unpack(block, len(encodings[rows.start])), -4, 0)
        ]
