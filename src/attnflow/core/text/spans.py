"""Spans: parts of a text, such as its sentences, which are the same for every model.

A text's own spans come first, in order. The template and the answer follow, so that every token is
in exactly one span.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import regex

from attnflow.core.text.records import TOKEN, Answer, Encoding, Record, Span, Tokenized, Word
from attnflow.core.text.sentences import sentence_starts
from attnflow.core.text.words import assign_words
from attnflow.errors import SentenceError

KINDS = ("sentences", "paragraphs", "messages", "fields")
NAMED = "named"  # Each record brings its own ranges; --spans-field implies it.
OTHER, TEMPLATE, ANSWER = Span("other"), Span("template"), Span("answer")
IMAGE = "image"  # The name of an image's span.
MOST_SPANS = np.iinfo(TOKEN["span"]).max

_LONGEST_LABEL = 24
_BLANK_LINE = regex.compile(r"\n\s*\n")


def split_text(record: Record, kind: str, context_field: str | None = None) -> list[Span]:
    """A record's own spans. A message, a pair's text, and a field's last line each end a span.
    An image is a span, and no span is partly in the `context_field`.

    >>> text = "Dr. Li paid $4.50, e.g. in cash. 好。对吗？"
    >>> [text[span.start : span.end] for span in split_text(Record(text), "sentences")]
    ['Dr. Li paid $4.50, e.g. in cash.', '好。', '对吗？']
    """  # noqa: RUF002
    text, given = record.text, record.ranges or ()
    if kind in ("fields", NAMED):
        return [span for span in given if text[span.start : span.end].strip()]
    if kind == "messages":
        turns = record.turns or [("user", 0, len(text))]
        return [Span(*turn) for turn in turns if text[turn[1] : turn[2]].strip()]
    cuts = {0, record.second or 0, len(text), *(turn.start for turn in record.turns or ())}
    cuts |= {text.rfind("\n", a.end, b.start) + 1 for a, b in pairwise(given)}
    context = [span for span in given if context_field and span.field == context_field]
    cuts |= {end or 0 for span in context for end in (span.start, span.end)}
    images = {(each.char_start, each.char_end) for each in record.images}
    cuts |= {end for place in images for end in place}
    if kind == "sentences":
        cuts |= {*_prompts_line_starts(text, given)}
        cuts |= {a + at for a, b in pairwise(sorted(cuts)) for at in sentence_starts(text[a:b])}
    else:
        cuts |= {match.end() for match in _BLANK_LINE.finditer(text)}
    cuts = {cut for cut in cuts if not any(start < cut < end for start, end in images)}
    places = [_trimmed(text, a, b) for a, b in pairwise(sorted(cuts)) if text[a:b].strip()]
    fields = (given[n][3:] if n is not None else () for n in _owners(places, given))
    return [
        Span(IMAGE if place in images else kind[:-1], *place, *field)
        for place, field in zip(places, fields, strict=True)
    ]


def with_spans(
    record: Record, pieces: Tokenized, kind: str, context_field: str | None, *, answers: bool
) -> Tokenized:
    """Give each token its span. White space between two sentences belongs to the earlier one."""
    own, encoding = split_text(record, kind, context_field), pieces.encoding
    spans = [*own, *[OTHER] * (kind == NAMED), TEMPLATE, *[ANSWER] * answers]
    if len(spans) > MOST_SPANS:
        raise SentenceError(
            f"it has {len(spans):,} spans, and the limit is {MOST_SPANS:,}; use larger --spans"
        )
    owners = _owners(pieces.spans, own)
    if kind in ("fields", NAMED):  # The text between them is the --prompt's template, or "other".
        encoding["span"] = [len(own) if n is None else n for n in owners]
    else:
        encoding["span"] = _or_previous(owners, pieces.spans, own)
    encoding["span"][encoding["special"]] = len(spans) - 1 - answers
    encoding["n_spans"] = len(spans)
    if pieces.answer:
        mark_answer(encoding, pieces.answer)
    return pieces._replace(text_spans=spans)


def mark_answer(encoding: Encoding, answer: Answer) -> None:
    """Put the answer's tokens in the last span, and each in its sentence of the answer."""
    if n_spans := encoding["n_spans"][0]:
        written = encoding[-len(answer.ids) :]
        written["span"], written["n_spans"] = n_spans - 1, n_spans
        written["answer_span"] = _sentence_numbers(answer)


def _sentence_numbers(answer: Answer) -> list[int]:
    """The sentence of each of an answer's tokens. Only sentences that have a token are counted."""
    found = split_text(Record(answer.text), "sentences") or [Span("sentence", 0, 0)]
    owners = _or_previous(_owners(answer.spans, found), answer.spans, found)
    _, numbers = np.unique(np.maximum.accumulate(owners), return_inverse=True)
    return list(map(int, numbers))


def answer_sentences(answer: Answer, encoding: Encoding) -> list[Span]:
    """The sentences that `mark_answer` put the tokens in. A stored answer is never split again,
    since its scores belong to the sentences that it had then.
    """
    numbers, starts = encoding["answer_span"][-len(answer.ids) :], [0]
    for step in np.flatnonzero(numbers[1:] != numbers[:-1]) + 1:
        place = answer.spans[step]
        starts.append(place[0] if place else starts[-1])
    places = (_trimmed(answer.text, a, b) for a, b in pairwise([*starts, len(answer.text)]))
    return [Span("sentence", min(start, end), end) for start, end in places]


def text_spans(encoding: Encoding) -> range:
    """The spans that are neither the answer nor the template. It takes tokens, or their spans."""
    return range(int(encoding["n_spans"][0]) - 1 - int(encoding["answer"][-1]))


def span_text(text: str, span: Span) -> str | None:
    return None if span.start is None else text[span.start : span.end]


def span_labels(text: str, spans: Sequence[Span]) -> list[str]:
    """A short name for each span, for an axis or a route.

    >>> span_labels("So it goes. Yes.", [Span("sentence", 0, 11), Span("verb", 12, 16), TEMPLATE])
    ['[0] So it goes.', '[1] verb: Yes.', 'template']
    """
    labels = []
    for n, span in enumerate(spans):
        words = " ".join((span_text(text, span) or "").split())
        words = words if f"{span.name}s" in (*KINDS, "images") else f"{span.name}: {words}"
        words = words if len(words) <= _LONGEST_LABEL else words[: _LONGEST_LABEL - 1] + "…"
        labels.append(span.name if span.start is None else f"[{n}] {words}")
    return labels


def _prompts_line_starts(text: str, fields: Sequence[Span]) -> Iterator[int]:
    """A line break before a --prompt's first field, or after its last, wraps no sentence."""
    if fields:
        yield text.rfind("\n", 0, fields[0].start) + 1
        yield text.find("\n", fields[-1].end) + 1


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[start:end]
    return end - len(part.lstrip()), start + len(part.rstrip())


def _owners(places: Sequence[tuple[int, int] | None], spans: Sequence[Span]) -> list[int | None]:
    return assign_words(places, [Word("", span.start or 0, span.end or 0) for span in spans])


def _or_previous(
    owners: Sequence[int | None], places: Sequence[tuple[int, int] | None], spans: Sequence[Span]
) -> list[int]:
    """Give a token that overlaps no span the span before it."""
    starts, found = [span.start or 0 for span in spans], [0]
    for owner, place in zip(owners, places, strict=True):
        before = max(bisect_right(starts, place[0]) - 1, 0) if place else found[-1]
        found.append(before if owner is None else owner)
    return found[1:]
