"""A --prompt: a template that builds each text from the fields of its record."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from attnflow.core.text.records import text_fault
from attnflow.errors import SentenceError, SettingsError
from attnflow.producer.fields.nested import SEVERAL
from attnflow.producer.fields.values import as_text, flattened

# A shell passes \n on as two characters.
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_MARK = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}])")
BRACES = "For a brace that is part of the text, write {{ or }}"
NUMBER = "*"  # {*} is an item's number, from 1.


class FieldRange(NamedTuple):
    """Where a field's value, or one item of a list, stands in a built text."""

    field: str
    start: int
    end: int
    item: int = 0


class Filled(NamedTuple):
    text: str
    ranges: tuple[FieldRange, ...]


class _Slot(NamedTuple):
    """A field, or a stretch of the template that is written once for each item of a list."""

    name: str  # Of its ranges.
    fields: tuple[str, ...]
    literals: tuple[str, ...]  # The text before each field, and the text after the last.


class Prompt:
    r"""
    >>> Prompt(r"{{Q}}: {question}\nA:").fill({"question": "Why?"})
    Filled(text='{Q}: Why?\nA:', ranges=(FieldRange(field='question', start=5, end=9, item=0),))
    >>> Prompt(r"Read:\n[{*}] {d[*].a}: {d[*].b}").fill({"d[*].a": [1, 2], "d[*].b": [3, 4]}).text
    'Read:\n[1] 1: 3\n[2] 2: 4'
    """

    def __init__(self, template: str, *, may_be_fixed: bool = False) -> None:
        """A prompt `may_be_fixed`, with no field, until it is known that it has no images."""
        if fault := text_fault(template):
            raise SettingsError(f'--prompt is a text such as "Q: {{question}}"; {fault}.')
        names, literals = _parse(template)
        self.fields = [name for name in names if name != NUMBER]
        if not (self.fields or may_be_fixed):
            raise SettingsError(
                "--prompt names no field, so every text would be the same. Put a field's name in "
                'braces, as in "Q: {question}".'
            )
        self._slots: list[_Slot] = []
        self._literals = [literals[0]]  # The text before each slot, and the text after the last.
        for group in _groups(names, literals):
            fields, following = tuple(names[group]), literals[group.stop]
            opening = closing = ""
            if len(fields) > 1:  # The rest of their lines is repeated too, up to another field.
                before = self._literals[-1]
                if "\n" in before or not group.start:
                    opening = before.rpartition("\n")[2]
                    self._literals[-1] = before.removesuffix(opening)
                if "\n" in following or group.stop == len(names):
                    closing = following.partition("\n")[0]
            between = literals[group.start + 1 : group.stop]
            self._slots.append(_Slot(_slot_name(fields), fields, (opening, *between, closing)))
            self._literals.append(following.removeprefix(closing))

    def range_name(self, name: str) -> str | None:
        """What the ranges of a field are called, given that name or the field's whole path."""
        for slot in self._slots:
            if name.casefold() in map(str.casefold, (slot.name, *slot.fields)):
                return slot.name
        return None

    def fill(self, values: Mapping[str, Any]) -> Filled:
        """Each item of a list gets its own line. Raises `SentenceError` for an unusable value."""
        columns = {field: _items(field, values[field]) for field in self.fields}
        if not any(item.strip() for items in columns.values() for item in items):
            raise SentenceError("all the fields of its --prompt are empty")
        text, ranges = self._literals[0], []
        for slot, following in zip(self._slots, self._literals[1:], strict=True):
            for number, item in enumerate(_written(slot, columns)):
                text += "\n" if number else ""
                ranges.append(FieldRange(slot.name, len(text), len(text) + len(item), number))
                text += item
            text += following
        return Filled(text, tuple(ranges))


def _parse(template: str) -> tuple[list[str], list[str]]:
    """The names in braces; and the text before each, and after the last."""
    names, literals = list[str](), [""]
    for number, piece in enumerate(_MARK.split(template)):
        if number % 2 == 0:
            literals[-1] += piece
        elif piece in _ESCAPES:
            literals[-1] += _ESCAPES[piece]
        elif name := piece[1:-1].strip():
            names.append(name)
            literals.append("")
        else:
            raise SettingsError(f"--prompt has a {piece} that encloses no field. {BRACES}.")
    return names, literals


def _groups(names: Sequence[str], literals: Sequence[str]) -> Iterator[slice]:
    """Neighbours with [*] go through their items together, if they share a list or a line."""

    def is_listed(name: str) -> bool:
        return name == NUMBER or bool(SEVERAL.search(name))

    start = 0
    for stop in range(1, len(names) + 1):
        if stop < len(names) and is_listed(names[stop - 1]) and is_listed(names[stop]):
            lists = {_list_name(name).casefold() for name in names[start : stop + 1]}
            is_new_number = names[stop] == NUMBER and "\n" in literals[stop]
            if "\n" not in literals[stop] or (len(lists - {NUMBER}) == 1 and not is_new_number):
                continue
        yield slice(start, stop)
        start = stop


def _list_name(path: str) -> str:
    return SEVERAL.split(path)[0]


def _slot_name(fields: Sequence[str]) -> str:
    """
    >>> _slot_name(["docs[*].title", "docs[*].text"]), _slot_name(["c.title[*]", "c.lines[*]"])
    ('docs', 'c')
    """
    lists = [_list_name(field).split(".") for field in fields if field != NUMBER]
    if not lists:
        raise SettingsError(
            "In a --prompt, {*} numbers the items of a list beside it, as in "
            '"[{*}] {docs[*].text}".'
        )
    shared = takewhile(lambda keys: len({*keys}) == 1, zip(*lists, strict=False))
    return ".".join([keys[0] for keys in shared] or lists[0])


def _written(slot: _Slot, columns: Mapping[str, list[str]]) -> Iterator[str]:
    lengths = {field: len(columns[field]) for field in slot.fields if field != NUMBER}
    if len({*lengths.values()}) > 1:
        listed = ", and ".join(f"its {field} has {n}" for field, n in lengths.items())
        raise SentenceError(f"its lists must have equally many items, but {listed}")
    for number in range(max(lengths.values())):
        text = slot.literals[0]
        for field, following in zip(slot.fields, slot.literals[1:], strict=True):
            text += (str(number + 1) if field == NUMBER else columns[field][number]) + following
        yield text


def _items(field: str, value: Any) -> list[str]:
    """Under [*], an item may be a list of texts, such as a paragraph's sentences."""
    items = value if isinstance(value, list) else [value]
    pieces = [flattened(item) if SEVERAL.search(field) else [item] for item in items]
    if any(None in each for each in pieces):
        problem = "is missing" if value is None else "has a null"
        raise SentenceError(f"its {field} {problem}")
    if nested := [piece for each in pieces for piece in each if isinstance(piece, list | dict)]:
        inner = field + "[*]" * (isinstance(value, list) and not SEVERAL.search(field))
        inner += f".{next(iter(nested[0]), 'NAME')}" if isinstance(nested[0], dict) else "[0]"
        raise SentenceError(f"its {field} is nested; name a text inside it, as in {inner}")
    return [_on_one_line([*map(as_text, each)]) for each in pieces]


def _on_one_line(pieces: Sequence[str]) -> str:
    """HotpotQA's sentences bring the space between them, and others' do not."""
    text = ""
    for piece in pieces:
        needs_space = text[-1:].strip() and piece[:1].strip()
        text += " " + piece if needs_space else piece
    return text
