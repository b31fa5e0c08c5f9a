"""The spans that a record brings: named ranges from a field, or the fields of its --prompt."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from attnflow.core.text.records import Span, text_fault
from attnflow.core.text.words import split_words
from attnflow.errors import SentenceError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.prompt import FieldRange
from attnflow.producer.fields.values import as_option, as_text, flattened, json_value, range_in
from attnflow.producer.records.targets import WHOLE_TEXT, Origin, UnknownOriginError, place

_FORMS = 'named spans such as {"subject": [0, 8]} or [{"name": "subject", "start": 0, "end": 8}]'
# Ours; spaCy's and doccano's; Label Studio's; and those of transformers' pipelines.
_NAME_KEYS = ("name", "label_", "label", "labels", "entity_group", "entity")

Pairs = Iterator[tuple[Any, Any]]  # Each span's name and place.


def field_spans(ranges: Sequence[FieldRange]) -> tuple[Span, ...]:
    return tuple(Span(field, start, end, field, item) for field, start, end, item in ranges)


def named_spans(given: Any, text: str, origin: Origin = WHOLE_TEXT) -> tuple[Span, ...]:
    """A place is a range of characters, a word's index, or words that occur once in the text.

    >>> [each[:3] for each in named_spans({"noun": "box", "subject": [4, 8]}, "The keys to a box")]
    [('subject', 4, 8), ('noun', 14, 17)]
    """
    spans = []
    for name, where in _pairs(json_value(parse_cell(given), too_deep=str)):
        if text_fault(name):
            raise SentenceError(f"is not {_FORMS}")
        try:
            spans.append(Span(name, *_range(where, text, origin)))
        except UnknownOriginError:
            raise
        except SentenceError as fault:
            raise SentenceError(
                f"has a span {name[:40]!r}, {as_option(where)[:40]}, that {fault}; the text has "
                f"{len(text):,} characters"
            ) from None
    spans.sort(key=lambda span: span[1:3])
    for first, second in pairwise(spans):
        if (first.end or 0) > (second.start or 0):
            raise SentenceError(
                f"has the spans {first.name[:40]!r} and {second.name[:40]!r}, which overlap; a "
                "token can be in only one"
            )
    return tuple(spans)


def _range(where: Any, text: str, origin: Origin) -> tuple[int, int]:
    found = place(where, text, origin, words_first=True)
    if isinstance(found, tuple):
        return found
    if found >= len(words := split_words(text)):
        raise SentenceError("is past its last word")
    return words[found].start, words[found].end


def _pairs(given: Any) -> Pairs:
    if isinstance(given, list):
        if _is_annotations(given):
            given = [_only_annotation(given)]
        for each in given:
            if _is_triple(each):
                yield each[2], _offsets(each[:2])
            elif isinstance(each, Mapping) and _is_label_studio(each):
                yield from _pairs(each)
            elif isinstance(each, Mapping) and range_in(each):
                yield _name_in(each), each
            else:
                raise SentenceError(f"is not {_FORMS}")
    elif not isinstance(given, Mapping):
        raise SentenceError("is missing" if given in (None, "") else f"is not {_FORMS}")
    elif _is_label_studio(given):
        # A result with no offsets is about the whole text, or a relation between two spans.
        results = given["result"] if isinstance(given.get("result"), list) else [given]
        for value in (each.get("value") for each in results):
            if isinstance(value, Mapping) and range_in(value):
                yield _name_in(value), value
    elif (found := range_in(given)) and all(map(_is_number, found)):
        yield _name_in(given), given
    else:
        yield from _by_name(given)


def _by_name(given: Mapping[str, Any]) -> Pairs:
    """A null place means that the record lacks that span."""
    for name, where in given.items():
        if where in (None, []):
            continue
        if not isinstance(where, list):
            yield name, where
        elif not any(isinstance(each, list | Mapping) for each in where):
            are_words = all(isinstance(each, str) for each in where)
            if are_words and not (len(where) == 2 and all(map(_is_number, where))):
                yield from ((name, each) for each in where)
            else:
                yield name, _offsets(where)
        else:
            for each in where:  # In spaCy's groups of spans, each has a name of its own.
                if _is_triple(each):
                    yield each[2], _offsets(each[:2])
                else:
                    yield (isinstance(each, Mapping) and _name_in(each)) or name, _offsets(each)


def _name_in(span: Mapping[str, Any]) -> str | None:
    for key in _NAME_KEYS:
        if span.get(key) not in (None, "", []):
            return ", ".join(map(as_text, flattened(span[key])))
    # Not `answer`, which is the span of the answer that is explained.
    return "marked answer" if span.keys() & {"answer", "answer_start"} else None


def _offsets(where: Any) -> Any:
    """NumPy makes strings of the numbers that share an array with a name."""
    if isinstance(where, list):
        return [int(n) if isinstance(n, str) and _is_number(n) else n for n in where]
    return where


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return value.isascii() and value.isdecimal() and len(value) < 10
    return isinstance(value, int | float)


def _is_triple(value: Any) -> bool:
    """[start, end, name], as spaCy and doccano write a span."""
    return isinstance(value, list) and len(value) == 3 and all(map(_is_number, value[:2]))


def _is_label_studio(given: Mapping[str, Any]) -> bool:
    """Whether it is an annotation of Label Studio, or one of the results in that."""
    results = given.get("result")
    if isinstance(results, list):
        return all(isinstance(each, Mapping) and "type" in each for each in results)
    is_relation = given.get("from_id") is not None and given.get("value") is None
    return "type" in given and (isinstance(given.get("value"), Mapping) or is_relation)


def _is_annotations(given: list[Any]) -> bool:
    return bool(given) and all(isinstance(each, Mapping) and "result" in each for each in given)


def _only_annotation(annotations: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    kept = [each for each in annotations if not each.get("was_cancelled")]
    if len(kept) != 1:
        fix = "; name one, as in annotations[0]" if kept else ""
        raise SentenceError(f"has {len(kept)} annotations{fix}")
    return kept[0]
