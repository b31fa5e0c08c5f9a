"""Nested fields, such as `translation.ro`, `answers.text[0]` and `docs[*].title`.

JMESPath has the same syntax, but it can neither prefer a key that has a dot in its name, nor
ignore letter case, nor look into a table's cell that holds JSON.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attnflow.producer.fields.cells import parse_cell

ABSENT: Any = object()  # The record has no such field. A field that is there may still be None.

_SEVERAL = r"\*|(?:-?[0-9]{1,9})?:(?:-?[0-9]{1,9})?"
SEVERAL = re.compile(rf"\[(?:{_SEVERAL})\]")  # All of a list's items, or a slice of them.
BRACKET = re.compile(rf"\[({_SEVERAL}|-?[0-9]{{1,9}})\]")


def matching(name: str, known: Iterable[str]) -> list[str]:
    """The known names that match `name` in any letter case. An exact match wins."""
    alike = [each for each in known if each.strip().casefold() == name.strip().casefold()]
    return [each for each in alike if each.strip() == name] or alike


def prefixes(path: str) -> list[str]:
    """The prefixes of a path that may be its first key, longest first.

    >>> prefixes("answers.text[0]")
    ['answers.text[0]', 'answers.text', 'answers']
    """
    ends = [mark.start() for mark in re.finditer(r"(?<=.)[.\[]|\Z", path)]
    return [path[:end] for end in reversed(ends)]


def first_key(fields: Iterable[str], path: str) -> tuple[str | None, str]:
    """The field that a path starts from, and the rest of the path."""
    for key in prefixes(path):
        if len(keys := matching(key, fields)) == 1:
            return keys[0], path[len(key) :]
    return None, path


def items_at(items: Sequence[Any], selector: str) -> Sequence[Any]:
    """The items that an index, a slice or `*` selects."""
    if selector == "*":
        return items
    if ":" in selector:
        return items[slice(*(int(end) if end else None for end in selector.split(":")))]
    return [items[int(selector)]] if -len(items) <= int(selector) < len(items) else []


def look_up(fields: Mapping[str, Any], path: str) -> Any:
    """The value at a path, or ABSENT. An item past the end of its list is None.

    >>> look_up({"a": '{"b": [1, 2]}'}, "a.b[-1]"), look_up({"a": {"b": 1}, "a.b": 2}, "a.b")
    (2, 2)
    >>> look_up({"a": [{"b": 1}, {}, {"b": 3}]}, "a[*].b"), look_up({"a": [1, 2, 3]}, "a[:2]")
    ([1, None, 3], [1, 2])
    """
    for key in prefixes(path):
        if len(keys := matching(key, map(str, fields))) == 1:
            value = _descend(fields.get(keys[0]), path[len(key) :])
            if value is not ABSENT:
                return value
    return ABSENT


def _descend(value: Any, rest: str) -> Any:
    if not rest:
        return value
    value = parse_cell(value)
    if isinstance(value, Mapping) and rest.startswith("."):
        return look_up(value, rest[1:])
    if not (isinstance(value, list | tuple) and (bracket := BRACKET.match(rest))):
        return ABSENT
    found = [_descend(item, rest[bracket.end() :]) for item in items_at(value, bracket[1])]
    if not SEVERAL.match(rest):
        return found[0] if found else None
    if found and all(each is ABSENT for each in found):
        return ABSENT
    return [None if each is ABSENT else each for each in found]
