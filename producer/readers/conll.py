"""The columns of CoNLL-2003 and its like: a word and its tags on each line (`EU NNP B-NP B-ORG`),
and a blank line after each sentence.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import mode
from typing import Any

from attnflow.core.text.records import UNSTORABLE, Word
from attnflow.producer.fields.values import compact_json
from attnflow.producer.readers.conllu import blocks
from attnflow.producer.readers.row import Row

_DOCUMENT = "-DOCSTART-"
_TAG_NAMES = {1: ["tag"], 3: ["pos", "chunk", "ner"]}  # By the number of columns after the word.
_SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")
_SAMPLE_SENTENCES = 100


def looks_like_conll(lines: Sequence[str]) -> bool:
    """Whether a text's first lines mark a document, or have a column of tags like B-ORG and O."""
    rows = [_cells(line) for line in lines if line.strip() and not line.startswith("# ")]
    if rows and rows[0][0] == _DOCUMENT:
        return True
    for column in range(1, max(map(len, rows[:3]), default=0)):
        tags = [row[column] for row in rows if column < len(row)]
        tags = list(filter(_SPAN_TAG.fullmatch, tags))
        if len(tags) >= 0.9 * len(rows) and "O" in tags and len(set(tags)) > 1:
            return True
    return False


def read_conll(lines: Iterable[str], source: str) -> Iterator[Row]:
    """A sentence's text is its words with a space between them, since the format keeps no other."""
    sentences = _sentences(lines, source)
    sample = list(islice(sentences, _SAMPLE_SENTENCES))
    if not sample:
        return
    width = mode(len(_cells(line)) for _, block, _ in sample for line in block)
    word_column = _word_column([_split_comments(block, width)[1] for _, block, _ in sample], width)
    numbered = [f"column_{number}" for number in range(1, width + 1)]
    tag_names = _TAG_NAMES.get(width - word_column - 1, numbered[word_column + 1 :])
    names = numbered[:word_column] + tag_names
    for line, block, document in chain(sample, sentences):
        fields, rows = _split_comments(block, width)
        if not rows:
            continue
        if fault := _find_error(rows, width, word_column):
            yield Row("\n".join(block), line, fault)
            continue
        words = tuple(_words(rows, word_column, names))
        fields |= {"document": document} if document else {}
        yield Row(fields | {"text": " ".join(word.form for word in words)}, line, words=words)


def _sentences(lines: Iterable[str], source: str) -> Iterator[tuple[int, list[str], int]]:
    """Each sentence's line number, lines, and document number (0 if no document is marked)."""
    document = 0
    for start, block in blocks(lines, source):
        first = 0
        for offset, line in enumerate([*block, None]):
            if line is None or line.startswith(_DOCUMENT):  # No blank line need follow it.
                if first < offset:
                    yield start + first, block[first:offset], document
                first, document = offset + 1, document + (line is not None)


def _cells(line: str) -> list[str]:
    """Split at tabs or plain spaces only: a no-break space may be part of a word."""
    cells = line.split("\t") if "\t" in line.rstrip() else re.split(" +", line.strip(" \t"))
    return [cell.strip(" ") for cell in cells]


def _split_comments(block: list[str], width: int) -> tuple[dict[str, Any], list[list[str]]]:
    """The fields that comments such as `# id = 7` give, and the cells of the other lines.

    A sentence may also begin with the word #, on a line that has all the columns.
    """
    fields: dict[str, Any] = {}
    for offset, line in enumerate(block):
        name, equals, value = line[1:].partition("=")
        if not line.startswith("# ") or (len(_cells(line)) == width and not equals):
            return fields, [_cells(each) for each in block[offset:]]
        if equals:
            fields[name.strip()] = value.strip()
    return fields, []


def _word_column(sentences: list[list[list[str]]], width: int) -> int:
    """The word comes first, or else after a column that counts the words of each sentence."""
    whole = [rows for rows in sentences if len(rows) > 1 and all(len(row) == width for row in rows)]
    for column in range(min(3, width - 2)):
        counting = sum(_is_numbering([row[column] for row in rows]) for rows in whole)
        if 2 * counting > len(whole):
            return column + 1
    return 0


def _is_numbering(cells: list[str]) -> bool:
    return any(cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _find_error(rows: list[list[str]], width: int, word_column: int) -> str | None:
    for number, row in enumerate(rows, 1):
        if len(row) != width:
            return f"its word {number} has {len(row)} columns, where the file has {width}"
        if not row[word_column].strip():
            return f"its word {number} is empty"
        if any(map(UNSTORABLE.search, row)):
            return f"its word {number} holds a NUL, or is not valid text (see --encoding)"
    return None


def _words(rows: list[list[str]], word_column: int, names: list[str]) -> Iterator[Word]:
    start = 0
    for row in rows:
        form, others = row[word_column], row[:word_column] + row[word_column + 1 :]
        tags = compact_json(dict(zip(names, others, strict=True)))
        yield Word(form, start, start + len(form), tags)
        start += len(form) + 1
