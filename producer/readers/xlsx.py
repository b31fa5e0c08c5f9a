"""Excel workbooks. A row's `line` is its number in the sheet."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import openpyxl

from attnflow.errors import CorpusError, first_line
from attnflow.helpers.sizes import format_size
from attnflow.producer.options import Reading
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.table import SAMPLE_ROWS, Cells, guess_header, read_table, width

# A workbook's text is held in memory, so what it unpacks to is limited.
_LARGEST_UNPACKED = 512 << 20


def read_xlsx(stream: BinaryIO, source: str, reading: Reading) -> Iterator[Row]:
    try:
        if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > _LARGEST_UNPACKED:
            raise CorpusError(
                f"{source} unpacks to more than {format_size(_LARGEST_UNPACKED)}; save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        grid = _grid(_choose_sheet(workbook, source, reading))
        yield from read_table(list(islice(grid, SAMPLE_ROWS)), grid, source, reading)
    except CorpusError:
        raise
    except Exception as error:  # Whatever its zip, XML and cell parsers raise.
        raise CorpusError(
            f"Cannot read {source} as an xlsx workbook: {first_line(error)}. Save it as "
            "xlsx or CSV."
        ) from error


def _choose_sheet(workbook: Any, source: str, reading: Reading) -> Any:
    """The --sheet; else the only sheet with a text column; else the only one that is not empty."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if reading.sheet is not None:
        chosen = [title for title in sheets if title == reading.sheet]
    else:
        samples = {name: list(islice(_grid(sheets[name]), SAMPLE_ROWS)) for name in sheets}
        filled = [name for name in sheets if samples[name]]
        with_text = [name for name in filled if guess_header(samples[name], reading).names_the_text]
        chosen = with_text or filled or list(sheets)[:1]
    if len(chosen) != 1:
        raise CorpusError(f"{source} has the sheets {', '.join(sheets)}; choose one with --sheet.")
    return sheets[chosen[0]]


def _grid(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state them wrongly, which would hide rows.
    widest = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = [_displayed_value(cell) for cell in cells]
        if width(values):
            widest = max(widest, len(values))
            yield Cells(values + [None] * (widest - len(values)), number)


def _displayed_value(cell: Any) -> Any:
    if cell.data_type == "e":  # Such as #NAME?, which Excel makes of a text that starts with =.
        return None
    if isinstance(cell.value, str):  # Excel writes control characters as _x000D_.
        return re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
