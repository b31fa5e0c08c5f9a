"""Finds the header in the cells of a CSV, TSV or spreadsheet, and turns the cells into rows."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from statistics import mode
from typing import Any, NamedTuple

from attnflow.errors import CorpusError
from attnflow.producer.fields.cells import Quoted
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row

SAMPLE_ROWS = 60
_TITLE_ROWS = 20
_NEEDS_QUOTES = re.compile(r'[,;"\n]')
_NAME = re.compile(r"[\w-]{1,40}")


class Cells(NamedTuple):
    values: list[Any]
    line: int
    error: str | None = None


class Header(NamedTuple):
    """A candidate for the header row. Compared as tuples, the better candidate is greater."""

    names_the_text: bool
    is_wide: bool
    fit: float  # The fraction of the rows below that are no wider than it, and not a single cell.
    earliness: int  # Its index, negated.


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def width(values: Sequence[Any]) -> int:
    """The number of cells up to the last one that is not empty."""
    return next((n for n in range(len(values), 0, -1) if not is_empty(values[n - 1])), 0)


def guess_header(sample: Sequence[Cells], reading: Reading) -> Header:
    """`sample` is the first rows that are not blank. A title may stand above the header."""
    widths = [width(cells.values) for cells in sample]
    usual = mode(widths)
    guesses: list[Header] = []
    for index, cells in enumerate(sample[:_TITLE_ROWS] if reading.header else sample[:1]):
        named = any(map(reading.names_a_column, cells.values))
        # Below a row that is just as wide, "text" is a value, not a name.
        is_widest = max(widths[:index], default=0) < max(widths[index], 2)
        named &= bool(reading.text_columns) or is_widest
        below = widths[index + 1 :] or [widths[index]]
        fit = sum(min(2, widths[index]) <= each <= widths[index] for each in below) / len(below)
        # A later row could fit the few below it by chance, so it must name the text field.
        if named or (not guesses and (widths[index] >= usual or not reading.header)):
            guesses.append(Header(named, widths[index] > 1 and fit >= 0.5, round(fit, 1), -index))
    return max(guesses, default=Header(False, False, 0, 0))


def read_table(
    sample: Sequence[Cells], rest: Iterator[Cells], source: str, reading: Reading
) -> Iterator[Row]:
    if not sample:
        return
    if reading.header:
        guess = guess_header(sample, reading)
        header, sample = sample[-guess.earliness], sample[1 - guess.earliness :]
        names = _names(header, guess, source)
        if guess.earliness:
            skipped = "and skipping what is above it"
            reading.warn(f"{source}: taking line {header.line} for the header, {skipped}.")
    else:
        usual = mode(len(cells.values) for cells in sample)
        header, names = Cells([], 0), [str(number) for number in range(1, usual + 1)]
    spaced = _columns_with_own_space(header, sample, reading)
    for values, line, error in chain(sample, rest):
        if values == header.values:  # Joined files repeat it.
            continue
        if not error and len(values) > len(names) and width(values) > len(names):
            error = (
                f"it has {width(values)} cells for {len(names)} columns; is a delimiter in "
                "its text unquoted?"
            )
        if error:
            yield Row(" ".join(str(value) for value in values if value is not None), line, error)
            continue
        if len(values) < len(names):
            reading.warn(
                f"{source}: some rows have fewer cells than the header; the missing ones "
                "count as empty."
            )
        if spaced:
            values = [_as_own(cell) if n in spaced else cell for n, cell in enumerate(values)]
        named = zip_longest(names, values[: len(names)])
        yield Row({name: _or_none(cell) for name, cell in named}, line, from_table=True)


def _columns_with_own_space(header: Cells, sample: Sequence[Cells], reading: Reading) -> set[int]:
    """The columns whose space is text even without quotes, as pandas writes them.

    Those are the columns where a cell that needed its quotes has some; and the texts or labels that
    all begin with a space, as they often do for GPT-2. If the texts do, any such column counts,
    since it may hold their counterfactuals. People who pad their cells pad the header too.
    """
    names = [str(name) for name in header.values]
    if any(name != name.strip() for name in names):
        return set()
    quoted, spaced = set(), set()
    for n in range(len(names)):
        cells = [each for row in sample for each in row.values[n : n + 1] if not is_empty(each)]
        forced = (cell for cell in cells if isinstance(cell, Quoted) and _NEEDS_QUOTES.search(cell))
        if any(cell != cell.strip(" ") for cell in forced):
            quoted.add(n)
        if cells and all(str(cell) == f" {str(cell).strip()}" for cell in cells):
            spaced.add(n)
    if any(names[n].casefold() in reading.text_names for n in spaced | quoted):
        return quoted | spaced
    labels = {name.casefold() for name in (reading.label_field, reading.versus_field) if name}
    return quoted | {n for n in spaced if names[n].casefold() in labels}


def _as_own(cell: Any) -> Any:
    return Quoted(cell) if isinstance(cell, str) else cell


def _or_none(cell: Any) -> Any:
    return None if is_empty(cell) and not (cell and isinstance(cell, Quoted)) else cell


def _names(header: Cells, guess: Header, source: str) -> list[str]:
    values = header.values[: width(header.values)]
    cells = ["" if value is None else str(value).strip() for value in values]
    if len(cells) == 1 and not guess.names_the_text and not _NAME.fullmatch(cells[0]):
        raise CorpusError(
            f"{source}: cannot tell whether line {header.line}, {cells[0][:60]!r}, is a "
            "header or a sentence. Name the column with --text-field, or give --no-header."
        )
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        # A repeated name gets trailing spaces: a separate key, but still ambiguous as a text field.
        name = cell or f"column_{number}"
        names.append(name + " " * sum(known.rstrip() == name for known in names))
    return names
