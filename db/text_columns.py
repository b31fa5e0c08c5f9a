"""The rows of consecutive sentences, their tokens and their words, column by column.

There are dozens of rows for each sentence, so no Python step is taken for a single row.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from attnflow.core.text.records import TOKEN, Record, Tokenized
from attnflow.db.schema import tables

ColumnValues = dict[str, Any]  # By column: its values, or None if they are all NULL.
_NULL = -1


def sentence_columns(
    run_id: int,
    start: int,
    first_record: int,
    records: Sequence[Record],
    found: Sequence[Tokenized],
) -> ColumnValues:
    """A column with the name of one of the record's fields takes that."""
    fields = zip(Record._fields, zip(*records, strict=True), strict=True)
    return {name: values for name, values in fields if name in tables.sentences.c} | {
        "run_id": [run_id] * len(records),
        "sentence": range(start, start + len(records)),
        "fingerprint": [record.fingerprint for record in records],
        "record": [first_record + record.record for record in records],
        "state": ["failed" if each.error else "pending" for each in found],
        "error": [each.error for each in found],
        "n_tokens": [len(each.encoding) for each in found],
        "truncated": [each.truncated for each in found],
        "n_unread_tokens": [each.n_unread_tokens for each in found],
        "encoding": [None if each.error else each.encoding.tobytes() for each in found],
        "objective": [each.objective.to_json() for each in found],
        "n_spans": [len(each.text_spans) or None for each in found],
        "answer": [
            each.answer.text if each.answer else record.answer
            for record, each in zip(records, found, strict=True)
        ],
    }


def token_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> ColumnValues:
    spans = _joined(each.spans for each in found)
    tokens = np.frombuffer(b"".join(each.encoding.tobytes() for each in found), TOKEN)
    offsets = _numbers(chain.from_iterable([span or (_NULL, _NULL) for span in spans]))
    in_span = np.ma.masked_where(tokens["n_spans"] == 0, tokens["span"].astype(int))
    roles = any(each.roles for each in found)
    return _keys(run_id, start, [len(each.tokens) for each in found], "position") | {
        "char_start": offsets[::2],
        "char_end": offsets[1::2],
        "word_index": _word_indices(found),
        "is_special": tokens["special"],
        "token": _joined(each.tokens for each in found),
        "role": _joined(e.roles or [None] * len(e.tokens) for e in found) if roles else None,
        "span": in_span if in_span.count() else None,
    }


def span_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> ColumnValues:
    if not (spans := _joined(each.text_spans for each in found)):
        return {}
    names, starts, ends, fields, items = zip(*spans, strict=True)
    return _keys(run_id, start, [len(each.text_spans) for each in found], "span") | {
        "name": names,
        "char_start": _optional(starts),
        "char_end": _optional(ends),
        "field": fields,
        "item": _optional(items),
        "role": _joined(map(_roles_of_spans, found)),
    }


def _roles_of_spans(found: Tokenized) -> Iterable[str | None]:
    """In a chat, the role of the message that a span of the text is in."""
    roles = dict(zip(found.encoding["span"].tolist(), found.roles, strict=False))
    return (None if each.start is None else roles.get(n) for n, each in enumerate(found.text_spans))


def word_columns(run_id: int, start: int, found: Sequence[Tokenized]) -> ColumnValues:
    if not (words := _joined(each.words for each in found)):
        return {}
    counts = [len(each.words) for each in found]
    firsts = np.repeat(np.cumsum(counts) - counts, [len(each.word_indices) for each in found])
    forms, starts, ends, tags = ([*map(itemgetter(n), words)] for n in range(4))
    roles = any(each.roles for each in found)
    return _keys(run_id, start, counts, "word_index") | {
        "char_start": _numbers(starts),
        "char_end": _numbers(ends),
        "n_tokens": np.bincount((_word_indices(found) + firsts).compressed(), minlength=len(words)),
        "word": forms,
        "tags": tags if any(tags) else None,
        "role": _joined(map(_roles_of_words, found)) if roles else None,
    }


def _roles_of_words(found: Tokenized) -> Iterable[str | None]:
    roles = dict(zip(found.word_indices, found.roles, strict=False))
    return map(roles.get, range(len(found.words)))


def _word_indices(found: Sequence[Tokenized]) -> Any:
    return _optional(chain.from_iterable(each.word_indices for each in found))


def _keys(run_id: int, start: int, counts: Sequence[int], numbered: str) -> ColumnValues:
    return {
        "run_id": np.full(sum(counts), run_id),
        "sentence": np.arange(start, start + len(counts)).repeat(counts),
        numbered: np.arange(sum(counts)) - np.repeat(np.cumsum(counts) - counts, counts),
    }


def _optional(values: Iterable[int | None]) -> Any:
    return _numbers([_NULL if value is None else value for value in values])


def _numbers(values: Iterable[int]) -> Any:
    return np.ma.masked_equal(np.fromiter(values, int), _NULL)


def _joined(parts: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(parts))
