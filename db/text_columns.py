"""The rows of consecutive sentences, their tokens and their words, as a list for each column.

There are dozens of rows for each sentence, so no Python step is taken for a single row.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from attnflow.core.text.records import TOKEN, Record, Tokenized
from attnflow.db.schema import tables

Lists = dict[str, Sequence[Any]]


def sentence_columns(
    run_id: int,
    start: int,
    first_record: int,
    records: Sequence[Record],
    found: Sequence[Tokenized],
) -> Lists:
    """A column with the name of one of the record's fields takes that."""
    fields = zip(Record._fields, zip(*records, strict=True), strict=True)
    return {name: values for name, values in fields if name in tables.sentences.c} | {
        "run_id": [run_id] * len(records),
        "sentence": range(start, start + len(records)),
        "fingerprint": [record.fingerprint for record in records],
        "record": [first_record + record.record for record in records],
        "state": ["failed" if each.error else "pending" for each in found],
        "error": [each.error for each in found],
        "n_tokens": [len(each.tokens) for each in found],
        "truncated": [each.truncated for each in found],
        "encoding": [None if each.error else each.encoding.tobytes() for each in found],
        "objective": [each.objective.to_json() for each in found],
        "n_spans": [len(each.text_spans) or None for each in found],
        "answer": [
            each.answer.text if each.answer else record.answer
            for record, each in zip(records, found, strict=True)
        ],
    }


def token_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> Lists:
    spans = _joined(each.spans for each in found)
    tokens = np.frombuffer(b"".join(each.encoding.tobytes() for each in found), TOKEN)
    spans_of_tokens = np.ma.masked_where(tokens["n_spans"] == 0, tokens["span"])  # As NULL.
    return _keys(run_id, start, [len(each.tokens) for each in found], "position") | {
        "char_start": [span and span[0] for span in spans],
        "char_end": [span and span[1] for span in spans],
        "word_index": _joined(each.word_indices for each in found),
        "is_special": tokens["special"].astype(int).tolist(),  # SQLite binds an int faster.
        "token": _joined(each.tokens for each in found),
        "role": _joined(each.roles or [None] * len(each.tokens) for each in found),
        "span": spans_of_tokens.tolist() if tokens["n_spans"].any() else (),
    }


def span_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> Lists:
    if not (spans := _joined(each.text_spans for each in found)):
        return {}
    names = ("name", "char_start", "char_end", "field", "item")
    return _keys(run_id, start, [len(each.text_spans) for each in found], "span") | {
        "role": _joined(map(_roles_of_spans, found)),
        **dict(zip(names, zip(*spans, strict=True), strict=True)),
    }


def _roles_of_spans(found: Tokenized) -> Iterable[str | None]:
    """In a chat, the role of the message that a span of the text is in."""
    roles = dict(zip(found.encoding["span"].tolist(), found.roles, strict=False))
    return (None if each.start is None else roles.get(n) for n, each in enumerate(found.text_spans))


def word_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> Lists:
    if not (words := _joined(each.words for each in found)):
        return {}
    counts = [len(each.words) for each in found]
    owners = np.array(_joined(each.word_indices for each in found), float)  # None becomes NaN.
    owners += np.repeat(np.cumsum(counts) - counts, [len(each.word_indices) for each in found])
    columns = zip(("word", "char_start", "char_end", "tags"), zip(*words, strict=True), strict=True)
    return _keys(run_id, start, counts, "word_index") | {
        "n_tokens": np.bincount(owners[owners >= 0].astype(int), minlength=len(words)).tolist(),
        "role": _joined(map(_roles_of_words, found)),
        **dict(columns),
    }


def _roles_of_words(found: Tokenized) -> Iterable[str | None]:
    if not found.roles:
        return [None] * len(found.words)
    roles = dict(zip(found.word_indices, found.roles, strict=True))
    return map(roles.get, range(len(found.words)))


def _keys(run_id: int, start: int, counts: Sequence[int], numbered: str) -> Lists:
    return {
        "run_id": [run_id] * sum(counts),
        "sentence": np.arange(start, start + len(counts)).repeat(counts).tolist(),
        numbered: _joined(map(range, counts)),
    }


def _joined(parts: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(parts))
