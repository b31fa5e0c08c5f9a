"""A field's value, whatever its file or library made of it, as JSON or as text."""

import json
import math
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

DEEPEST = 50


def plain(value: Any, too_deep: Callable[[], str], depth: int = 0) -> Any:
    """A value as JSON can hold it. What is missing, not finite or binary is None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if depth > DEEPEST:
        return too_deep()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(key): plain(item, too_deep, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, too_deep, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy and torch
        return plain(value.tolist(), too_deep, depth + 1)
    text = str(value)
    return None if " at 0x" in text else text  # An address would make every run a new corpus.


def as_text(value: Any) -> str:
    # pandas makes floats of a column with gaps.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if type(value) is int:
        return str(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_typed(value: Any) -> str:
    """A cell that holds a word, a number or a span; empty if it is missing."""
    if isinstance(value, dict):
        value = [value.get("start"), value.get("end")]
    return "" if value is None else as_text(value).strip(" ")
