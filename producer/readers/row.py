"""What every reader gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attnflow.core.text.records import Word


class Row(NamedTuple):
    """One record of a file: its fields, or a bare text."""

    content: Mapping[str, Any] | Any
    line: int | None = None
    error: str | None = None  # Then `content` is the record as it was written, if that is known.
    padded: bool = False  # Space around a value means nothing, as in a table's cells.
    from_arrow: bool = False  # Its nested objects have the keys of other rows too, as nulls.
    words: tuple[Word, ...] | None = None
    id_field: str = "id"  # Where its id is by default. In TMX, `id` is Indonesian.
    classes: Mapping[str, Any] | None = None  # The names of the classes that its fields number.
    answer: str | None = None  # Its line of an --answer-file.
