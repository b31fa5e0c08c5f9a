"""A --prompt, bound to the fields of one corpus file."""

from collections.abc import Mapping
from typing import Any

from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.prompt import Filled, Prompt
from attnflow.producer.options import BARE_TEXT, Reading
from attnflow.producer.records.field_names import FieldNames
from attnflow.producer.records.targets import parse_target


class PromptFields:
    def __init__(self, known: FieldNames, label: str, reading: Reading) -> None:
        assert reading.prompt
        self._prompt, self._label, self._warn = Prompt(reading.prompt), label, reading.warn
        # For each name in braces, the field that it means. A bare text is the field None.
        self.names: dict[str, str | None] = {}
        for name in self._prompt.fields:
            is_bare = name.casefold() == BARE_TEXT and not known.own
            self.names[name] = None if is_bare else known.find("prompt", name)

    def fill(self, fields: Mapping[Any, Any], *, from_table: bool) -> Filled:
        """In a table, an empty cell is an empty text rather than a missing value."""
        values = {}
        for name, field in self.names.items():
            value = fields.get(field)
            if from_table and field in fields and isinstance(value, str | None):
                value = (value or "").strip()
                if isinstance(items := parse_cell(value), list):
                    value = items
                    self._warn(
                        f"{self._label}: where {name} holds a list, the --prompt puts its items on "
                        "a line each. To keep such a cell as text, use JSON Lines."
                    )
            if value in ("", []):
                self._warn(f"{self._label}: where {name} is empty, the --prompt has nothing there.")
            values[name] = value
        return self._prompt.fill(values)

    def warn_of_offsets(self, field: str, given: str) -> None:
        """Warn of numeric offsets: datasets count them from one field, such as the context."""
        if parse_target(given) is not None:
            self._warn(
                f"The numbers in {field} count from the start of the text that --prompt builds, "
                "not from the start of one of its fields. If they do not, give the words instead."
            )
