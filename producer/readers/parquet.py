"""Parquet, a few rows at a time. A row's `line` is its number from 1."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from attnflow.errors import CorpusError, first_line
from attnflow.producer.readers.row import Row

_BATCH_ROWS = 256


def read_parquet(stream: BinaryIO, source: str) -> Iterator[Row]:
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = [
            name for name in file.schema_arrow.names if not name.startswith("__index_level_")
        ]
        batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        for number, fields in enumerate((row for batch in batches for row in _rows(batch)), 1):
            yield Row(fields, number)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise CorpusError(
            f"Cannot read {source} as Parquet: {first_line(error)}. Check the file and --format."
        ) from error


def _rows(batch: Any) -> Any:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year after 9999.
        return list(map(_value, batch.to_struct_array()))


def _value(scalar: Any) -> Any:
    """A time with nanoseconds becomes the ISO text that it would by way of pandas."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError) as error:
        if isinstance(scalar, pyarrow.StructScalar):
            return {name: _value(field) for name, field in scalar.items()}
        if isinstance(scalar, pyarrow.ListScalar):
            return list(map(_value, scalar.values))
        if isinstance(error, OverflowError):
            return None
    micros, nanos = divmod(scalar.value, 1000)
    if isinstance(scalar, pyarrow.DurationScalar):
        whole, part = divmod(scalar.value, 10**9)
        return f"{timedelta(seconds=whole)}.{part:09}"
    is_date = isinstance(scalar, pyarrow.TimestampScalar)
    kind = pyarrow.timestamp("us", scalar.type.tz) if is_date else pyarrow.time64("us")
    text = pyarrow.scalar(micros, kind).as_py().isoformat(timespec="microseconds")
    return re.sub(r"\.\d{6}", rf"\g<0>{nanos:03}", text)
