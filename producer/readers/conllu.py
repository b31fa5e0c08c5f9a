"""CoNLL-U treebanks (universaldependencies.org/format.html), with their own words and tags."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from conllu import Token, TokenList, parse_token_and_metadata
from conllu.exceptions import ParseException

from attnflow.core.text.records import UNSTORABLE, Word
from attnflow.producer.fields.values import compact_json
from attnflow.producer.readers.decoding import check_size
from attnflow.producer.readers.row import Row


class _Surface(NamedTuple):
    """A surface token: one word, or a multiword token such as French `du` (de + le)."""

    form: str
    space_after: bool
    words: list[Token]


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
    fields: dict[str, str] = {}
    try:
        # The enhanced dependencies stay one string, as in the file.
        tokens = parse_token_and_metadata(
            "\n".join(block), field_parsers={"deps": list.__getitem__}
        )
        fields = {name: value for name, value in tokens.metadata.items() if value is not None}
        if not tokens and "text" not in fields:
            return
        _check_columns(block)
        surfaces = _surfaces(tokens)
        spelled = "".join(surface.form + " " * surface.space_after for surface in surfaces)
        words = tuple(_words_with_spans(surfaces, fields.setdefault("text", spelled.strip())))
    except (ParseException, ValueError) as error:
        yield Row(fields.get("text", "\n".join(block)), line, str(error))
    else:
        yield Row(fields, line, words=words)


def _check_columns(block: list[str]) -> None:
    """The parser takes any number of columns, so a stray tab would shift the tags."""
    for number, line in enumerate(block, 1):
        if not line.startswith("#") and (line.count("\t") != 9 or UNSTORABLE.search(line)):
            raise ValueError(f"its line {number} is not ten tab-separated columns of CoNLL-U")


def _surfaces(tokens: TokenList) -> list[_Surface]:
    surfaces: list[_Surface] = []
    last = joined_until = 0
    for token in tokens:
        is_word = not isinstance(token["id"], tuple)
        number, mark, until = (token["id"], "", 0) if is_word else token["id"]
        if mark == ".":  # An empty node stands for a word that was left out.
            continue
        if number != last + 1:
            raise ValueError(f"word {number} follows word {last}; is a blank line missing?")
        if number > joined_until:
            space_after = (token["misc"] or {}).get("SpaceAfter") != "No"
            surfaces.append(_Surface(token["form"], space_after, []))
        if is_word:
            surfaces[-1].words.append(token)
            last = number
        else:
            joined_until = until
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


def _tags(word: Token) -> dict[str, object]:
    return {name: tag for name, tag in word.items() if name != "form" and tag not in (None, "_")}
