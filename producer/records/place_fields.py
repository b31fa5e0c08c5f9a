"""The fields that point into a record's text: its target, its named spans and its evidence."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from attnflow.core.text.records import Span, Target
from attnflow.errors import CorpusError, SentenceError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.prompt import FieldRange
from attnflow.producer.fields.values import as_option
from attnflow.producer.options import WHOLE, Reading
from attnflow.producer.records.field_names import FieldNames
from attnflow.producer.records.named_spans import named_spans
from attnflow.producer.records.targets import Origin, UnknownOriginError, parse_target, place


class TextLayout(NamedTuple):
    """How a record's text was put together."""

    text: str
    start: int | None  # Of the text itself, after any system prompt. None among several messages.
    second: int | None  # Of the second text of a pair.
    ranges: Sequence[FieldRange]  # Of the fields of a --prompt.
    indent: int  # The space that was stripped from the start of the cell that numbers count from.


class PlaceFields:
    def __init__(self, names: FieldNames, source: str, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self.target, self.spans, self.evidence = (
            (name := getattr(reading, option)) and names.find(option, name)
            for option in ("target_field", "spans_field", "evidence_field")
        )
        # In a column of words, a "2" that stands in the text is that word, and not an index.
        self._of_words = {
            field
            for field in filter(None, (self.target, self.evidence))
            if any(map(_is_word, names.sampled(field)))
        }

    def read(self, fields: Mapping[Any, Any], layout: TextLayout) -> dict[str, Any]:
        """The `Record`'s `target`, `ranges` and `evidence`, as far as there are fields for them."""
        readers: list[tuple[str, str | None, Callable[[Any, str, Origin], Any]]] = [
            ("target", self.target, self._target),
            ("ranges", self.spans, self._spans),
            ("evidence", self.evidence, self._evidence),
        ]
        found = {}
        for key, field, read in readers:
            try:
                if field:
                    found[key] = read(fields.get(field), layout.text, self._origin(layout))
            except UnknownOriginError as doubt:
                raise CorpusError(f"{self._source}: the numbers in {field} {doubt}.") from None
            except SentenceError as fault:
                raise SentenceError(f"its {field} {fault}") from None
        if isinstance(found.get("target"), int) and self._pair_doubt(layout):
            self._reading.warn(
                f"{self.target} is a word's index from the start of the first text. If it counts "
                f"from {self._reading.pair_field}, give --target-in second."
            )
        return found

    def _target(self, given: Any, text: str, origin: Origin) -> Target:
        return place(given, text, origin, words_first=self.target in self._of_words)

    def _spans(self, given: Any, text: str, origin: Origin) -> tuple[Span, ...]:
        return named_spans(given, text, origin)

    def _evidence(self, given: Any, text: str, origin: Origin) -> str:
        """Words are left as they are, since they may be several, or stand in several places."""
        parsed = parse_cell(given)
        if not (typed := as_option(parsed if isinstance(parsed, list | dict) else given)):
            raise SentenceError("is missing")
        if parse_target(typed) is None:
            return typed
        return as_option(place(given, text, origin, words_first=self.evidence in self._of_words))

    def _origin(self, layout: TextLayout) -> Origin:
        reading, start = self._reading, layout.start or 0
        if reading.target_in == "second":
            return Origin(layout.second or 0, None, layout.indent)
        if reading.offsets_in not in (None, WHOLE):
            name = reading.offsets_in.casefold()
            ranges = [each for each in layout.ranges if each.field.casefold() == name]
            if len(ranges) != 1:
                raise SentenceError(f"counts from {name}, which is {len(ranges)} texts, not one")
            return Origin(ranges[0].start, ranges[0].end, layout.indent)
        return Origin(start, None, layout.indent, self._doubt(layout), self._pair_doubt(layout))

    def _pair_doubt(self, layout: TextLayout) -> str | None:
        """A word's index is not in doubt: it is the `word_index` of the views."""
        if not layout.second or self._reading.target_in:
            return None
        return (
            "may count from either text of the pair. Give --target-in first, or --target-in "
            f"second for {self._reading.pair_field}"
        )

    def _doubt(self, layout: TextLayout) -> str | None:
        if self._reading.offsets_in:
            return None
        if layout.start is None:
            return (
                "may count from one message, or from all of them, joined by line breaks. Give "
                f"--offsets-in {WHOLE} for the latter, or give the words instead"
            )
        if any(each.start != layout.start for each in layout.ranges):
            return (
                "may count from the start of the --prompt, or of one of its fields. Give "
                f"--offsets-in {WHOLE}, or a field, as in --offsets-in {layout.ranges[0].field}"
            )
        return None


def _is_word(value: Any) -> bool:
    is_text = isinstance(value, str) and bool(value.strip()) and value.lstrip()[0] not in "[{"
    return is_text and parse_target(value) is None
