"""--records: the items of a list inside each row are the records, as in SQuAD's own file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attnflow.errors import SentenceError
from attnflow.producer.fields.cells import Quoted, parse_cell
from attnflow.producer.fields.nested import BRACKET, first_key, items_at
from attnflow.producer.readers.row import Row

_PARENT = "parent_"  # The prefix of a parent's field whose name the record has too.
_LISTED = 20


def nested_rows(rows: Iterable[Row], path: str) -> Iterator[Row]:
    """A row that lacks the path is one failed record. An empty list gives no record."""
    for row in rows:
        if row.error:
            yield row
            continue
        try:
            found = list(_records({}, row.content, path))
        except SentenceError as fault:
            yield Row("", row.line, f"as to --records {path}, {fault}")
            continue
        for fields in found:
            if row.from_table:
                fields = _with_own_text_quoted(fields, row.content)
            # A record's own `label` does not have the classes of its parent's.
            classes = {
                name: names
                for name, names in (row.classes or {}).items()
                if _PARENT + name not in fields
            }
            yield row._replace(content=fields, classes=classes, words=None)


def _records(inherited: dict[str, Any], parent: Any, path: str) -> Iterator[dict[str, Any]]:
    own = _as_fields(parent)
    key, rest = first_key(own, path)
    if key is None:
        listed = ", ".join(map(repr, list(own)[:_LISTED])) or "no fields"
        raise SentenceError(f"it has no {re.split(r'[.[]', path)[0]!r} where it has {listed}")
    inherited = _merged(inherited, {name: value for name, value in own.items() if name != key})
    for item, below in _items(own[key], rest, key):
        if below:
            yield from _records(inherited, item, below.removeprefix("."))
        else:
            yield _merged(inherited, _as_fields(item) if isinstance(item, Mapping) else {key: item})


def _items(value: Any, rest: str, key: str) -> Iterator[tuple[Any, str]]:
    """The values that the brackets at the start of `rest` select, each with the rest of the path.
    A list with no brackets after it stands for all its items.
    """
    value = parse_cell(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    bracket = BRACKET.match(rest)
    if isinstance(value, Mapping) and rest.startswith("."):
        yield value, rest
        return
    if not isinstance(value, list | tuple):
        raise SentenceError(f"its {key} is no list")
    below = rest[bracket.end() :] if bracket else rest
    for item in items_at(value, bracket[1]) if bracket else value:
        yield from _items(item, below, key) if BRACKET.match(below) else [(item, below)]


def _as_fields(value: Any) -> dict[str, Any]:
    return {str(name): each for name, each in value.items()} if isinstance(value, Mapping) else {}


def _merged(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    inherited = {_PARENT + name if name in own else name: value for name, value in parent.items()}
    return inherited | own


def _with_own_text_quoted(fields: dict[str, Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    """A text from the JSON in a cell is no cell itself, and keeps the space around it."""
    return {
        name: Quoted(value) if isinstance(value, str) and value is not cells.get(name) else value
        for name, value in fields.items()
    }
