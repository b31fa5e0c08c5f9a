"""JSON Lines, and JSON documents of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from attnflow.errors import CorpusError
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
        elif mark == "{" and not document.holds_record(reading):
            yield from _unwrap(document, source)
        else:
            yield document.row()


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
                "as one list."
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
        self._text, self._at, self._line = "", 0, 1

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
        line, start = self._line, self._at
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

    def holds_record(self, reading: Reading) -> bool:
        with suppress(ValueError, RecursionError):
            fields = _DECODER.raw_decode(self._text, self._at)[0]
            return any(
                (name.casefold() in reading.text_names and isinstance(value, str))
                or (name.casefold() in reading.outer_names and isinstance(value, dict))
                for name, value in fields.items()
            )
        return False

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _invalid(self, why: str, at: int) -> CorpusError:
        line = self._line + self._text.count("\n", self._at, at)
        return CorpusError(
            f"{self._source}, line {line}: not valid JSON ({why}). Repair it, or use JSON Lines "
            "(--format jsonl), where a broken record fails alone."
        )
