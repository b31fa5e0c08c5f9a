"""Converts a field's value, from any file format or library, to JSON or to text."""

import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

MAX_DEPTH = 50
# Beside `start_char`, spaCy's `start` counts tokens. doccano writes `start_offset`.
_RANGE_KEYS = (("start_char", "end_char"), ("start_offset", "end_offset"), ("start", "end"))
compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def json_value(value: Any, too_deep: Callable[[], str], depth: int = 0) -> Any:
    """The value in JSON's types. Missing, infinite and binary values become None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if depth > MAX_DEPTH:
        return too_deep()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(key): json_value(item, too_deep, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item, too_deep, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy and torch
        return json_value(value.tolist(), too_deep, depth + 1)
    text = str(value)
    return None if " at 0x" in text else text  # A memory address would change the fingerprint.


def as_text(value: Any) -> str:
    # pandas turns a column of integers into floats if some are missing.
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_option(value: Any) -> str:
    """A label or a target, as it would be typed after its flag; empty if it is missing."""
    if isinstance(value, dict):
        value = range_in(value) or value
    return "" if value is None else as_text(value).strip(" ")


def range_in(given: Mapping[str, Any]) -> list[Any] | None:
    """The offsets of a span that is written as an object, if it is one.

    >>> range_in({"start": 1, "end": 2, "start_char": 4, "end_char": 7})
    [4, 7]
    """
    for start, end in _RANGE_KEYS:
        if given.get(start) is not None and given.get(end) is not None:
            return [given[start], given[end]]
    first, words = as_text(given.get("answer_start")), given.get("text")  # As in SQuAD.
    if isinstance(words, str) and re.fullmatch("[0-9]{1,9}", first):
        return [int(first), int(first) + len(words)]
    return None


def flattened(value: Any) -> list[Any]:
    """
    >>> flattened([1, [2, [3]]]), flattened("ab")
    ([1, 2, 3], ['ab'])
    """
    if isinstance(value, list | tuple):
        return [each for item in value for each in flattened(item)]
    return [value]
