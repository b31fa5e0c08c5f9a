"""CSV and TSV, as spreadsheets, scripts and people write them.

`csv.Sniffer` takes a space for the delimiter of prose, and `csv.reader` lets one stray quote
swallow the rows after it. So this module picks the delimiter that gives the best header, and treats
a quote as quoting only if the resulting record is well formed.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from attnflow.errors import CorpusError
from attnflow.producer.fields.cells import Quoted
from attnflow.producer.options import Reading
from attnflow.producer.readers.decoding import RECORD_LIMIT, check_size
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.table import SAMPLE_ROWS, Cells, guess_header, read_table, width

_SAMPLE_LINES = 200
_SPACES = re.compile(" *")
_NO_DELIMITER = "\x1f"
# The csv module refuses a lone CR in an unquoted cell. No decoded text holds this stand-in for one.
_LONE_CR, _HIDDEN_CR = re.compile(r"\r(?!\r*$)"), "\ud800"


def read_delimited(
    lines: Iterator[str], source: str, reading: Reading, usual: str
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_LIMIT))
    head = list(islice(lines, _SAMPLE_LINES))
    delimiter = reading.delimiter
    if head and (hint := re.fullmatch(r'"?sep=(.)"?[\r\n]+', head[0])):  # As Excel writes it.
        head[0], delimiter = "\n", delimiter or hint[1]
    delimiter = delimiter or _choose_delimiter(head, source, reading, usual)
    # A file called .tsv with a single column is still no CSV.
    tabbed = delimiter == "\t" or (delimiter == _NO_DELIMITER and usual == "\t")
    splitter = _Splitter(source, delimiter, reading.quoting or (None if tabbed else "csv"))
    grid = splitter.split(chain(head, lines))
    yield from read_table(list(islice(grid, SAMPLE_ROWS)), grid, source, reading)


def _choose_delimiter(head: list[str], source: str, reading: Reading, usual: str) -> str:
    guesses = {}
    for delimiter in dict.fromkeys([usual, ",", ";", "\t", "|"]):
        rows = _Splitter(source, delimiter, reading.quoting or "csv").split(head)
        if sample := list(islice(rows, SAMPLE_ROWS)):
            guesses[delimiter] = guess_header(sample, reading)
    best = max(guesses, key=guesses.__getitem__, default=usual)
    if not guesses or guesses[best].is_wide:
        return best
    header = [line for line in head if line.strip()][-guesses[best].earliness]
    # With one column, a comma in a sentence is just a comma.
    return best if best in header and guesses[best].names_the_text else _NO_DELIMITER


class _Splitter:
    def __init__(self, source: str, delimiter: str, quoting: str | None) -> None:
        """With `quoting=None`, decide for each quote: most TSVs have no quoting, but some do."""
        self._source, self._delimiter, self._quoting = source, delimiter, quoting
        self._width = 0  # Of the widest record so far.

    def split(self, lines: Iterable[str]) -> Iterator[Cells]:
        """The records that are not blank."""
        source, ahead, number = iter(lines), deque[str](), 1
        while line := (ahead.popleft() if ahead else next(source, "")):
            line = line.lstrip("\r")
            if "\r" in line.rstrip() and self._holds_whole_rows(line):
                line, *others = line.rstrip("\r\n").split("\r")
                ahead.extendleft(reversed(others))
            values, used, error = self._split_unquoted(line), [line], None
            has_quote = '"' in line and any(value.lstrip(" ").startswith('"') for value in values)
            if has_quote and self._quoting != "none":
                quoted = self._split_quoted(used, ahead, source)
                if quoted is not None and self._is_quoting(quoted, used, number):
                    values = quoted
                else:
                    if self._quoting == "csv" or len(self._split_unquoted(used[-1])) != self._width:
                        check_size(sum(map(len, used)), self._source, number)
                    ahead.extendleft(reversed(used[1:]))
                    used = [line]
                    if self._quoting == "csv" and self._delimiter != _NO_DELIMITER:
                        error = "a quote in it is not closed, or not doubled (see --quoting)"
            if width(values):
                self._width = self._width if error else max(self._width, len(values))
                yield Cells(values, number, error)
            number += len(used)

    def _holds_whole_rows(self, line: str) -> bool:
        """Whether the line is several full rows with a CR between them, as in joined files."""
        rows = line.rstrip("\r\n").split("\r")
        cells = (self._split_quoted([row], deque(), iter(())) or () for row in rows)
        return self._width > 1 and all(len(each) == self._width for each in cells)

    def _split_unquoted(self, line: str) -> list[str]:
        return line.rstrip("\r\n\x1a").split(self._delimiter)

    def _split_quoted(
        self, used: list[str], ahead: deque[str], source: Iterator[str]
    ) -> list[str] | None:
        """Read a record by the rules of CSV, adding to `used` the lines that it takes."""

        def feed() -> Iterator[str]:
            size = len(used[0])
            # Space after a record's last quote is harmless.
            yield used[0] if used[0].count('"') % 2 else used[0].rstrip(" \r\n\x1a")
            while size <= RECORD_LIMIT and (line := ahead.popleft() if ahead else next(source, "")):
                used.append(line)
                size += len(line)
                yield line

        lines = (_LONE_CR.sub(_HIDDEN_CR, line) for line in feed())
        reader = csv.reader(lines, delimiter=self._delimiter, strict=True, skipinitialspace=True)
        try:
            cells = [cell.replace(_HIDDEN_CR, "\r") for cell in next(reader)]
        except csv.Error:
            return None
        return list(_as_written(cells, "".join(used)))

    def _is_quoting(self, quoted: list[str], used: list[str], number: int) -> bool:
        check_size(sum(map(len, used)), self._source, number)
        if self._quoting == "csv":
            return True
        if not self._width:  # A writer that quotes its header quotes everything.
            if len(used) == 1 and all(f'"{value}"' in used[0] for value in quoted if value):
                self._quoting = "csv"
            return self._quoting == "csv"
        # A writer quotes a cell for a lone CR, as it does for any other line break.
        used = io.StringIO("".join(used).rstrip("\r\n"), newline="").readlines()
        plain = [len(self._split_unquoted(line)) for line in used if line.strip()]
        if set(plain) != {self._width}:
            return len(quoted) == self._width
        if len(used) > 1 and self._width == 1:
            raise CorpusError(
                f"{self._source}, line {number}: cannot tell whether its quote joins {len(used)} "
                "lines into one sentence. Give --quoting csv if so, or --quoting none."
            )
        # No writer would quote a cell that needs none, so such quotes are the sentence's own.
        cells = zip(quoted, self._split_unquoted(used[0]), strict=False)
        return len(used) == 1 and any('"' in value and '""' in cell for value, cell in cells)


def _as_written(cells: list[str], record: str) -> Iterator[str]:
    """Mark the cells that stood in quotes, and give the others back the space in front of them.

    >>> [(type(cell), cell) for cell in _as_written([" a", "b"], '" a", b')] == [
    ...     (Quoted, " a"), (str, " b")
    ... ]
    True
    """
    at = 0
    for cell in cells:
        space = _SPACES.match(record, at)[0]  # type: ignore[index]
        at += len(space)
        if record.startswith('"', at):
            at += cell.count('"') + 2
            yield Quoted(cell)
        else:
            yield space + cell
        at += len(cell) + 1
