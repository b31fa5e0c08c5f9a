"""The output of every reader."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attnflow.core.images.picture import Picture
from attnflow.core.text.records import Word


class Row(NamedTuple):
    """One record of a file: its fields, or a bare text."""

    content: Mapping[str, Any] | Any
    line: int | None = None
    error: str | None = None  # Then `content` is the record as it was written, if that is known.
    from_table: bool = False  # Its values are cells, so the space around them is stripped.
    from_arrow: bool = False  # Its nested objects have the keys of other rows too, as nulls.
    words: tuple[Word, ...] | None = None
    id_field: str = "id"  # The default id field. In TMX, `id` would be the Indonesian text.
    classes: Mapping[str, Any] | None = None  # The class names of its ClassLabel fields.
    answer: str | None = None  # Its line of an --answer-file.
    images: Mapping[str, Picture] | None = None  # By the names that stand for them in its text.
    image_fault: str | None = None
