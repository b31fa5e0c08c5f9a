"""Nested fields, such as `translation.ro` and `answers.text[0]`.

JMESPath has the same syntax, but it can neither prefer a key that has a dot in its name, nor
ignore letter case, nor look into a table's cell that holds JSON.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from attnflow.producer.fields.cells import parse_cell

ABSENT: Any = object()  # The record has no such field. A field that is there may still be None.

_INDEX = re.compile(r"\[(-?[0-9]{1,9})\]")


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


def look_up(fields: Mapping[str, Any], path: str) -> Any:
    """The value at a path, or ABSENT. An item past the end of its list is None.

    >>> look_up({"a": '{"b": [1, 2]}'}, "a.b[-1]"), look_up({"a": {"b": 1}, "a.b": 2}, "a.b")
    (2, 2)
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
    if isinstance(value, list | tuple) and (index := _INDEX.match(rest)):
        inside = -len(value) <= int(index[1]) < len(value)
        return _descend(value[int(index[1])], rest[index.end() :]) if inside else None
    return ABSENT
