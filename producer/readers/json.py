"""JSON Lines, and JSON documents of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from attnflow.errors import CorpusError
from attnflow.producer.fields.nested import first_key
from attnflow.producer.options import Reading
from attnflow.producer.readers.decoding import RECORD_LIMIT, check_size
from attnflow.producer.readers.row import Row

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def read_json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if text := line.strip().removesuffix("\x1a"):
            row = _parse_line(text, number)
            if row.error and "\r" in text:  # Joined files may end some records with a CR.
                rows = [_parse_line(part, number) for part in text.split("\r") if part.strip()]
                yield from rows if any(isinstance(each.content, dict) for each in rows) else [row]
            else:
                yield row


def _parse_line(text: str, number: int) -> Row:
    try:
        return Row(json.loads(text), number)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "it is too large")
        return Row(text, number, f"it is not valid JSON: {why}")


def read_json(pieces: Iterator[str], source: str, reading: Reading) -> Iterator[Row]:
    """A list of records; an object that holds one such list; or records one after another."""
    document = _Document(pieces, source)
    while mark := document.peek():
        if mark == "[":
            yield from document.items()
        elif mark == "{" and reading.records:
            yield from _by_outermost_item(document, reading.records)
        elif mark == "{" and not document.holds_record(reading):
            yield from _unwrap(document, source)
        else:
            yield document.row()


def _by_outermost_item(document: "_Document", path: str) -> Iterator[Row]:
    """For --records: the object once for each item of its list, so that only one is in memory.

    Of an object over the limit of a record, only the fields before that list are inherited.
    """
    fields = document.look_ahead() or {}
    is_found, line = False, document.line
    for _ in document.members("{", "}"):
        key = str(document.row().content)
        document.expect(":")
        match, rest = first_key([key], path)
        if document.peek() != "[":
            fields[key] = document.row().content
        elif match and (rest.startswith("[*]") or not rest.startswith("[")):
            is_found = True
            for item in document.items():
                yield item._replace(content=fields | {key: [item.content]})
        else:
            fields[key] = [item.content for item in document.items()]
    if not is_found:
        yield Row(fields, line)


def _unwrap(document: "_Document", source: str) -> Iterator[Row]:
    lists, keys = [], []
    for _ in document.members("{", "}"):
        keys.append(key := document.row().content)
        document.expect(":")
        if document.peek() != "[":
            document.row()
            continue
        lists.append(key)
        if len(lists) > 1:
            raise CorpusError(
                f"{source} holds several lists ({lists[0]!r}, {key!r}); save the records "
                "as one list, or name one with --records."
            )
        yield from document.items()
    if not lists:
        raise CorpusError(
            f"{source} holds no list of records, only {', '.join(map(str, keys[:20]))}. "
            "Save a list (in pandas, orient='records'), or name a lone record's text "
            "with --text-field."
        )


class _Document:
    """A streaming JSON parser. Its buffer is always long enough to hold the next record."""

    def __init__(self, pieces: Iterator[str], source: str) -> None:
        self._pieces, self._source = filter(None, pieces), source
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not whitespace, or "" at the end."""
        while True:
            while len(self._text) - self._at <= RECORD_LIMIT and (piece := next(self._pieces, "")):
                self._text, self._at = self._text[self._at :] + piece, 0
            start = self._at
            self._advance(_SPACE.match(self._text, start).end())  # type: ignore[union-attr]
            if self._at == start:
                return self._text[start : start + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"expected {mark!r}", self._at)
        self._at += 1

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield before each member of a list or object; the caller must then read that member."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.expect(closing)

    def items(self) -> Iterator[Row]:
        return (self.row() for _ in self.members("[", "]"))

    def row(self) -> Row:
        self.peek()
        line, start = self.line, self._at
        try:
            value, end = _DECODER.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 10:
                check_size(len(self._text) - start, self._source, line)
            raise self._invalid(error.msg, error.pos) from error
        except (ValueError, RecursionError) as error:
            raise self._invalid("a value is too large", start) from error
        self._advance(end)
        return Row(value, line)

    def look_ahead(self) -> dict[str, Any] | None:
        """The object that comes next, unless it is broken or too long. It stays unread."""
        with suppress(ValueError, RecursionError):
            return dict(_DECODER.raw_decode(self._text, self._at)[0])
        return None

    def holds_record(self, reading: Reading) -> bool:
        return any(
            (name.casefold() in reading.text_names and isinstance(value, str))
            or (name.casefold() in reading.outer_names and isinstance(value, dict | list))
            for name, value in (self.look_ahead() or {}).items()
        )

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _invalid(self, why: str, at: int) -> CorpusError:
        line = self.line + self._text.count("\n", self._at, at)
        return CorpusError(
            f"{self._source}, line {line}: not valid JSON ({why}). Repair it, or use JSON Lines "
            "(--format jsonl), where a broken record fails alone."
        )
