"""One description of a run's flow networks, made once from its settings and model.

Code that builds a network reads its kind from here, and never infers it from an array's shape.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import stack_encodings
from attnflow.core.network.layout import Layout
from attnflow.core.network.sides import Sides
from attnflow.core.options.settings import DTYPES, Settings
from attnflow.core.text.answers import for_sentence, up_to_step
from attnflow.core.text.records import Encoding
from attnflow.core.text.spans import as_nodes

# The most that one answer may take with all its steps: half of the default tensor budget.
_ANSWER_BYTES = 512 << 20


class Pooled(NamedTuple):
    """What networks of spans have in place of weights. Signs are split before tokens are summed."""

    edges: Floats  # (sign, N, real head, layer, query, key)
    residuals: Floats  # (sign, N, layer, span)
    relevance: Floats  # (N, span): the tokens' `relevance` scores, summed


class Block(NamedTuple):
    """N networks with T nodes per level, solved together: one head for N sentences of equal
    length, or N heads for one sentence.
    """

    sentences: slice  # Which of the encodings they belong to.
    heads: Sequence[int]  # Each network's `head`, as in the SQL views.
    nodes: Encoding  # (N, T), or (1, T) if they share a sentence
    weights: Floats  # (N, real head, layer, query, key); or (N, real head, layer, pair) if packed
    packed: bool  # `weights` holds only a decoder's lower triangles, to avoid a copy.
    residuals: Floats | None  # (N, layer, T): the residual stream's own relevance
    tokens: Sequence[Encoding] = ()  # Of each of `sentences`.
    pooled: Pooled | None = None


@dataclass(frozen=True)
class NetworkSpec:
    settings: Settings
    n_layers: int
    n_heads: int  # The model's, in each layer.
    causal: bool = False  # No query attends to a later key.

    @cached_property
    def layout(self) -> Layout:
        settings = self.settings
        return Layout(self.n_layers, self.triangular, settings.weighting.conserved, settings.pooled)

    @property
    def triangular(self) -> bool:
        """Whether no node has an edge from a later one. Spans are not in the tokens' order."""
        return self.causal and not self.settings.pooled

    @cached_property
    def heads(self) -> tuple[int, ...]:
        """The `head` number of each of a sentence's networks."""
        return self.settings.head_ids(self.n_heads)

    @property
    def tensor_heads(self) -> tuple[int, ...]:
        """The heads whose weights the model must output. A joint network needs all of them."""
        return tuple(range(self.n_heads)) if self.settings.joint else self.heads

    @property
    def heads_per_network(self) -> int:
        """How many of `tensor_heads` make one network."""
        return len(self.tensor_heads) // len(self.heads)

    @cached_property
    def sides(self) -> Sides | None:
        """None unless the model is an encoder-decoder with an answer."""
        depth = self.settings.encoder_layers
        return Sides.of(self.n_layers, depth) if depth else None

    @cached_property
    def weighs_steps(self) -> bool:
        """Whether each step of an answer is scored on weights of its own, from a backward pass."""
        settings = self.settings
        return settings.answers and settings.weighting.explains and bool(settings.scores)

    def nodes(self, encoding: Encoding) -> Encoding:
        """The nodes of one level, with their flags. Each is a token or a span."""
        return as_nodes(encoding) if self.settings.pooled else encoding

    def steps(self, encoding: Encoding) -> Iterator[Encoding]:
        """The tokens and targets of each step of an answer that has its own backward pass.

        Between spans, a step is a sentence. An answer of one sentence is its own only step.
        """
        if not self.settings.pooled:
            return (up_to_step(encoding, step) for step in range(encoding["answer"].sum()))
        last = int(encoding["answer_span"][-1])
        return (for_sentence(encoding, number) for number in range(last + 1 if last else 0))

    def tensor_bytes(self, encodings: Sequence[Encoding]) -> int:
        """What travels from the model to the solver for these sentences."""
        lengths = [len(self.nodes(encoding)) for encoding in encodings]
        if self.weighs_steps:
            lengths += [length for each in encodings for length in self.sent_steps(each)]
        return self.n_bytes(lengths)

    def n_bytes(self, lengths: Sequence[int]) -> int:
        """The size of the weights for networks of these lengths, with all of `tensor_heads`."""
        return len(self.tensor_heads) * self.layout.n_bytes(lengths)

    def sent_steps(self, encoding: Encoding) -> list[int]:
        """The length of each step whose weights travel to the solver with the answer's own.

        The steps' size grows with the cube of the length. So an answer that is too long sends
        none, and its steps are scored beside the model, one at a time.
        """
        lengths = np.flatnonzero(encoding["answer"]).tolist() if self.weighs_steps else []
        size = len(self.nodes(encoding))
        if lengths and self.settings.pooled:
            lengths = [size for _ in self.steps(encoding)]
        return lengths if self.n_bytes([size, *lengths]) <= _ANSWER_BYTES else []

    def by_step(self, tensors: Floats, encodings: Sequence[Encoding]) -> list[list[Floats]]:
        """Views of each sentence's part of `tensors`: the whole answer's weights, then each of its
        `sent_steps`. `tensors` has a row for each real head.
        """
        lengths = [[len(self.nodes(each)), *self.sent_steps(each)] for each in encodings]
        ends = np.cumsum([self.layout.size([length]) for each in lengths for length in each])
        if tensors.shape[-1] != ends[-1]:
            raise ValueError(f"These answers have {ends[-1]} numbers, not {tensors.shape[-1]}.")
        views = iter(np.split(tensors, ends[:-1], axis=-1))
        return [[next(views) for _ in each] for each in lengths]

    def blocks(
        self, tensor: Floats, encodings: Sequence[Encoding], head: int | None = None
    ) -> Iterator[Block]:
        """Divide the tensor of one `head` for many sentences, or of all heads for one sentence."""
        assert head is not None or len(encodings) == 1
        heads, nodes = self.heads if head is None else (head,), list(map(self.nodes, encodings))
        by_network = tensor.reshape(len(heads), self.heads_per_network, -1)
        for rows, numbers in self.layout.blocks(by_network, nodes):
            length, flags = len(nodes[rows.start]), stack_encodings(nodes[rows])
            weights = numbers[:, :, 0] if head is None else numbers[0].swapaxes(0, 1)
            about = rows, heads * len(flags), flags
            if self.settings.pooled:
                edges, own, relevance = self.layout.pooled_parts(weights, length)
                edges, own = np.moveaxis(edges, 3, 0), np.moveaxis(own[:, 0], 2, 0)
                pooled = Pooled(edges, own, relevance[:, 0])
                yield Block(*about, edges[0], False, None, encodings[rows], pooled)
                continue
            n_pairs = self.layout.n_pairs(length)
            residuals = weights[:, 0, :, n_pairs:] if self.layout.conserved else None
            # Gradient weights are scaled and scored as whole matrices.
            packed = self.causal and not self.settings.weighting.explains
            weights = weights if packed else self.layout.unpack(weights, length)
            yield Block(*about, weights, packed, residuals, encodings[rows])

    def by_sentence(self, tensors: Floats, encodings: Sequence[Encoding]) -> list[Floats]:
        sizes = [self.layout.size([len(self.nodes(encoding))]) for encoding in encodings]
        return np.split(tensors, np.cumsum(sizes)[:-1], axis=-1)

    def merge_heads(self, weights: Floats, dtype: type | None = None) -> Floats:
        """From (N, real head, ...) to (N, ...). Parts of a score add up; attention is averaged."""
        if weights.shape[1] == 1:
            return weights[:, 0]
        merge = np.sum if self.layout.conserved else np.mean
        return np.asarray(merge(weights, 1, dtype))

    def mismatch_with_stored(self, max_flows: Floats, stored: Mapping[int, float]) -> str | None:
        """An error message if a sentence's recomputed flows differ from `stored` (by head)."""
        tolerance = max(1e-3, 32 * DTYPES[self.settings.dtype])  # Rounding varies with batching.
        for head, value in zip(self.heads, max_flows, strict=True):
            if not np.isclose(value, stored.get(head, value), rtol=tolerance, atol=1e-4):
                return (
                    f"computed again, {self.settings.head_name(head)} has a flow of {value:.5f}, "
                    f"not the stored {stored[head]:.5f}; use the versions of attnflow and "
                    "transformers that made the run"
                )
        return None
