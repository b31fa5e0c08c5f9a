"""One sentence's flows, as figures draw them and Python shows them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from attnflow.core.answers import by_words, strongest
from attnflow.core.arrays import Bools, Floats
from attnflow.core.objective import Objective, Prediction
from attnflow.core.records import LAYER_MEASURES, Answer, Word
from attnflow.core.settings import MEAN_HEAD, Settings
from attnflow.core.words import sum_by_word
from attnflow.errors import SettingsError
from attnflow.flow.heads import HeadFlows
from attnflow.flow.joint import LayerHeads
from attnflow.flow.routes import Route, strongest_routes
from attnflow.flow.scores.stack import Scores
from attnflow.flow.solve import Flow


@dataclass(frozen=True, eq=False, repr=False)
class SentenceFlows:
    """A sentence's flows. The first axis of every array follows `heads`."""

    text: str
    tokens: list[str]
    truncated: bool
    heads: tuple[int, ...]
    settings: Settings
    flows: HeadFlows
    scores: dict[str, Scores] = field(default_factory=dict)
    """By method: `values` (H, T) or (H, T, target position), `errors` and `targets`."""
    prediction: str | None = None
    probability: float | None = None
    caveat: str | None = None
    """What the flows leave out of the model."""
    explained: str | None = None
    """The class, word or answer that is explained, against `explained_versus` or else all."""
    explained_versus: str | None = None
    explained_score: float | None = None
    words: Sequence[Word] = ()
    word_indices: Sequence[int | None] = ()
    """Each token's word."""
    causal: bool = False
    objective: Objective = field(default_factory=Objective)
    roles: Sequence[str] = ()
    """Each token's, in a chat."""
    written: Answer | None = None
    answer_probabilities: Floats | None = None
    answer_scores: Mapping[str, Floats] = field(default_factory=dict)
    """By method: (H, step, token). NaN for the tokens that a step has not read."""

    @property
    def answer(self) -> str | None:
        return self.written.text if self.written else None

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
        return self.flow.nodes

    @property
    def token_attention(self) -> Floats:
        """(H, L + 1, T): the attention that each node receives as a key; NaN where it is none."""
        return self.flows.node_attention

    @property
    def layer_head_flows(self) -> LayerHeads | None:
        """In a joint network: each real head's `attention`, `flow` and `cut_share`, (L, head)."""
        shared = self.flows.layer_heads
        return None if shared is None else LayerHeads(*(part[0] for part in shared))

    @property
    def is_special(self) -> Bools:
        """(T,)"""
        return np.asarray(self.flows.encodings["special"][0])

    @property
    def signed_weights(self) -> Floats | None:
        """(H, L, query, key): `attention`, less the capacities of the network that opposes it."""
        return (
            None if self.flows.opposing is None else self.attention - self.flows.opposing.attention
        )

    @property
    def word_scores(self) -> dict[str, Floats]:
        """By method: (H, word), or (H, word, target position). NaN for a word with no token."""
        owners, n_words = self.word_indices, len(self.words)
        return {
            method: sum_by_word(scores.values.swapaxes(1, -1), owners, n_words).swapaxes(1, -1)
            for method, scores in self.scores.items()
        }

    def routes(self, most: int = 5, head: int | None = None) -> list[Route]:
        """The paths of tokens that carry most of a head's flow, the largest first."""
        idles = self.causal and self.settings.weighting.conserved
        return strongest_routes(self.flow.edges[self.index_of(head)], most, causal=idles)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, under the names of the SQL columns. NaN becomes None."""
        measures = {name: _plain(getattr(self.flows, name)()) for name in LAYER_MEASURES}
        shared = self.layer_head_flows
        bottlenecks = self.flow.bottleneck_layer.tolist()
        explains = self.settings.weighting.explains
        heads = [
            {
                "head": head,
                "max_flow": float(self.max_flow[index]),
                "bottleneck_layer": None if bottlenecks[index] < 0 else bottlenecks[index],
                **{name: values[index] for name, values in measures.items()},
                "flow": _plain(self.token_flows[index]),
                "attention": _plain(self.token_attention[index]),
                "scores": self._score_rows(index),
                "word_scores": self._word_rows(index),
                "routes": [route._asdict() for route in self.routes(head=head)] if explains else [],
                **self._answer_rows(index),
            }
            for index, head in enumerate(self.heads)
        ]
        return {
            "text": self.text,
            "tokens": self.tokens,
            "is_special": self.is_special.tolist(),
            "truncated": self.truncated,
            **{name: getattr(self, name) for name in Prediction._fields},
            "settings": self.settings.to_dict(),
            "heads": heads,
            "layer_head_flows": shared
            and {name: _plain(getattr(shared, name)) for name in shared._fields},
            "caveat": self.caveat,
            "roles": list(self.roles) or None,
            "answer": self.answer,
            "answer_tokens": list(self._answer_tokens()),
        }

    def _answer_tokens(self) -> Iterator[dict[str, Any]]:
        if (answer := self.written) and self.answer_probabilities is not None:
            chances = self.answer_probabilities.tolist()
            for step, (token, span) in enumerate(zip(answer.tokens, answer.spans, strict=True)):
                place = dict(zip(("char_start", "char_end"), span or (None, None), strict=True))
                word = {"word_index": answer.word_indices[step], "probability": chances[step]}
                yield {"step": step, "token": token, **place, **word}

    def _answer_rows(self, index: int) -> dict[str, list[dict[str, Any]]]:
        def cells(scores: Mapping[str, Floats]) -> Iterator[tuple[str, int, int, float]]:
            for method, each in scores.items():
                for row, column, score in strongest(
                    each[index], self.settings.top_scores
                ).T.tolist():
                    yield method, int(row), int(column), score

        return {
            "answer_scores": [
                {"method": method, "step": step, "position": n, "token": self.tokens[n], "score": x}
                for method, step, n, x in cells(self.answer_scores)
            ],
            "answer_word_scores": [
                {"method": method, "answer_word_index": m, "answer_word": self.answer_words[m].form}
                | {"word_index": n, "word": self.words[n].form, "score": x}
                for method, m, n, x in cells(self.answer_word_scores)
            ],
        }

    def _score_rows(self, index: int) -> list[dict[str, Any]]:
        return [
            {
                "method": method,
                "position": int(position),
                "token": self.tokens[int(position)],
                "target": None if target is None else int(target),
                "score": score,
                "error": error,
            }
            for method, scores in self.scores.items()
            for position, target, score, error in _plain(scores.series(index).T)
        ]

    def _word_rows(self, index: int) -> list[dict[str, Any]]:
        rows = []
        for method, sums in self.word_scores.items():
            marked = self.scores[method].targets
            targets = [None] if marked is None else np.flatnonzero(marked[index]).tolist()
            for target, number in product(targets, sorted({*self.word_indices} - {None})):  # type: ignore[type-var]
                score = sums[index, number] if target is None else sums[index, number, target]
                word = {"word_index": number, "word": self.words[number].form}  # type: ignore[index]
                rows.append(
                    {"method": method, **word, "target": target, "score": _plain(np.array(score))}
                )
        return rows


def _plain(array: Floats) -> Any:
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
