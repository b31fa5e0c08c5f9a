"""A record's labels: a word, a class or a token's id, or a list of those."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from attnflow.errors import SentenceError
from attnflow.helpers.checks import flag
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.class_names import NumberField
from attnflow.producer.fields.values import as_text, flattened
from attnflow.producer.options import Reading
from attnflow.producer.records.field_names import FieldNames

_WHOLE_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]*)(\.0)?\s*")
_LIST_OF_WORDS = re.compile(r"""\[\s*['"]""")  # A table that became JSON has its lists as text.


class LabelFields:
    """Also tells `reading` of fields of numbers, whose meaning only the model can settle."""

    def __init__(self, names: FieldNames, reading: Reading, *, from_table: bool) -> None:
        self._from_table = from_table
        self.fields: dict[str, str] = {}  # By the attribute of a `Record` that each one fills.
        for key in ("label", "versus"):
            if name := getattr(reading, option := f"{key}_field"):
                self.fields[key] = field = names.find(option, name)
                reading.class_fields.update(names.class_fields(option, field))
                sampled = [each for value in names.sampled(field) for each in self._sampled(value)]
                numbers = [each for each in sampled if _WHOLE_NUMBER.fullmatch(each)]
                if 2 * len(numbers) > len(sampled):  # A few may say that a label is missing.
                    reading.number_fields.add(NumberField(flag(option), field, numbers[0].strip()))

    def read(self, fields: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
        """Each label as it would be typed after its flag."""
        for key, field in self.fields.items():
            try:
                labels = self._labels(fields.get(field))
            except SentenceError as fault:
                raise SentenceError(f"its {field} {fault}") from None
            # A text such as "[1, 2]" is put in a list, or it would be read as one.
            is_bare = len(labels) == 1 and not re.fullmatch(
                r"(?s)\[(.*[,'\"0-9].*|\s*)\]", labels[0]
            )
            yield key, labels[0] if is_bare else json.dumps(labels, ensure_ascii=False)

    def _labels(self, value: Any) -> list[str]:
        """A space in front of a word is part of it: " 5" and "5" are different tokens."""
        may_be_list = self._from_table or (isinstance(value, str) and _LIST_OF_WORDS.match(value))
        if may_be_list and isinstance(parsed := parse_cell(value), list):
            value = parsed
        items = flattened(value)
        if any(isinstance(item, Mapping) for item in items):
            raise SentenceError("holds an object, not a label; name a text inside it")
        labels = ["" if item is None else as_text(item).rstrip(" ") for item in items]
        if not (labels and all(labels)):
            raise SentenceError("has an empty label" if any(labels) else "is missing")
        return labels

    def _sampled(self, value: Any) -> list[str]:
        with suppress(SentenceError):
            return self._labels(value)
        return []
