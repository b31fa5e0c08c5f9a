"""CoNLL-U treebanks (universaldependencies.org/format.html), with their own words and tags."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from attnflow.core.text.records import UNSTORABLE, Word
from attnflow.producer.fields.values import compact_json
from attnflow.producer.readers.decoding import check_size
from attnflow.producer.readers.row import Row

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")


class _Surface(NamedTuple):
    """A surface token: one word, or a multiword token such as French `du` (de + le)."""

    form: str
    space_after: bool
    words: list[dict[str, str]]


def read_conllu(lines: Iterable[str], source: str) -> Iterator[Row]:
    for start, block in blocks(lines, source):
        yield from _read_sentence(block, start)


def blocks(lines: Iterable[str], source: str) -> Iterator[tuple[int, list[str]]]:
    """The lines between blank lines, with the number of the first."""
    block: list[str] = []
    start = size = 0
    for number, line in enumerate(lines, 1):
        if line.strip("\x1a \t\r\n"):
            start, size = (start, size + len(line)) if block else (number, len(line))
            check_size(size, source, start)
            block.append(line.rstrip())
        elif block:
            yield start, block
            block = []
    if block:
        yield start, block


def _read_sentence(block: list[str], line: int) -> Iterator[Row]:
    comments = (text[1:].partition("=") for text in block if text.startswith("#"))
    fields = {name.strip(): value.strip() for name, equals, value in comments if equals}
    if "text" not in fields and all(text.startswith("#") for text in block):
        return
    try:
        surfaces = _read_surfaces(text for text in block if not text.startswith("#"))
        spelled = "".join(surface.form + " " * surface.space_after for surface in surfaces)
        words = tuple(_words_with_spans(surfaces, fields.setdefault("text", spelled.strip())))
    except ValueError as error:
        yield Row(fields.get("text", "\n".join(block)), line, str(error))
    else:
        yield Row(fields, line, words=words)


def _read_surfaces(lines: Iterable[str]) -> list[_Surface]:
    surfaces: list[_Surface] = []
    last = joined_until = 0
    for line in lines:
        cells = line.split("\t")
        number = _ID.fullmatch(cells[0])
        if not number or len(cells) != len(_COLUMNS) or UNSTORABLE.search(line):
            problem = "is not ten tab-separated columns of CoNLL-U"
            raise ValueError(f"the line after word {last} {problem}")
        word = dict(zip(_COLUMNS, cells, strict=True))
        if number[2] == ".":  # An empty node stands for a word that was left out.
            continue
        if int(number[1]) != last + 1:
            raise ValueError(f"word {number[0]} follows word {last}; is a blank line missing?")
        if int(number[1]) > joined_until:
            space_after = "SpaceAfter=No" not in word["misc"].split("|")
            surfaces.append(_Surface(word["form"], space_after, []))
        if number[2] == "-":
            joined_until = int(number[3])
        else:
            surfaces[-1].words.append(word)
            last += 1
    if not last:
        raise ValueError("it has no words")
    return surfaces


def _words_with_spans(surfaces: list[_Surface], text: str) -> Iterator[Word]:
    """Words that spell their contraction (do + n't) divide its span; others (de + le) share it."""
    end = 0
    for surface in surfaces:
        start = text.find(surface.form, end)
        if start < 0 or text[end:start].strip():
            raise ValueError(f"its `# text` does not match its word {surface.form!r}")
        end = start + len(surface.form)
        divides = "".join(word["form"] for word in surface.words) == surface.form
        for word in surface.words:
            stop = start + len(word["form"]) if divides else end
            yield Word(word["form"], start, stop, compact_json(_tags(word)))
            start = stop if divides else start
    if text[end:].strip():
        raise ValueError("its `# text` goes on past its last word")


def _tags(word: dict[str, str]) -> dict[str, Any]:
    tags: dict[str, Any] = {k: v for k, v in word.items() if v != "_" and k != "form"}
    for name in tags.keys() & {"id", "head"}:
        tags[name] = int(tags[name]) if tags[name].isdecimal() else tags[name]
    for name in tags.keys() & {"feats", "misc"}:
        tags[name] = dict(part.partition("=")[::2] for part in tags[name].split("|"))
    return tags
