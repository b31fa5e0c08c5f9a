"""Rows of a query, written as they arrive: as a table, CSV or JSON."""

import csv
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

from rich.cells import cell_len

from attnflow.helpers.text import count, plain_number, printable

log = logging.getLogger(__name__)

Row = Sequence[Any]

# A table's columns are as wide as its first rows need; a longer cell later sticks out.
_MEASURED_ROWS = 1000
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(out: TextIO, columns: Sequence[str], rows: Iterator[Row]) -> None:
    first = list(islice(rows, _MEASURED_ROWS))
    widths = [
        max(cell_len(_cell(row[i])) for row in [columns, *first]) for i in range(len(columns))
    ]
    numeric = [
        any(isinstance(row[i], int | float | Decimal) for row in first) for i in range(len(columns))
    ]
    for row in chain([columns, ["-" * min(width, 80) for width in widths]], first, rows):
        cells = (
            " " * (width - cell_len(cell)) + cell
            if right
            else cell + " " * (min(width, 80) - cell_len(cell))
            for cell, width, right in zip(map(_cell, row), widths, numeric, strict=True)
        )
        print("  ".join(cells).rstrip(), file=out)


def write_csv(
    out: TextIO, columns: Sequence[str], rows: Iterable[Row], *, raw: bool = False
) -> None:
    """Unless `raw`, text that a spreadsheet would run as a formula gets an apostrophe in front."""
    guarded = 0

    def guard(value: Any) -> Any:
        nonlocal guarded
        if not isinstance(value, str):
            return _plain(value)
        if out.isatty():
            value = printable(value)
        if raw or not _is_formula(value):
            return value
        guarded += 1
        return "'" + value

    csv.writer(out).writerows(map(guard, row) for row in chain([columns], rows))
    if guarded:
        cells = count(guarded, "cell")
        log.warning("Put ' before %s that a spreadsheet would run; --raw leaves them.", cells)


def write_json(out: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """A list of objects, one on each line."""
    out.write("[")
    for index, line in enumerate(json_lines(columns, rows)):
        out.write(f"{',' if index else ''}\n{line}")
    out.write("\n]\n")


def json_lines(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    names: list[str] = []
    for name in columns:  # A second `flow` must not overwrite the first.
        numbered = (f"{name}_{k}" for k in range(2, len(columns) + 2))
        names.append(next(n for n in chain([name], numbered) if n not in names))
    for row in rows:
        yield json.dumps(dict(zip(names, map(_plain, row), strict=True)), default=str)


def _is_formula(text: str) -> bool:
    return len(text.strip()) > 1 and text.lstrip().startswith(_FORMULA_STARTS)


def _plain(value: Any) -> Any:
    """The same value from either database."""
    if isinstance(value, Decimal):
        value = plain_number(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value.hex() if isinstance(value, bytes) else value


def _cell(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.1f}"
    return "" if value is None else printable(str(value))
