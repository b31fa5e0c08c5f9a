"""A run's rows as Parquet, CSV, JSON Lines or a pandas frame."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from attnflow.db import arrays
from attnflow.db.read.frames import Frame
from attnflow.errors import SettingsError
from attnflow.figures.tables import json_lines, write_csv
from attnflow.helpers.checks import several_of
from attnflow.version import VERSION

_ROW_GROUP = 250_000
_PARTITIONS = ("head", "level", "layer", "method")


def write_view(frame: Frame, path: Path, form: str, *, raw: bool) -> None:
    _require_rows(frame)
    if form == "parquet":
        _write_parquet(frame, path)
        return
    # Without the mark, Excel reads a CSV as Windows-1252.
    encoding = "utf-8-sig" if form == "csv" and not raw else "utf-8"
    with path.open("w", encoding=encoding, newline="") as out:
        if form == "csv":
            write_csv(out, list(frame.types), frame.rows(), raw=raw)
        else:
            out.writelines(f"{line}\n" for line in json_lines(list(frame.types), frame.rows()))


def write_folder(frame: Frame, folder: Path, partition_by: str | Iterable[str] | None) -> None:
    """Parquet files, in a subfolder such as `head=0/` for each value of those columns."""
    import pyarrow.dataset

    _require_rows(frame)
    possible = [name for name in _PARTITIONS if name in frame.types]
    names = (
        possible[:1] if partition_by is None else several_of("partition_by", partition_by, possible)
    )
    folder.mkdir()
    pyarrow.dataset.write_dataset(
        _batches(frame),
        folder,
        schema=(schema := _schema(frame)),
        format=(form := pyarrow.dataset.ParquetFileFormat()),
        file_options=form.make_write_options(**_encoding(frame)),
        partitioning=pyarrow.dataset.partitioning(
            pyarrow.schema([schema.field(name) for name in names]), flavor="hive"
        ),
        max_partitions=1 << 16,
        max_rows_per_file=40 * _ROW_GROUP,
        max_rows_per_group=_ROW_GROUP,
    )


def to_pandas(frame: Frame) -> Any:
    table = pyarrow.Table.from_batches(_batches(frame), _schema(frame)).to_pandas()
    table.attrs["attnflow"] = _provenance(frame)
    return table


def _write_parquet(frame: Frame, path: Path) -> None:
    schema, group = _schema(frame), []
    with pyarrow.parquet.ParquetWriter(path, schema, **_encoding(frame)) as writer:
        for batch in _batches(frame):
            group.append(batch)
            if sum(map(len, group)) >= _ROW_GROUP:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
        writer.write_table(pyarrow.Table.from_batches(group, schema))


def _require_rows(frame: Frame) -> None:
    if option := frame.missing_option:
        raise SettingsError(
            f"The run {frame.run.name} has no {frame.view}; that takes a run with {option}."
        )


def _encoding(frame: Frame) -> dict[str, Any]:
    """Measures hardly ever repeat, and only the keys lie in an order that lets a reader skip."""
    repeating = [name for name, kind in frame.types.items() if kind is not float]
    keys = [name for name, kind in frame.types.items() if kind is int]
    how = {"compression": "zstd", "write_batch_size": 1 << 14}
    return how | {"use_dictionary": repeating, "write_statistics": keys}


def _provenance(frame: Frame) -> dict[str, Any]:
    what = {"run": frame.run.name, "view": frame.view, "heads": frame.heads, "levels": frame.levels}
    return what | {"settings": frame.run.settings.to_dict(), "exported_by": VERSION}


def _schema(frame: Frame) -> Any:
    types = {
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        bool: pyarrow.bool_(),
        str: pyarrow.string(),
        datetime: pyarrow.timestamp("us", "UTC"),
    }
    columns = [(name, types[kind]) for name, kind in frame.types.items()]
    return pyarrow.schema(columns, {"attnflow": json.dumps(_provenance(frame))})


def _batches(frame: Frame) -> Iterator[Any]:
    schema = _schema(frame)
    if frame.view in arrays.VIEWS:
        return (_from_arrays(frame, stretch, schema) for stretch in frame.stretches())
    return (pyarrow.record_batch(columns, schema=schema) for columns in frame.chunks())


def _from_arrays(frame: Frame, stretch: arrays.Stretch, schema: Any) -> Any:
    rows = getattr(stretch, frame.view)()
    for name, wanted in {"head": frame.heads, "level": frame.levels, "layer": frame.levels}.items():
        if wanted is not None and name in frame.types:
            rows = arrays.chosen(rows, np.isin(rows[name], wanted))
    rows["sentence"] = stretch.sentences[rows["owner"]]

    def column(field: Any) -> Any:
        if field.name == "run":
            return pyarrow.repeat(frame.run.name, len(rows["owner"]))
        if field.name in rows:
            return pyarrow.array(rows[field.name], from_pandas=True).cast(field.type)
        if "word_row" in rows:
            return stretch.words[field.name].take(rows["word_row"])
        return stretch.tokens[field.name].take(rows["token_row"])

    return pyarrow.record_batch([*map(column, schema)], schema=schema)
