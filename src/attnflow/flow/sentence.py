"""One sentence's flows, as figures draw them and Python shows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import MEAN_HEAD, Settings
from attnflow.core.text.answers import by_source, by_words, stack_steps
from attnflow.core.text.citations import Citation
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding, Span, Word
from attnflow.core.text.spans import (
    answer_sentences,
    span_labels,
    span_text,
    steps_by_span,
    sum_by_span,
    text_nodes,
)
from attnflow.core.text.unread import Ranges, unread_ranges
from attnflow.core.text.words import sum_by_word
from attnflow.errors import SettingsError
from attnflow.flow.heads import HeadFlows
from attnflow.flow.joint import LayerHeads
from attnflow.flow.routes import Route, routes_from, strongest_routes
from attnflow.flow.scores.stack import Scores
from attnflow.flow.solve import Flow
from attnflow.flow.steps import Step
from attnflow.helpers.checks import one_of


@dataclass(frozen=True, eq=False, repr=False)
class SentenceFlows:
    """A sentence's flows. Axes: H follows `heads`, L is the layers, and T the tokens.

    With `nodes="spans"`, the networks, `scores` and routes have the S spans in the tokens' place.
    """

    text: str
    tokens: list[str]
    truncated: bool
    spec: NetworkSpec
    flows: HeadFlows
    scores: dict[str, Scores] = field(default_factory=dict)
    """By method: `values` (H, T) or (H, T, target position), `errors` and `targets`."""
    prediction: str | None = None
    probability: float | None = None
    caveat: str | None = None
    """What the flows leave out of the model."""
    explained: str | None = None
    """The class, word or answer that is explained, against `explained_versus` or all others."""
    explained_versus: str | None = None
    explained_score: float | None = None
    words: Sequence[Word] = ()
    word_indices: Sequence[int | None] = ()
    """Each token's index in `words`."""
    objective: Objective = field(default_factory=Objective)
    roles: Sequence[str] = ()
    """Each token's role, in a chat."""
    written: Answer | None = None
    answer_probabilities: Floats | None = None
    answer_scores: Mapping[str, Floats] = field(default_factory=dict)
    """By method: (H, step, token). NaN for the tokens that a step has not read."""
    spans: Sequence[Span] = ()
    """The parts of the text, under `spans`; then the template, and any answer."""
    n_unread_tokens: int | None = 0
    """How many tokens of a `truncated` text were cut off. None if its run did not store that."""
    token_encoding: Encoding | None = None  # Only where the nodes are spans.
    pooled_steps: Sequence[Step] = ()  # Likewise: one for each sentence of the answer.

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def heads(self) -> tuple[int, ...]:
        return self.spec.heads

    @property
    def causal(self) -> bool:
        return self.spec.triangular

    @property
    def encoding(self) -> Encoding:
        return self.flows.encodings[0] if self.token_encoding is None else self.token_encoding

    @property
    def labels(self) -> list[str]:
        """The name of each node of a level."""
        return span_labels(self.text, self.spans) if self.settings.pooled else self.tokens

    @property
    def unread(self) -> Ranges:
        """The ranges of characters in `text` that were cut off."""
        return unread_ranges(self.words, {*self.word_indices}) if self.truncated else ()

    @property
    def answer(self) -> str | None:
        return self.written.text if self.written else None

    @property
    def answer_truncated(self) -> bool | None:
        """Whether `generate` cut the answer off before the model's stop token."""
        return self.written.truncated if self.written else None

    @property
    def answer_tokens(self) -> list[str]:
        return self.written.tokens if self.written else []

    @property
    def answer_words(self) -> Sequence[Word]:
        return self.written.words if self.written else ()

    @property
    def answer_word_scores(self) -> dict[str, Floats]:
        """By method: (H, answer word, prompt word). NaN for a word with no token."""
        if not self.written:
            return {}
        owners = [*self.word_indices[: -len(self.written.ids)], *self.written.word_indices]
        shape = len(self.written.words), len(self.words)
        return {name: by_words(each, owners, shape) for name, each in self.answer_scores.items()}

    @property
    def answer_word_shares(self) -> dict[str, Floats]:
        """By method: (H, answer word, 3). How a word's absolute scores divide among the prompt's
        text, the template, and the answer so far.
        """
        if not self.written:
            return {}
        owners, n_words = self.written.word_indices, len(self.written.words)
        return {
            name: by_source(
                sum_by_word(abs(np.nan_to_num(each)).mT, owners, n_words).mT,
                self.flows.encodings[0],
            )
            for name, each in self.answer_scores.items()
        }

    def index_of(self, head: int | None) -> int:
        """Where a head is on the first axis; None is the first."""
        if head is not None and head not in self.heads:
            if self.heads == (MEAN_HEAD,):
                name = self.settings.head_name(MEAN_HEAD)
                raise SettingsError(f"There is no head {head} here, only {name}; leave out --head.")
            raise SettingsError(
                f"There is no head {head} here; choose from {', '.join(map(str, self.heads))}."
            )
        return 0 if head is None else self.heads.index(head)

    @property
    def flow(self) -> Flow:
        """Values, nodes and cuts. Its edges are `[tail, head]`, as the solver has them."""
        return self.flows.flow

    @property
    def max_flow(self) -> Floats:
        """(H,)"""
        return np.asarray(self.flow.value)

    @property
    def attention(self) -> Floats:
        """(H, L, query, key), after any gradients, drop and residual."""
        return self.flows.attention

    @property
    def edge_flows(self) -> Floats:
        """(H, L, query, key)"""
        return self.flows.edge_flows

    @property
    def attended_flows(self) -> Floats:
        """(H, L, query, key): `edge_flows`, less the residual's part of a token's own edge."""
        return self.flows.attended_flows()

    @property
    def token_flows(self) -> Floats:
        """(H, L + 1, T): the flow through each node."""
        self._require_tokens()
        return self.flow.nodes

    @property
    def token_attention(self) -> Floats:
        """(H, L + 1, T): the attention that each node receives; NaN on the level with no keys."""
        self._require_tokens()
        return self.flows.node_attention

    @property
    def layer_head_flows(self) -> LayerHeads | None:
        """In a joint network: each real head's `attention`, `flow` and `cut_share`, (L, head)."""
        shared = self.flows.layer_heads
        return None if shared is None else LayerHeads(*(part[0] for part in shared))

    @property
    def layer_head_relevance(self) -> Floats | None:
        """(L, head), in a joint network of relevance: each real head's signed relevance."""
        read = self.flows.head_relevance
        return None if read is None else read[0].sum(-1)

    @property
    def layer_head_scores(self) -> Floats | None:
        """(L, head, S): `layer_head_relevance`, split over the spans that the head reads."""
        read = self.flows.head_relevance
        return None if read is None or not self.spans else self._by_span(read[0])

    @property
    def is_special(self) -> Bools:
        """(T,)"""
        return np.asarray(self.encoding["special"])

    @property
    def signed_weights(self) -> Floats | None:
        """(H, L, query, key): `attention`, minus the capacities of the negative network."""
        opposing = self.flows.opposing
        return None if opposing is None else self.attention - opposing.attention

    @property
    def word_scores(self) -> dict[str, Floats]:
        """By method: (H, word), or (H, word, target position). NaN for a word with no token."""
        owners, n_words = self.word_indices, len(self.words)
        return {
            method: sum_by_word(scores.values.swapaxes(1, -1), owners, n_words).swapaxes(1, -1)
            for method, scores in self.scores.items()
            if not self.settings.pooled
        }

    @property
    def span_flows(self) -> Floats:
        """(H, L + 1, S): the flow through each span."""
        return self._by_span(self.flow.nodes)

    @property
    def span_scores(self) -> dict[str, Floats]:
        """By method: (H, S), or (H, S, target). Empty without `spans`."""
        return {
            method: self._by_span(scores.values.swapaxes(1, -1)).swapaxes(1, -1)
            for method, scores in self.scores.items()
            if self.spans
        }

    @property
    def answer_spans(self) -> list[Span]:
        """The answer's sentences, with offsets into `answer`."""
        return answer_sentences(self.written, self.encoding) if self.written and self.spans else []

    @property
    def answer_span_scores(self) -> dict[str, Floats]:
        """By method: (H, sentence of the answer, S)."""
        if steps := [step.scores for step in self.pooled_steps]:
            return stack_steps(steps, len(self.spans))
        scores = self.answer_scores if self.spans else {}
        return {name: steps_by_span(each, self.encoding) for name, each in scores.items()}

    def citations(self, method: str | None = None, head: int | None = None) -> list[Citation]:
        """Each sentence of the answer with its sources, by `method` or else the first score."""
        if not (scores := self.answer_span_scores):
            raise SettingsError("Citations need an answer, scores and spans; use --preset cite.")
        method = one_of("method", method or next(iter(scores)), scores)
        written = (span_text(self.answer or "", span) or "" for span in self.answer_spans)
        return [
            Citation.of(sentence, self.text, self.spans, row)
            for sentence, row in zip(written, scores[method][self.index_of(head)], strict=True)
        ]

    def routes(
        self, most: int = 5, head: int | None = None, *, answer_span: int | None = None
    ) -> list[Route]:
        """The paths that carry most of a head's flow, the largest first.

        Between spans they begin in the text, and may be those to one sentence of the answer.
        """
        index = self.index_of(head)
        if answer_span is not None:
            if answer_span not in range(len(self.pooled_steps)):
                raise SettingsError(
                    f"`answer_span` is one of the answer's {len(self.pooled_steps)} sentences that "
                    "--preset cite explains, counted from 0."
                )
            return self.pooled_steps[answer_span].routes[index][:most]
        if self.settings.pooled:
            return routes_from(self.flow.edges[index], text_nodes(self.flows.encodings[0]), most)
        has_sink = self.causal and self.settings.weighting.conserved
        return strongest_routes(self.flow.edges[index], most, causal=has_sink)

    def _by_span(self, values: Floats) -> Floats:
        if not self.spans:
            raise SettingsError("This text has no spans; give --spans sentences.")
        return values if self.settings.pooled else sum_by_span(values, self.encoding)

    def _require_tokens(self) -> None:
        if self.settings.pooled:
            raise SettingsError("These nodes are spans; read `span_flows`, or use --nodes tokens.")
