"""--answer-file: pairs each record of a corpus with the same line of a second file."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from attnflow.errors import CorpusError
from attnflow.helpers.text import count
from attnflow.producer.options import Reading
from attnflow.producer.readers import files
from attnflow.producer.readers.formats import format_by_name
from attnflow.producer.readers.row import Row


def with_answers(rows: Iterator[Row], source: str, reading: Reading) -> Iterator[Row]:
    """Each row with its line of the --answer-file. At the end, unequal lengths are refused.

    A line that is blank in both files is left out. Blank lines at the end of one file do no harm.
    """
    assert reading.answer_file
    path = Path(reading.answer_file)
    if (named := format_by_name(path)) not in (None, "text"):
        raise _not_plain_text(path, named)
    lengths, last_filled = [0, 0], [0, 0]  # Of the corpus, and of the answers.
    for number, pair in enumerate(zip_longest(rows, files.read_lines(path, reading)), 1):
        for side, each in enumerate(pair):
            if each is not None:
                lengths[side] = number
                last_filled[side] = last_filled[side] if _is_blank(each) else number
        row, answer = pair
        if row is not None and answer is not None and number in last_filled:
            if _is_json_object(str(answer.content)):
                raise _not_plain_text(path, "JSON")
            yield row._replace(answer=str(answer.content))
    if lengths[0] != lengths[1] and last_filled[0] != last_filled[1]:
        raise CorpusError(
            f"{source} has {count(lengths[0], 'record')}, but its --answer-file, "
            f"{files.source_name(path)}, has {count(lengths[1], 'line')}. They are matched one by "
            "one, blank lines included, so give files of the same length."
        )


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def _not_plain_text(path: Path, kind: str) -> CorpusError:
    return CorpusError(
        f"{path} seems to hold {kind}, but an --answer-file is plain text with an answer on each "
        "line. Save it as such, or put the answers in the corpus and give --answer-field."
    )


def _is_blank(row: Row) -> bool:
    return isinstance(row.content, str) and not row.content.strip()
