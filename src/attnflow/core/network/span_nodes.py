"""Spans as the nodes of a network. `core/text/spans.py` divides a text into them."""

from collections.abc import Iterator, Sequence

import numpy as np

from attnflow.core.grouping import Grouping
from attnflow.core.network.layout import Layout, SummedLayout, SummedRelevanceLayout
from attnflow.core.network.nodes import NodeKind
from attnflow.core.text.records import TOKEN, Encoding, Tokenized
from attnflow.core.text.spans import span_labels, text_spans


class SpanNodes(NodeKind):
    """Each span is a node, and each sentence of an answer is a step."""

    unit = "span"
    summed = True

    def of_tokens(self, encoding: Encoding) -> Grouping:
        return Grouping(encoding["span"].astype(int), int(encoding["n_spans"][0]))

    def level(self, encoding: Encoding) -> Encoding:
        """A span with no token is not `kept`."""
        nodes, spans = np.zeros(encoding["n_spans"][0], TOKEN), encoding["span"]
        for name in ("id", "mask", "kept", "target", "answer", "answer_span"):
            np.maximum.at(nodes[name], spans, encoding[name])
        nodes["special"][spans] = True
        nodes["special"][spans[~encoding["special"]]] = False
        nodes["span"], nodes["n_spans"] = np.arange(len(nodes)), len(nodes)
        return nodes

    def labels(self, text: str, pieces: Tokenized) -> list[str]:
        return span_labels(text, pieces.text_spans)

    def route_starts(self, level: Encoding) -> Sequence[int]:
        return text_spans(level)

    def layout(self, n_layers: int, causal: bool, conserved: bool) -> Layout:
        """Spans are not in the tokens' order, so even a decoder's matrices are whole."""
        return (SummedRelevanceLayout if conserved else SummedLayout)(n_layers)

    def of_answer(self, encoding: Encoding) -> Grouping:
        sentences = encoding["answer_span"][encoding["answer"]].astype(int)
        return Grouping(sentences, int(sentences[-1]) + 1)

    def steps(self, encoding: Encoding) -> Iterator[Encoding]:
        """Each has all the tokens, and as its targets those that predict one sentence."""
        for number in range(self._n_steps(encoding)):
            aimed = encoding.copy()
            aimed["target"] = np.roll(encoding["answer"] & (encoding["answer_span"] == number), -1)
            yield aimed

    def step_lengths(self, encoding: Encoding) -> Sequence[int]:
        return [int(encoding["n_spans"][0])] * self._n_steps(encoding)

    def is_single_step(self, encoding: Encoding) -> bool:
        return bool(encoding["answer_span"][-1] == 0)

    def _n_steps(self, encoding: Encoding) -> int:
        return 0 if self.is_single_step(encoding) else int(encoding["answer_span"][-1]) + 1


SPANS = SpanNodes()
