"""Parquet and Arrow files, a few rows at a time. A row's `line` is its number from 1."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from attnflow.errors import CorpusError, first_line
from attnflow.producer.fields.class_names import classes_in
from attnflow.producer.readers.row import Row

_BATCH_ROWS = 256
_FILE_MARK = b"ARROW1"  # An Arrow stream, which `datasets` writes, does not start with it.


def read_parquet(stream: BinaryIO, source: str) -> Iterator[Row]:
    with _explaining_errors(source, "Parquet"):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(file.schema_arrow)
        batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        yield from _numbered(batches, file.schema_arrow)


def read_arrow(stream: BinaryIO, source: str) -> Iterator[Row]:
    stream.seek(0)
    is_file = stream.read(len(_FILE_MARK)) == _FILE_MARK
    stream.seek(0)
    with _explaining_errors(source, "Arrow"):
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stream)
        whole = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        batches = (
            batch.select(_columns(reader.schema)).slice(start, _BATCH_ROWS)
            for batch in whole
            for start in range(0, len(batch), _BATCH_ROWS)
        )
        yield from _numbered(batches, reader.schema)


@contextmanager
def _explaining_errors(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise CorpusError(
            f"Cannot read {source} as {kind}: {first_line(error)}. Check the file and --format."
        ) from error


def _columns(schema: Any) -> list[str]:
    return [name for name in schema.names if not name.startswith("__index_level_")]


def _numbered(batches: Iterable[Any], schema: Any) -> Iterator[Row]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = classes_in(described.get("info", {}).get("features"))
    for number, fields in enumerate((row for batch in batches for row in _rows(batch)), 1):
        yield Row(fields, number, from_arrow=True, classes=classes)


def _rows(batch: Any) -> Any:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year after 9999.
        return list(map(_value, batch.to_struct_array()))


def _value(scalar: Any) -> Any:
    """Like `as_py`, but a time with nanoseconds becomes ISO text, as it would with pandas."""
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
