"""The spans that a record brings: named ranges from a field, or the fields of its --prompt."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from attnflow.core.text.records import Span, text_fault
from attnflow.core.text.words import occurrences, split_words
from attnflow.errors import SentenceError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.prompt import FieldRange
from attnflow.producer.fields.values import as_option
from attnflow.producer.records.targets import place_target

_FORMS = 'named spans such as {"subject": [0, 8]} or [{"name": "subject", "start": 0, "end": 8}]'


def field_spans(ranges: Sequence[FieldRange]) -> tuple[Span, ...]:
    return tuple(Span(field, start, end, field, item) for field, start, end, item in ranges)


def named_spans(given: Any, text: str, indent: int = 0) -> tuple[Span, ...]:
    """A place is a range of characters, a word's index, or words that occur once in the text.

    >>> [each[:3] for each in named_spans({"noun": "box", "subject": [4, 8]}, "The keys to a box")]
    [('subject', 4, 8), ('noun', 14, 17)]
    """
    spans = []
    for name, place in _pairs(parse_cell(given) if isinstance(given, str) else given):
        if text_fault(name):
            raise SentenceError(f"is not {_FORMS}")
        # A string that stands in the text, such as "3" or "10:30", is that text and no position.
        literal = isinstance(place, str) and occurrences(place, text)
        typed = "{}:{}".format(*literal[0]) if literal and not literal[1:] else as_option(place)
        found, fault = place_target(typed, text, text, 0 if literal else indent, in_second=False)
        if literal and literal[1:]:
            fault = f"is in its text {len(literal)} times; give a range, such as {[*literal[0]]}"
        if isinstance(found, int) and not fault:
            words = split_words(text)
            found = words[found][1:3] if found < len(words) else None
        if fault or not isinstance(found, tuple):
            raise SentenceError(
                f"has a span {name[:40]!r}, {as_option(place)[:40]}, that "
                f"{fault or 'is past its last word'}; the text has {len(text):,} characters"
            )
        spans.append(Span(name, *found))
    spans.sort(key=lambda span: span[1:3])
    for first, second in pairwise(spans):
        if (first.end or 0) > (second.start or 0):
            raise SentenceError(
                f"has the spans {first.name[:40]!r} and {second.name[:40]!r}, which overlap; a "
                "token can be in only one"
            )
    return tuple(spans)


def _pairs(given: Any) -> Iterator[tuple[Any, Any]]:
    """Each name with its place. A null place means that the record lacks that span."""
    if isinstance(given, Mapping):
        for name, place in given.items():
            several = isinstance(place, list) and not all(isinstance(n, int) for n in place)
            for each in place if several else [place] if place not in (None, []) else []:
                yield name, _range(each) if isinstance(each, Mapping) else each
    elif isinstance(given, list):
        for each in given:
            if isinstance(each, Mapping):
                yield each.get("name", each.get("label")), _range(each)
            elif isinstance(each, list) and len(each) == 3:  # As spaCy and doccano write them.
                yield each[2], each[:2]
            else:
                raise SentenceError(f"is not {_FORMS}")
    else:
        raise SentenceError("is missing" if given in (None, "") else f"is not {_FORMS}")


def _range(given: Mapping[str, Any]) -> list[Any]:
    return [given.get("start"), given.get("end")]
