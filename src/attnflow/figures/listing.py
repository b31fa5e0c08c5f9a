"""A computed sentence as plain rows, with the names of the SQL views and their columns.

`show --json` prints these rows, and the explorer queries them for a text that is not stored.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import LAYER_MEASURES
from attnflow.core.text.answers import SOURCES, strongest
from attnflow.core.text.objective import Prediction
from attnflow.core.text.spans import span_text, sum_by_span
from attnflow.core.text.words import sum_by_word
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows

Rows = Iterator[dict[str, Any]]


def view_rows(found: SentenceFlows, view: str, head: int | None) -> Rows:
    """The rows that a view would have for one head, or for all. `word_flows` has only level 0."""
    heads = found.heads if head is None else [head]
    return ({"head": h} | row for h in heads for row in _VIEWS[view](found, found.index_of(h)))


def as_dict(found: SentenceFlows) -> dict[str, Any]:
    measures = {name: _plain(getattr(found.flows, name)()) for name in LAYER_MEASURES}
    shared = found.layer_head_flows
    explains = found.settings.weighting.explains
    heads = [
        {
            "head": head,
            **next(_head_flows(found, index)),
            **{name: values[index] for name, values in measures.items()},
            "flow": _plain(found.flow.nodes[index]),
            "attention": _plain(found.flows.node_attention[index]),
            "scores": [*_token_scores(found, index)],
            "word_scores": [*_word_scores(found, index)],
            "routes": [route._asdict() for route in found.routes(head=head)] if explains else [],
            "answer_scores": [*_answer_scores(found, index)],
            "answer_word_scores": [*_answer_word_scores(found, index)],
            "answer_word_shares": [*_answer_word_shares(found, index)],
            "span_flows": [*_span_flows(found, index)],
            "span_scores": [*_span_scores(found, index)],
            "answer_span_scores": [*_answer_span_scores(found, index)],
        }
        for index, head in enumerate(found.heads)
    ]
    return {
        "text": found.text,
        "tokens": found.tokens,
        "is_special": found.is_special.tolist(),
        "truncated": found.truncated,
        "n_unread_tokens": found.n_unread_tokens,
        **{name: getattr(found, name) for name in Prediction._fields},
        "settings": found.settings.to_dict(),
        "heads": heads,
        "layer_head_flows": shared
        and {name: _plain(getattr(shared, name)) for name in shared._fields},
        "caveat": found.caveat,
        "roles": list(found.roles) or None,
        "answer": found.answer,
        "answer_truncated": found.answer_truncated,
        "answer_tokens": list(_answer_tokens(found)),
        "spans": [*_spans(found)],
        **{
            name: None if (each := getattr(found, name)) is None else _plain(each)
            for name in ("layer_head_relevance", "layer_head_scores")
        },
    }


def _answer_tokens(found: SentenceFlows) -> Rows:
    if (answer := found.written) and found.answer_probabilities is not None:
        chances = found.answer_probabilities.tolist()
        for step, (token, span) in enumerate(zip(answer.tokens, answer.spans, strict=True)):
            place = dict(zip(("char_start", "char_end"), span or (None, None), strict=True))
            word = {"word_index": answer.word_indices[step], "probability": chances[step]}
            yield {"step": step, "token": token, **place, **word}


def _spans(found: SentenceFlows) -> Rows:
    for n, span in enumerate(found.spans):
        place = {"char_start": span.start, "char_end": span.end}
        yield {"span": n, "name": span.name, **place, "text": span_text(found.text, span)}


def _span_flows(found: SentenceFlows, index: int) -> Rows:
    if not found.spans:
        return
    flows, attention = found.span_flows[index], found.flows.node_attention[index]
    attention = attention if found.settings.pooled else sum_by_span(attention, found.encoding)
    both = _plain(np.stack([flows, shares(flows), shares(attention)], -1))
    for (level, nodes), span in product(enumerate(both), _spans(found)):
        amounts = zip(("flow", "flow_share", "attention_share"), nodes[span["span"]], strict=True)
        yield {"level": level, "span": span["span"], "name": span["name"], **dict(amounts)}


def _span_scores(found: SentenceFlows, index: int) -> Rows:
    spans, pooled = [*_spans(found)], found.settings.pooled
    for method, scores in found.scores.items() if spans else ():
        series = scores.series(index) if pooled else scores.by_span(index, found.encoding)
        for span, target, score, _ in _plain(series.T):
            target = None if target is None else int(target)
            yield {"method": method, **spans[int(span)], "target": target, "score": score}


def _answer_span_scores(found: SentenceFlows, index: int) -> Rows:
    spans, sentences = [*_spans(found)], found.answer_spans
    for method, each in found.answer_span_scores.items():
        for m, n, score in strongest(each[index]).T.tolist():
            written = span_text(found.answer or "", sentences[int(m)])
            row = {"method": method, "answer_span": int(m), "answer_text": written}
            yield row | spans[int(n)] | {"score": score}


def _head_flows(found: SentenceFlows, index: int) -> Rows:
    value, layer = float(found.max_flow[index]), int(found.flow.bottleneck_layer[index])
    yield {"max_flow": value, "bottleneck_layer": None if layer < 0 else layer}


def _token_flows(found: SentenceFlows, index: int) -> Rows:
    both = np.stack(
        [shares(found.flows.node_attention[index]), shares(found.flow.nodes[index])], -1
    )
    for level, nodes in enumerate(_plain(both)):
        for position, (attention, flow) in enumerate(nodes):
            place = {"level": level, "position": position, "token": found.tokens[position]}
            yield place | {"attention_share": attention, "flow_share": flow}


def _word_flows(found: SentenceFlows, index: int) -> Rows:
    tokens = shares(found.flow.nodes[index, 0])
    sums = _plain(sum_by_word(tokens, found.word_indices, len(found.words)))
    for word in _words_with_tokens(found):
        yield {"level": 0, **word, "flow_share": sums[word["word_index"]]}


def _token_scores(found: SentenceFlows, index: int) -> Rows:
    for method in found.settings.word_scores:
        scores = found.scores[method]
        for position, target, score, error in _plain(scores.series(index).T):
            place = {"position": int(position), "token": found.tokens[int(position)]}
            place["target"] = None if target is None else int(target)
            yield {"method": method, **place, "score": score, "error": error}


def _word_scores(found: SentenceFlows, index: int) -> Rows:
    for method, sums in found.word_scores.items():
        marked, scores = found.scores[method].targets, _plain(sums[index])
        targets = [None] if marked is None else np.flatnonzero(marked[index]).tolist()
        for target, word in product(targets, _words_with_tokens(found)):
            score = scores[word["word_index"]]
            score = score if target is None else score[target]
            yield {"method": method, **word, "target": target, "score": score}


def _answer_scores(found: SentenceFlows, index: int) -> Rows:
    for method, step, n, x in _kept(found, found.answer_scores, index):
        yield {"method": method, "step": step, "position": n, "token": found.tokens[n], "score": x}


def _answer_word_scores(found: SentenceFlows, index: int) -> Rows:
    for method, m, n, x in _kept(found, found.answer_word_scores, index):
        written = {"answer_word_index": m, "answer_word": found.answer_words[m].form}
        yield {
            "method": method,
            **written,
            "word_index": n,
            "word": found.words[n].form,
            "score": x,
        }


def _answer_word_shares(found: SentenceFlows, index: int) -> Rows:
    for method, each in found.answer_word_shares.items():
        for m, parts in enumerate(_plain(each[index])):
            yield {"method": method, "answer_word_index": m} | dict(
                zip(SOURCES, parts, strict=True)
            )


def _kept(found: SentenceFlows, scores: Mapping[str, Floats], index: int) -> Iterator[Any]:
    """The method, row, column and value of each score that `--top-scores` keeps."""
    for method, each in scores.items():
        for row, column, score in strongest(each[index], found.settings.top_scores).T.tolist():
            yield method, int(row), int(column), score


def _words_with_tokens(found: SentenceFlows) -> Rows:
    for n in sorted({n for n in found.word_indices if n is not None}):
        yield {"word_index": n, "word": found.words[n].form}


def _plain(array: Floats) -> Any:
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]


_VIEWS: dict[str, Callable[[SentenceFlows, int], Rows]] = {
    "head_flows": _head_flows,
    "token_flows": _token_flows,
    "word_flows": _word_flows,
    "word_scores": _word_scores,
    "answer_scores": _answer_scores,
    "answer_word_scores": _answer_word_scores,
    "span_flows": _span_flows,
    "span_scores": _span_scores,
    "answer_span_scores": _answer_span_scores,
}
