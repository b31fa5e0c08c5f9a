"""A computed sentence as plain lists and numbers, for `show --json`. Its rows are the views'."""

from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.series import LAYER_MEASURES
from attnflow.core.text.answers import SOURCES
from attnflow.core.text.objective import Prediction
from attnflow.db.memory import MemoryStore
from attnflow.db.read.unstored import sentence_in_memory
from attnflow.flow.sentence import SentenceFlows

Rows = list[dict[str, Any]]

# For each list of a head: the view that gives it, and the columns that are shown.
_LISTS = {
    "scores": ("token_scores", "method, position, token, target, score, error"),
    "word_scores": ("word_scores", "method, word_index, word, target, score"),
    "answer_scores": ("answer_scores", "method, step, position, token, score"),
    "answer_word_scores": (
        "answer_word_scores",
        "method, answer_word_index, answer_word, word_index, word, score",
    ),
    "span_flows": ("span_flows", "level, span, name, flow, flow_share, attention_share"),
    "span_scores": ("span_scores", "method, span, target, score"),
    "answer_span_scores": ("answer_span_scores", "method, answer_span, answer_text, span, score"),
    "citations": ("citations", "answer_span, answer_text, rank, span, text, share, score"),
}


def in_memory(found: SentenceFlows) -> MemoryStore:
    """The views, over this sentence alone."""
    return sentence_in_memory(found.spec, found.text, found.pieces, found.results())


def as_dict(found: SentenceFlows) -> dict[str, Any]:
    store, shared = in_memory(found), found.layer_head_flows
    spans = store.rows("spans", "span, name, char_start, char_end, text")
    return {
        "text": found.text,
        "tokens": found.tokens,
        "is_special": found.is_special.tolist(),
        "truncated": found.truncated,
        "n_unread_tokens": found.n_unread_tokens,
        **{name: getattr(found, name) for name in Prediction._fields},
        "settings": found.settings.to_dict(),
        "heads": _heads(found, store, spans),
        "layer_head_flows": shared and {name: _plain(x) for name, x in shared._asdict().items()},
        "caveat": found.caveat,
        "roles": list(found.roles) or None,
        "answer": found.answer,
        "answer_truncated": found.answer_truncated,
        "answer_tokens": _answer_tokens(found, store),
        "spans": spans,
        "layer_head_relevance": _plain(found.layer_head_relevance),
        "layer_head_scores": _plain(found.layer_head_scores),
        "answer_probability": found.answer_probability,
        "answer_spans": _answer_spans(found, store),
        **(_of_images(store) if found.images else {}),
    }


def _of_images(store: MemoryStore) -> dict[str, Rows]:
    names = ("images", "image_scores", "answer_image_scores")
    return {name: store.rows(name, "* EXCLUDE (run, sentence)") for name in names}


def _heads(found: SentenceFlows, store: MemoryStore, spans: Rows) -> Rows:
    measures = {name: _plain(getattr(found.flows, name)()) for name in LAYER_MEASURES}
    heads, explains = {}, found.settings.weighting.explains
    for index, row in enumerate(store.rows("head_flows", "head, max_flow, bottleneck_layer")):
        routes = found.routes(head=row["head"]) if explains else []
        heads[row["head"]] = row | {
            **{name: values[index] for name, values in measures.items()},
            "flow": _plain(found.flow.nodes[index]),
            "attention": _plain(found.flows.node_attention[index]),
            "routes": [route._asdict() for route in routes],
            "answer_word_shares": _answer_word_shares(found, index),
            **{name: [] for name in _LISTS},
        }
    order = {method: n for n, method in enumerate(found.scores)}
    for name, (view, columns) in _LISTS.items():
        rows = store.rows(view, f"head, {columns}")
        for row in sorted(rows, key=lambda row: order.get(row.get("method", ""), 0)):
            about = spans[row["span"]] if name.endswith("span_scores") else {}
            heads[row.pop("head")][name].append(row | about)
    return [*heads.values()]


def _answer_tokens(found: SentenceFlows, store: MemoryStore) -> Rows:
    if found.answer_probabilities is None:
        return []
    rows = store.rows("answer_tokens", "step, token, char_start, char_end, word_index")
    chances = found.answer_probabilities.tolist()
    return [row | {"probability": chance} for row, chance in zip(rows, chances, strict=True)]


def _answer_spans(found: SentenceFlows, store: MemoryStore) -> Rows:
    if found.chances is None:
        return []
    rows = store.rows("answer_spans", "answer_span, char_start, char_end, text")
    return [
        row | dict(zip(found.chances._fields, numbers, strict=True))
        for row, numbers in zip(rows, _plain(np.transpose(found.chances)), strict=True)
    ]


def _answer_word_shares(found: SentenceFlows, index: int) -> Rows:
    return [
        {"method": method, "answer_word_index": word, **dict(zip(SOURCES, shares, strict=True))}
        for method, by_head in found.answer_word_shares.items()
        for word, shares in enumerate(_plain(by_head[index]))
    ]


def _plain(array: Floats | None) -> Any:
    """Nested lists, with None for NaN."""
    if array is None:
        return None
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
