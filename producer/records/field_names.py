"""Matches the field names in options such as --text-field to the fields of a corpus."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from attnflow.errors import CorpusError, SentenceError
from attnflow.helpers.checks import flag
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.class_names import SUFFIX, ClassField, name_classes
from attnflow.producer.fields.nested import ABSENT, BRACKET, look_up, matching, prefixes
from attnflow.producer.fields.prompt import BRACES
from attnflow.producer.fields.values import json_value
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row

_LISTED = 40


class FieldNames:
    """The fields of a corpus's first rows. `shared` fields come from the file's folder."""

    def __init__(self, sample: Sequence[Row], shared: Mapping[str, Any], label: str) -> None:
        self._label, self._shared = label, shared
        self._rows = [row for row in sample if isinstance(row.content, Mapping)]
        self.own = list(dict.fromkeys(str(name) for row in self._rows for name in row.content))
        given = list(dict.fromkeys([*self.own, *shared]))
        self._classes = classes = next((row.classes for row in self._rows if row.classes), {})
        # Maps each added field of class names, such as `label_name`, to its field of numbers.
        self.added = {
            name + SUFFIX: name
            for name in classes
            if name in self.own and not matching(name + SUFFIX, given)
        }
        self._names = [*given, *self.added]
        self.nested: list[str] = []  # The nested paths that `find` has returned.

    def matches(self, name: str) -> list[str]:
        return matching(name, self._names)

    def find(self, option: str, name: str) -> str:
        """The name as the corpus spells it, or else a path to a nested field."""
        matches, path = self.matches(name), name.strip()
        if len(matches) == 1:
            return matches[0]
        if not matches and any(_has_path(fields, path) for fields in self._values):
            self.nested.append(path)
            return path
        problem = "several fields" if matches else "no field"
        fix = "Rename one" if matches else f"Check {flag(option)}"
        if outer := not matches and self._outer(path):
            fix += f": {outer!r} must hold that as an object or a list, or as JSON in a cell"
        elif not matches and option == "prompt":
            fix += f". {BRACES}"
        hint = "" if matches or outer else self._records_hint()
        raise CorpusError(f"{self._label} has {problem} {name!r}; {self._listing()}. {fix}.{hint}")

    def default_text_field(self, reading: Reading, taken: Iterable[str | None]) -> str | None:
        """The field that holds the text when none is named; None if the rows are bare texts."""
        usual = [name for name in self.own if name.strip().casefold() in reading.default_names]
        outers = (self._outer(name) for name in taken if name)
        others = {self.added.get(name, name) for name in outers if name}
        candidates = usual or [name for name in self.own if name not in others]
        is_only_an_id = len(self.own) > 1 and candidates == self.matches("id")
        if len(candidates) > 1 or (self.own and not candidates) or is_only_an_id:
            if reading.chat and (sharegpt := self.matches("conversations")):
                return sharegpt[0]
            has_chats = self.matches("messages") or self.matches("conversations")
            chat = ", or give --chat" if has_chats and not reading.chat else ""
            raise CorpusError(
                f"{self._label}: cannot tell which field is the text; {self._listing()}. Name "
                f"it with --text-field{chat}.{self._records_hint()}"
            )
        return next(iter(candidates), None)

    def sampled(self, path: str) -> list[Any]:
        """The values that the first rows have for a field that `find` has returned."""
        found = []
        for fields in self._values:
            with suppress(SentenceError):
                found.append(fields[path] if path in fields else look_up(fields, path))
        return [value for value in found if value is not ABSENT and value is not None]

    def class_names(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """One row's added fields of class names."""
        return {
            added: name_classes(fields.get(name), self._classes[name])
            for added, name in self.added.items()
        }

    def class_fields(self, option: str, path: str) -> Iterator[ClassField]:
        """The class names of a field that `find` has returned, if the corpus has any."""
        outer = self._outer(path) or path
        numbers, inner = self.added.get(outer, outer), path[len(outer) :]
        # The items of a list have the same classes.
        classes = look_up(self._classes, numbers + BRACKET.sub("", inner))
        if isinstance(classes, list):
            fields = numbers + inner, numbers + SUFFIX + inner
            yield ClassField(flag(option), *fields, tuple(classes), outer in self.added)

    def _outer(self, path: str) -> str | None:
        """The top-level field that a path starts from."""
        return next(chain.from_iterable(map(self.matches, prefixes(path))), None)

    @cached_property
    def _values(self) -> list[dict[str, Any]]:
        rows = (json_value({**self._shared, **row.content}, too_deep=str) for row in self._rows)
        return [fields | self.class_names(fields) for fields in rows]

    def _listing(self) -> str:
        names = dict.fromkeys([*self._names, *self._inner_names()])
        listed = ", ".join(repr(name.strip()[:40]) for name in list(names)[:_LISTED])
        return f"its fields are {listed}" if listed else "it holds bare text, with no fields"

    def _inner_names(self) -> Iterator[str]:
        for name, value in chain.from_iterable(fields.items() for fields in self._values):
            with suppress(SentenceError):
                if isinstance(inner := parse_cell(value), dict):
                    yield from (f"{name}.{key}" for key in inner)
                elif _holds_objects(inner):
                    yield from (f"{name}[*].{key}" for key in inner[0])

    def _records_hint(self) -> str:
        pairs = chain.from_iterable(fields.items() for fields in self._values)
        has_lists = any(_holds_objects(value) for _, value in pairs)
        return " If the records are the items of a list, name it with --records." * has_lists


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _has_path(fields: Mapping[str, Any], path: str) -> bool:
    try:
        return look_up(fields, path) is not ABSENT
    except SentenceError:  # The field is there but damaged, so only this record will fail.
        return True
