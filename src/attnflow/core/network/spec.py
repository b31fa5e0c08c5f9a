"""One description of a run's flow networks, made once from its settings and model.

Code that builds a network reads its kind from here, and never infers it from an array's shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.layout import Layout
from attnflow.core.network.nodes import TOKENS, NodeKind
from attnflow.core.network.sides import Sides
from attnflow.core.network.span_nodes import SPANS
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import DTYPES
from attnflow.core.options.wording import head_name
from attnflow.core.text.records import Encoding

# The most that one answer may take with all its steps: half of the default tensor budget.
_ANSWER_BYTES = 512 << 20


NODE_KINDS: Mapping[str, NodeKind] = {"tokens": TOKENS, "spans": SPANS}  # By `--nodes`.


@dataclass(frozen=True)
class NetworkSpec:
    settings: Settings
    n_layers: int
    n_heads: int  # The model's, in each layer.
    causal: bool = False  # No query attends to a later key.

    @cached_property
    def kind(self) -> NodeKind:
        """What the nodes are."""
        return NODE_KINDS[self.settings.nodes]

    @cached_property
    def result_kinds(self) -> tuple[NodeKind, ...]:
        """What flows and scores are given for: the nodes, and any groups that they sum to."""
        return (self.kind, SPANS) if self.settings.spans and self.has_tokens else (self.kind,)

    @property
    def has_tokens(self) -> bool:
        """Whether there are results for tokens, and so for words."""
        return self.kind == TOKENS

    @cached_property
    def layout(self) -> Layout:
        layout = self.kind.layout(self.n_layers, self.causal, self.settings.weighting.conserved)
        return replace(layout, with_norms=self.settings.of_patches)

    @property
    def triangular(self) -> bool:
        """Whether no node has an edge from a later one."""
        return self.layout.triangular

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

    @cached_property
    def step_scores(self) -> tuple[str, ...]:
        """The scores that have values for each step of an answer."""
        if not self.settings.answers:
            return ()
        if self.weighs_steps:
            return self.settings.scores
        # Under plain attention a step must be a target, and only tokens are.
        return tuple(n for n in self.settings.scores if SCORES[n].by_target and self.has_tokens)

    @property
    def word_scores(self) -> tuple[str, ...]:
        """The scores that are kept for tokens and words."""
        return self.settings.scores if self.has_tokens else ()

    @property
    def signed_word_score(self) -> str | None:
        """The score that words are shaded by."""
        return next((name for name in self.word_scores if SCORES[name].signed), None)

    @property
    def keeps_token_flows(self) -> bool:
        return self.has_tokens and self.settings.store != "heads"

    @property
    def n_stored_levels(self) -> int:
        """The flow through each node is kept for this many levels, from level 0."""
        return {"heads": 0, "inputs": 1}.get(self.settings.store, self.n_layers + 1)

    @property
    def word_measures(self) -> tuple[str, ...]:
        """What is known of each word: its scores, and its share of the flow on level 0."""
        return (*self.word_scores, "flow_share") if self.keeps_token_flows else self.word_scores

    def nodes(self, encoding: Encoding) -> Encoding:
        """The nodes of one level, with their flags."""
        return self.kind.level(encoding)

    def sum_by(self, kind: NodeKind, values: Floats, encoding: Encoding, axis: int = -1) -> Floats:
        """Values for the network's nodes, as values for one of the `result_kinds`."""
        return values if kind == self.kind else kind.of_tokens(encoding).sum(values, axis)

    def steps_by(self, kind: NodeKind, steps: Floats, encoding: Encoding) -> Floats:
        """Likewise for an answer's (..., step, node). Both the steps and the nodes are summed."""
        if kind == self.kind:
            return steps
        return kind.of_answer(encoding).sum(self.sum_by(kind, np.nan_to_num(steps), encoding), -2)

    def count_steps(self, n_tokens: int) -> int:
        """About how many of these tokens are the answer's."""
        return self.settings.generate or (n_tokens + 1) // 2

    def count_solves(self, n_tokens: int) -> int:
        """About how many maximum flows the scores of one network take."""
        settings = self.settings
        n_targets = n_tokens if settings.target == "all" else 1
        if settings.answers:
            n_targets = self.count_steps(n_tokens)
        return sum(SCORES[n].solves(n_tokens, n_targets, settings.samples) for n in settings.scores)

    def tensor_bytes(self, encodings: Sequence[Encoding]) -> int:
        """What travels from the model to the solver for these sentences."""
        lengths = [len(self.nodes(encoding)) for encoding in encodings]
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
        if not self.weighs_steps:
            return []
        lengths, size = [*self.kind.step_lengths(encoding)], len(self.nodes(encoding))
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

    def by_sentence(self, tensors: Floats, encodings: Sequence[Encoding]) -> list[Floats]:
        sizes = [self.layout.size([len(self.nodes(encoding))]) for encoding in encodings]
        return np.split(tensors, np.cumsum(sizes)[:-1], axis=-1)

    def merge_heads(self, weights: Floats, dtype: type | None = None) -> Floats:
        """From (N, real head, ...) to (N, ...). Parts of a score add up; attention is averaged."""
        if weights.shape[1] == 1:
            return weights[:, 0]
        merge = np.sum if self.layout.conserved else np.mean
        return np.asarray(merge(weights, 1, dtype))

    @property
    def rounding(self) -> float:
        """By what share a number may differ when its sentence is computed in another batch."""
        return max(1e-3, 32 * DTYPES[self.settings.dtype])

    def mismatch_with_stored(self, max_flows: Floats, stored: Mapping[int, float]) -> str | None:
        """An error message if a sentence's recomputed flows differ from `stored` (by head)."""
        for head, value in zip(self.heads, max_flows, strict=True):
            if not np.isclose(value, stored.get(head, value), rtol=self.rounding, atol=1e-4):
                return (
                    f"computed again, {head_name(self.settings, head)} has a flow of {value:.5f}, "
                    f"not the stored {stored[head]:.5f}; use the versions of attnflow and "
                    "transformers that made the run"
                )
        return None
