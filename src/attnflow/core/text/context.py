"""A prompt's context: the part that an answer may draw on, as opposed to the question.

To test it, the model reads the prompt once more with the context's tokens deleted.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.text.records import Encoding, Record, Span, Tokenized
from attnflow.core.text.spans import span_text, split_text

# A sentence that ends in one of these asks, or introduces what follows, as "Answer:" does.
_ASKING_MARKS = ("?", "\uff1f", "\u061f", ":", "\uff1a")


class SentenceChances(NamedTuple):
    """Each field has a number for each sentence of an answer."""

    probability: Floats
    context_effect: Floats  # The fall in its log-probability. NaN if that cannot be measured.


def mark_context(record: Record, pieces: Tokenized, field: str | None) -> None:
    """Flag the tokens of the --prompt's `field`, or else of any images, or else of all but the
    questions.
    """
    if record.images and not field:
        pieces.encoding["context"] = pieces.encoding["image"]
        return
    ranges = [*(_of_field(record, field) if field else _of_statements(record))]
    if ranges:
        starts, ends = np.array(ranges).T
        first, last = np.array([place or (0, 0) for place in pieces.spans]).T
        nearest = np.searchsorted(starts, last) - 1  # The last range that begins before its end.
        pieces.encoding["context"] = (nearest >= 0) & (first < ends[nearest])


def is_context(text: str, span: Span, field: str | None) -> bool:
    if field:
        return span.field == field
    return not (span_text(text, span) or "?").endswith(_ASKING_MARKS)


def without(encoding: Encoding, deleted: Bools) -> Encoding | None:
    """A prompt and its answer without some tokens. None if no token of the prompt is left."""
    shorter = encoding[~deleted]
    if shorter["answer"][0] or shorter["decoded"][0]:
        return None
    shorter["target"] = np.roll(shorter["answer"], -1)
    return shorter


def sum_by_sentence(encoding: Encoding, by_token: Floats) -> Floats:
    """From a number for each of an answer's tokens to their sums over its sentences."""
    return np.asarray(np.bincount(encoding["answer_span"][encoding["answer"]], by_token), float)


def sentence_probabilities(encoding: Encoding, of_tokens: Floats) -> Floats:
    return np.asarray(np.exp(sum_by_sentence(encoding, logarithms(of_tokens))))


def logarithms(probabilities: Floats) -> Floats:
    """Finite, even where a probability was rounded to 0."""
    return np.asarray(np.log(np.maximum(np.asarray(probabilities, float), np.finfo(float).tiny)))


def _of_field(record: Record, field: str) -> Iterator[tuple[int, int]]:
    """A list's items make one range, with the line breaks between them."""
    own = [span for span in record.ranges or () if span.field == field]
    numbers = np.cumsum([not span.item for span in own])
    for _, items in groupby(zip(numbers, own, strict=True), lambda each: each[0]):
        yield from _covering([span for _, span in items])


def _of_statements(record: Record) -> Iterator[tuple[int, int]]:
    """A --prompt's own words, such as an instruction, are left out too."""
    sentences = split_text(record, "sentences")
    has_fields = any(each.field for each in sentences)

    def counts(sentence: Span) -> bool:
        return is_context(record.text, sentence, None) and bool(sentence.field or not has_fields)

    for counted, stretch in groupby(sentences, counts):
        if counted:
            yield from _covering([*stretch])


def _covering(spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    start, end = spans[0].start or 0, spans[-1].end or 0
    if start < end:
        yield start, end
