"""A --prompt, bound to the fields of one corpus file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attnflow.errors import SentenceError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.prompt import Filled, Prompt
from attnflow.producer.options import BARE_TEXT, Reading
from attnflow.producer.records.field_names import FieldNames


class PromptFields:
    def __init__(self, known: FieldNames, label: str, reading: Reading) -> None:
        assert reading.prompt
        self._prompt, self._label, self._warn = Prompt(reading.prompt), label, reading.warn
        # For each name in braces, the field that it means. A bare text is the field None.
        self.names: dict[str, str | None] = {}
        for name in self._prompt.fields:
            is_bare = name.casefold() == BARE_TEXT and not known.own
            self.names[name] = None if is_bare else known.find("prompt", name)
        self._of_lists = {
            field for field in self.names.values() if field and _spell_lists(known.sampled(field))
        }

    def fill(self, fields: Mapping[Any, Any], *, from_table: bool) -> Filled:
        """In a table, an empty cell is an empty text rather than a missing value."""
        values = {}
        for name, field in self.names.items():
            value = fields.get(field)
            if from_table and field in fields and isinstance(value, str | None):
                items = parse_cell(value) if field in self._of_lists else None
                value = items if isinstance(items, list) else value or ""
            if value in ("", []):
                self._warn(f"{self._label}: where {name} is empty, the --prompt has nothing there.")
            values[name] = value
        return self._prompt.fill(values)


def _spell_lists(cells: list[Any]) -> bool:
    """Whether a column holds lists. In a column of prose, "[1]" is text."""
    for cell in cells:
        with suppress(SentenceError):  # A list that was cut short.
            if not isinstance(parse_cell(cell), list):
                return False
    return True
