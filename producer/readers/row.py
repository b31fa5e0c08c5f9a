"""What every reader gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attnflow.core.records import Word


class Row(NamedTuple):
    """One record of a file: its fields, or a bare text."""

    content: Mapping[str, Any] | Any
    line: int | None = None
    error: str | None = None  # Then `content` is the record as it was written, if that is known.
    padded: bool = False  # Space around a value means nothing, as in a table's cells.
    words: tuple[Word, ...] | None = None
