"""One sentence's flows, as figures draw them and Python shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.batches import Batch
from attnflow.core.images.cells import CellMap, Cells
from attnflow.core.images.picture import Picture
from attnflow.core.network.span_nodes import SPANS
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.options.wording import head_name
from attnflow.core.results import Results, ResultsBuilder
from attnflow.core.text.answers import by_source, steps_by_word
from attnflow.core.text.citations import Citation
from attnflow.core.text.context import SentenceChances
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding, Span, Tokenized, Word
from attnflow.core.text.spans import answer_sentences, span_text
from attnflow.core.text.unread import Ranges, unread_of
from attnflow.core.text.words import word_grouping
from attnflow.errors import SettingsError
from attnflow.flow.heads import HeadFlows
from attnflow.flow.joint import LayerHeads
from attnflow.flow.results import Networks, add_cell_map, add_solved
from attnflow.flow.routes import Route
from attnflow.flow.scores.stack import Scores
from attnflow.flow.solve import Flow
from attnflow.flow.stage import Solved
from attnflow.helpers.checks import one_of


@dataclass(frozen=True, eq=False, repr=False)
class SentenceFlows:
    """A sentence's flows. Axes: H follows `heads`, L is the layers, and T the tokens.

    With `nodes="spans"`, the networks, `scores` and routes have the S spans in the tokens' place.
    """

    text: str
    pieces: Tokenized
    spec: NetworkSpec
    solved: Solved
    prediction: str | None = None
    probability: float | None = None
    caveat: str | None = None
    """What the flows leave out of the model."""
    explained: str | None = None
    """The class, word or answer that is explained, against `explained_versus` or all others."""
    explained_versus: str | None = None
    explained_score: float | None = None
    answer_probabilities: Floats | None = None
    step_routes: Sequence[Sequence[list[Route]]] = ()
    """By sentence of the answer and by head, where the nodes are spans."""
    chances: SentenceChances | None = None
    cell_map: CellMap | None = None

    def results(self) -> Results:
        """What a run would store of this sentence as its number 0, unrounded and with no edges."""
        spec = replace(self.spec, settings=replace(self.settings, store="tokens"))
        rows, alone = ResultsBuilder(np.float64), Batch(0, [0], [self.encoding], [self.objective])
        add_solved(rows, spec, Networks.of(alone, self.heads), self.solved)
        if self.cell_map:
            add_cell_map(rows, 0, self.cell_map, self.objective)
        return rows.build()

    @property
    def images(self) -> Sequence[Picture]:
        return self.pieces.images

    @property
    def cells(self) -> Cells:
        """(C,): each cell's `image`, `tile`, token `position`, and `x0`, `y0`, `x1` and `y1`."""
        return self.pieces.cells

    @property
    def image_scores(self) -> dict[str, Floats]:
        """By method: (H, C). A vision-language model has one row, for all its heads together."""
        if self.cell_map:
            return {self.cell_map.method: self.cell_map.whole[None]}
        scores = self.scores if self.settings.of_patches else {}
        return {
            name: x.over_targets().values[:, self.cells["position"]] for name, x in scores.items()
        }

    @property
    def answer_image_scores(self) -> dict[str, Floats]:
        """By method: (answer word, C). NaN for a word with no token."""
        if not (self.written and self.cell_map) or self.cell_map.steps is None:
            return {}
        words = word_grouping(self.written.word_indices, len(self.written.words))
        return {self.cell_map.method: words.sum(self.cell_map.steps, 0)}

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
    def tokens(self) -> list[str]:
        return self.pieces.tokens

    @property
    def encoding(self) -> Encoding:
        return self.pieces.encoding

    @property
    def words(self) -> Sequence[Word]:
        return self.pieces.words

    @property
    def word_indices(self) -> Sequence[int | None]:
        """Each token's index in `words`."""
        return self.pieces.word_indices

    @property
    def roles(self) -> Sequence[str]:
        """Each token's role, in a chat."""
        return self.pieces.roles

    @property
    def spans(self) -> Sequence[Span]:
        """The parts of the text, under `spans`; then the template, and any answer."""
        return self.pieces.text_spans

    @property
    def objective(self) -> Objective:
        return self.pieces.objective

    @property
    def labels(self) -> list[str]:
        """The name of each node of a level."""
        return self.spec.kind.labels(self.text, self.pieces)

    @property
    def truncated(self) -> bool:
        return self.pieces.truncated

    @property
    def n_unread_tokens(self) -> int | None:
        """How many tokens were cut off. None if a `truncated` text's run did not store that."""
        return self.pieces.n_unread_tokens

    @property
    def unread(self) -> Ranges:
        """The ranges of characters in `text` that were cut off."""
        return unread_of(self.pieces)

    @property
    def written(self) -> Answer | None:
        return self.pieces.answer

    @property
    def answer(self) -> str | None:
        return self.written.text if self.written else None

    @property
    def answer_truncated(self) -> bool | None:
        """Whether `generate` cut the answer off before the model's stop token."""
        return self.written.truncated if self.written else None

    @property
    def answer_probability(self) -> float | None:
        """Of the answer's own tokens. `probability` is that of the model's likeliest."""
        chances = self.answer_probabilities
        return None if chances is None else float(chances.prod())

    @property
    def answer_tokens(self) -> list[str]:
        return self.written.tokens if self.written else []

    @property
    def answer_words(self) -> Sequence[Word]:
        return self.written.words if self.written else ()

    @property
    def answer_scores(self) -> dict[str, Floats]:
        """By method: (H, step, token). NaN for the tokens that a step has not read."""
        return self._steps if self.spec.has_tokens else {}

    @property
    def answer_word_scores(self) -> dict[str, Floats]:
        """By method: (H, answer word, prompt word). NaN for a word with no token."""
        about = self.objective.words, len(self.answer_words), len(self.words)
        return {name: steps_by_word(each, *about) for name, each in self.answer_scores.items()}

    @property
    def answer_word_shares(self) -> dict[str, Floats]:
        """By method: (H, answer word, 3). How a word's absolute scores divide among the prompt's
        text, the template, and the answer so far.
        """
        if not self.written:
            return {}
        words = word_grouping(self.written.word_indices, len(self.written.words))
        return {
            name: by_source(words.sum(abs(np.nan_to_num(each)), axis=-2), self.encoding)
            for name, each in self.answer_scores.items()
        }

    def index_of(self, head: int | None) -> int:
        """Where a head is on the first axis; None is the first."""
        if head is not None and head not in self.heads:
            if self.heads == (MEAN_HEAD,):
                name = head_name(self.settings, MEAN_HEAD)
                raise SettingsError(f"There is no head {head} here, only {name}; leave out --head.")
            raise SettingsError(
                f"There is no head {head} here; choose from {', '.join(map(str, self.heads))}."
            )
        return 0 if head is None else self.heads.index(head)

    @property
    def flows(self) -> HeadFlows:
        return self.solved.flows

    @property
    def scores(self) -> dict[str, Scores]:
        """By method: `values` (H, T) or (H, T, target position), `errors` and `targets`."""
        return self.solved.scores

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
        words = word_grouping(self.word_indices, len(self.words))
        return {name: words.sum(self.scores[name].values, 1) for name in self.spec.word_scores}

    @property
    def span_flows(self) -> Floats:
        """(H, L + 1, S): the flow through each span."""
        return self._by_span(self.flow.nodes)

    @property
    def span_scores(self) -> dict[str, Floats]:
        """By method: (H, S), or (H, S, target). Empty without `spans`."""
        scores = self.scores if self.spans else {}
        return {method: self._by_span(each.values, 1) for method, each in scores.items()}

    @property
    def answer_spans(self) -> list[Span]:
        """The answer's sentences, with offsets into `answer`."""
        return answer_sentences(self.written, self.encoding) if self.written and self.spans else []

    @property
    def answer_span_scores(self) -> dict[str, Floats]:
        """By method: (H, sentence of the answer, S)."""
        steps = self._steps if self.spans else {}
        return {
            name: self.spec.steps_by(SPANS, each, self.encoding) for name, each in steps.items()
        }

    def citations(self, method: str | None = None, head: int | None = None) -> list[Citation]:
        """Each sentence of the answer with its sources, by `method` or else the first score."""
        if not (scores := self.answer_span_scores):
            raise SettingsError("Citations need an answer, scores and spans; use --preset cite.")
        method = one_of("method", method or next(iter(scores)), scores)
        written = (span_text(self.answer or "", span) or "" for span in self.answer_spans)
        found = [
            Citation.of(sentence, self.text, self.spans, row, self.settings.context_field)
            for sentence, row in zip(written, scores[method][self.index_of(head)], strict=True)
        ]
        for n, (probability, effect) in enumerate(zip(*self.chances or (), strict=True)):
            known = None if np.isnan(effect) else float(effect)
            found[n] = found[n]._replace(probability=float(probability), context_effect=known)
        return found

    def routes(
        self, most: int = 5, head: int | None = None, *, answer_span: int | None = None
    ) -> list[Route]:
        """The paths that carry most of a head's flow, the largest first.

        Between spans they begin in the text, and may be those to one sentence of the answer.
        """
        index = self.index_of(head)
        if answer_span is not None:
            if answer_span not in range(len(self.step_routes)):
                raise SettingsError(
                    f"`answer_span` is one of the answer's {len(self.step_routes)} sentences that "
                    "--preset cite explains, counted from 0."
                )
            return self.step_routes[answer_span][index][:most]
        return self.flows.routes(self.spec, index, most)

    @cached_property
    def _steps(self) -> dict[str, Floats]:
        """By method: (H, step, node)."""
        by_head = self.solved.steps
        return {method: np.stack([each[method] for each in by_head]) for method in by_head[0]}

    def _by_span(self, values: Floats, axis: int = -1) -> Floats:
        if not self.spans:
            raise SettingsError("This text has no spans; give --spans sentences.")
        return self.spec.sum_by(SPANS, values, self.encoding, axis)

    def _require_tokens(self) -> None:
        if not self.spec.has_tokens:
            raise SettingsError("These nodes are spans; read `span_flows`, or use --nodes tokens.")
