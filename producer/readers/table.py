"""From a grid of cells to rows, for delimited text and spreadsheets: where the header is."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from attnflow.errors import CorpusError
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row

SAMPLE_ROWS = 60
_TITLE_ROWS = 20
_NAME = re.compile(r"[\w-]{1,40}")


class Cells(NamedTuple):
    values: list[Any]
    line: int
    error: str | None = None


class Header(NamedTuple):
    """A guess at the header. The better guess is the greater."""

    names_the_text: bool
    is_wide: bool
    fit: float  # The part of the rows below that are no wider than it, and not one lone cell.
    earliness: int  # Its index, negated.


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def width(values: Sequence[Any]) -> int:
    """Up to the last cell that is filled."""
    return next((n for n in range(len(values), 0, -1) if not is_empty(values[n - 1])), 0)


def guess_header(sample: Sequence[Cells], reading: Reading) -> Header:
    """`sample` is the first rows that are not blank. A title may stand above the header."""
    widths = [width(cells.values) for cells in sample]
    usual = Counter(widths).most_common(1)[0][0]
    guesses = []
    for index, cells in enumerate(sample[:_TITLE_ROWS] if reading.header else sample[:1]):
        named = any(str(value).strip().casefold() in reading.text_names for value in cells.values)
        # Below a row that is just as wide, "text" is a value, not a name.
        named &= bool(reading.text_columns) or max(widths[:index], default=0) < max(
            widths[index], 2
        )
        below = widths[index + 1 :] or [widths[index]]
        fit = sum(min(2, widths[index]) <= each <= widths[index] for each in below) / len(below)
        if named or widths[index] >= usual or not reading.header:
            guesses.append(Header(named, widths[index] > 1 and fit >= 0.5, round(fit, 1), -index))
            # A late row could fit the few below it by chance; only a name earns it a look.
            if not named and len(guesses) > 1:
                guesses.pop()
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
            reading.warn(
                f"{source}: taking line {header.line} for the header, and skipping what "
                "is above it."
            )
    else:
        header = Cells([], 0)
        names = [
            str(number)
            for number in range(1, Counter(len(c.values) for c in sample).most_common(1)[0][0] + 1)
        ]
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
        filled = (
            None if is_empty(value) else value for value in chain(values, [None] * len(names))
        )
        yield Row(dict(zip(names, filled, strict=False)), line, padded=True)


def _names(header: Cells, guess: Header, source: str) -> list[str]:
    cells = [
        "" if is_empty(value) else str(value).strip()
        for value in header.values[: width(header.values)]
    ]
    if len(cells) == 1 and not guess.names_the_text and not _NAME.fullmatch(cells[0]):
        raise CorpusError(
            f"{source}: cannot tell whether line {header.line}, {cells[0][:60]!r}, is a "
            "header or a "
            "sentence. Name the column with --text-field, or give --no-header."
        )
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        # A name that is taken gets spaces: it stays apart, yet still makes a text field ambiguous.
        name = cell or f"column_{number}"
        names.append(name + " " * sum(known.rstrip() == name for known in names))
    return names
