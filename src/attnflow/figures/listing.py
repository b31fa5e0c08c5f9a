"""A sentence's flows as plain lists and numbers, under the names of the SQL columns."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import LAYER_MEASURES
from attnflow.core.text.answers import SOURCES, strongest
from attnflow.core.text.objective import Prediction
from attnflow.flow.sentence import SentenceFlows


def as_dict(found: SentenceFlows) -> dict[str, Any]:
    measures = {name: _plain(getattr(found.flows, name)()) for name in LAYER_MEASURES}
    shared = found.layer_head_flows
    bottlenecks = found.flow.bottleneck_layer.tolist()
    explains = found.settings.weighting.explains
    heads = [
        {
            "head": head,
            "max_flow": float(found.max_flow[index]),
            "bottleneck_layer": None if bottlenecks[index] < 0 else bottlenecks[index],
            **{name: values[index] for name, values in measures.items()},
            "flow": _plain(found.token_flows[index]),
            "attention": _plain(found.token_attention[index]),
            "scores": _score_rows(found, index),
            "word_scores": _word_rows(found, index),
            "routes": [route._asdict() for route in found.routes(head=head)] if explains else [],
            **_answer_rows(found, index),
        }
        for index, head in enumerate(found.heads)
    ]
    return {
        "text": found.text,
        "tokens": found.tokens,
        "is_special": found.is_special.tolist(),
        "truncated": found.truncated,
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
    }


def _answer_tokens(found: SentenceFlows) -> Iterator[dict[str, Any]]:
    if (answer := found.written) and found.answer_probabilities is not None:
        chances = found.answer_probabilities.tolist()
        for step, (token, span) in enumerate(zip(answer.tokens, answer.spans, strict=True)):
            place = dict(zip(("char_start", "char_end"), span or (None, None), strict=True))
            word = {"word_index": answer.word_indices[step], "probability": chances[step]}
            yield {"step": step, "token": token, **place, **word}


def _answer_rows(found: SentenceFlows, index: int) -> dict[str, list[dict[str, Any]]]:
    def cells(scores: Mapping[str, Floats]) -> Iterator[tuple[str, int, int, float]]:
        for method, each in scores.items():
            for row, column, score in strongest(each[index], found.settings.top_scores).T.tolist():
                yield method, int(row), int(column), score

    return {
        "answer_scores": [
            {"method": method, "step": step, "position": n, "token": found.tokens[n], "score": x}
            for method, step, n, x in cells(found.answer_scores)
        ],
        "answer_word_scores": [
            {"method": method, "answer_word_index": m, "answer_word": found.answer_words[m].form}
            | {"word_index": n, "word": found.words[n].form, "score": x}
            for method, m, n, x in cells(found.answer_word_scores)
        ],
        "answer_word_shares": [
            {"method": method, "answer_word_index": m} | dict(zip(SOURCES, shares, strict=True))
            for method, each in found.answer_word_shares.items()
            for m, shares in enumerate(_plain(each[index]))
        ],
    }


def _score_rows(found: SentenceFlows, index: int) -> list[dict[str, Any]]:
    return [
        {
            "method": method,
            "position": int(position),
            "token": found.tokens[int(position)],
            "target": None if target is None else int(target),
            "score": score,
            "error": error,
        }
        for method, scores in found.scores.items()
        for position, target, score, error in _plain(scores.series(index).T)
    ]


def _word_rows(found: SentenceFlows, index: int) -> list[dict[str, Any]]:
    rows = []
    for method, sums in found.word_scores.items():
        marked = found.scores[method].targets
        targets = [None] if marked is None else np.flatnonzero(marked[index]).tolist()
        for target, number in product(targets, sorted({*found.word_indices} - {None})):  # type: ignore[type-var]
            score = sums[index, number] if target is None else sums[index, number, target]
            word = {"word_index": number, "word": found.words[number].form}  # type: ignore[index]
            rows.append(
                {"method": method, **word, "target": target, "score": _plain(np.array(score))}
            )
    return rows


def _plain(array: Floats) -> Any:
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
