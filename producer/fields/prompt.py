"""A --prompt: a template that builds each text from the fields of its record."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from attnflow.core.text.records import text_fault
from attnflow.errors import SentenceError, SettingsError
from attnflow.producer.fields.values import as_text

# A shell passes \n on as two characters.
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_MARK = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}])")
BRACES = "For a brace that is part of the text, write {{ or }}"


class FieldRange(NamedTuple):
    """Where a field's value, or one item of a list, stands in a built text."""

    field: str
    start: int
    end: int
    item: int = 0


class Filled(NamedTuple):
    text: str
    ranges: tuple[FieldRange, ...]


class Prompt:
    r"""
    >>> Prompt(r"{{Q}}: {question}\nA:").fill({"question": "Why?"})
    Filled(text='{Q}: Why?\nA:', ranges=(FieldRange(field='question', start=5, end=9, item=0),))
    """

    def __init__(self, template: str) -> None:
        if fault := text_fault(template):
            raise SettingsError(f'--prompt is a text such as "Q: {{question}}"; {fault}.')
        self.fields: list[str] = []
        self._literals = [""]  # The text before each field, and the text after the last.
        for number, piece in enumerate(_MARK.split(template)):
            if number % 2 == 0:
                self._literals[-1] += piece
            elif piece in _ESCAPES:
                self._literals[-1] += _ESCAPES[piece]
            elif name := piece[1:-1].strip():
                self.fields.append(name)
                self._literals.append("")
            else:
                raise SettingsError(f"--prompt has a {piece} that encloses no field. {BRACES}.")
        if not self.fields:
            raise SettingsError(
                "--prompt names no field, so every text would be the same. Put a field's name in "
                'braces, as in "Q: {question}".'
            )

    def fill(self, values: Mapping[str, Any]) -> Filled:
        """Each item of a list gets its own line. Raises `SentenceError` for an unusable value."""
        text, ranges = self._literals[0], []
        for field, following in zip(self.fields, self._literals[1:], strict=True):
            for number, item in enumerate(_items(field, values[field])):
                text += "\n" if number else ""
                ranges.append(FieldRange(field, len(text), len(text) + len(item), number))
                text += item
            text += following
        if not any(text[start:end].strip() for _, start, end, _ in ranges):
            raise SentenceError("all the fields of its --prompt are empty")
        return Filled(text, tuple(ranges))


def _items(field: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if None in items:
        problem = "is missing" if value is None else "has a null"
        raise SentenceError(f"its {field} {problem}")
    if any(isinstance(item, list | dict) for item in items):
        inner = f"{field}[0]" if isinstance(value, list) else f"{field}.NAME"
        raise SentenceError(f"its {field} is nested; name a text inside it, as in {inner}")
    return [as_text(item) for item in items]
