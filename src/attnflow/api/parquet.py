"""Writing a stream of Arrow batches as one Parquet file, or as a folder of partitions."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

_ROW_GROUP = 250_000
_ROW_GROUPS_IN_FILE = 40


class NullPartitionError(Exception):
    """A partitioning column holds a NULL. Nothing has been written yet."""

    def __init__(self, column: str) -> None:
        self.column = column


def write_file(batches: Iterable[Any], schema: Any, path: Path) -> None:
    _write_row_groups(_row_groups(batches, schema), schema, path)


def write_partitions(
    batches: Iterable[Any], schema: Any, folder: Path, columns: Sequence[str]
) -> None:
    """Write a subfolder such as `head=0/level=2/` for each combination of values in `columns`.

    The rows come by sentence, so every batch has some for every partition. pyarrow's
    `write_dataset` would either keep a file open for each partition, which can be more than the
    system allows, or start a tiny file for each partition of each batch. So the rows are first
    set aside in one temporary file, and the partitions are then written from it one at a time.
    """
    if columns:
        with tempfile.TemporaryFile(dir=folder) as spill:
            partitions = _set_aside(batches, schema, columns, spill)
            reader = pyarrow.ipc.open_file(spill)
            for subfolder, numbers in partitions.items():
                _write_parts(map(reader.get_batch, numbers), reader.schema, folder / subfolder)
    else:
        _write_parts(batches, schema, folder)
    if not any(folder.iterdir()):  # With no rows, a reader still needs the columns and metadata.
        write_file([], schema, folder / "part-0.parquet")


def _set_aside(
    batches: Iterable[Any], schema: Any, columns: Sequence[str], spill: IO[bytes]
) -> dict[Path, list[int]]:
    """Write the rows to `spill`, without `columns`, in batches that each hold one partition.

    Returns the numbers of each partition's batches, by its subfolder.
    """
    partitions: dict[Path, list[int]] = defaultdict(list)
    kept = schema.empty_table().drop_columns(list(columns)).schema
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
    with pyarrow.ipc.new_file(spill, kept, options=options) as writer:
        for table in _row_groups(batches, schema):
            rows = table.select(kept.names).combine_chunks()
            for subfolder, places in _divide(table.select(columns)):
                for batch in rows.take(places).to_batches():
                    partitions[subfolder].append(writer.stats.num_record_batches)
                    writer.write_batch(batch)
    return partitions


def _divide(keys: Any) -> Iterator[tuple[Path, Any]]:
    """Each partition's subfolder, and the places of its rows. One thread keeps them in order."""
    for name in keys.column_names:
        if keys[name].null_count:
            raise NullPartitionError(name)
    numbered = keys.append_column("place", pyarrow.array(np.arange(len(keys))))
    groups = numbered.group_by(keys.column_names, use_threads=False).aggregate([("place", "list")])
    values = groups.select(keys.column_names).to_pylist()
    for key, places in zip(values, groups["place_list"], strict=True):
        yield Path(*(f"{name}={value}" for name, value in key.items())), places.values


def _write_parts(batches: Iterable[Any], schema: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    groups = _row_groups(batches, schema)
    for number, first in enumerate(groups):
        some = chain([first], islice(groups, _ROW_GROUPS_IN_FILE - 1))
        _write_row_groups(some, schema, folder / f"part-{number}.parquet")


def _write_row_groups(groups: Iterable[Any], schema: Any, path: Path) -> None:
    # Measures hardly ever repeat, and only the keys lie in an order that lets a reader skip.
    repeating = [field.name for field in schema if not pyarrow.types.is_floating(field.type)]
    keys = [field.name for field in schema if pyarrow.types.is_integer(field.type)]
    encoding = {"use_dictionary": repeating, "write_statistics": keys, "compression": "zstd"}
    with pyarrow.parquet.ParquetWriter(path, schema, write_batch_size=1 << 14, **encoding) as file:
        for group in groups:
            file.write_table(group)


def _row_groups(batches: Iterable[Any], schema: Any) -> Iterator[Any]:
    """The same rows in tables of `_ROW_GROUP` rows. The last may have fewer, and none is empty."""
    waiting, n_rows = [], 0
    for batch in batches:
        waiting.append(batch)
        n_rows += len(batch)
        while n_rows >= _ROW_GROUP:
            table = pyarrow.Table.from_batches(waiting, schema)
            yield table.slice(0, _ROW_GROUP)
            waiting, n_rows = table.slice(_ROW_GROUP).to_batches(), n_rows - _ROW_GROUP
    if n_rows:
        yield pyarrow.Table.from_batches(waiting, schema)
