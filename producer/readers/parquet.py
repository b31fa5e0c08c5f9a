"""Parquet, a few rows at a time. A row's `line` is its number from 1."""

from collections.abc import Iterator
from typing import BinaryIO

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
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Row(fields, number)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise CorpusError(
            f"Cannot read {source} as Parquet: {first_line(error)}. Check the file and --format."
        ) from error
