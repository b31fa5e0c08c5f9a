"""A run's rows as Parquet, CSV, JSON Lines or a pandas frame."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from attnflow.db.read.frames import Frame
from attnflow.errors import SettingsError
from attnflow.figures.tables import json_lines, write_csv
from attnflow.version import VERSION

_ROW_GROUP = 250_000


def write_view(frame: Frame, path: Path, form: str, *, raw: bool) -> None:
    if option := frame.missing_option:
        raise SettingsError(
            f"The run {frame.run.name} has no {frame.view}; that takes a run with {option}."
        )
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


def to_pandas(frame: Frame) -> Any:
    table = pyarrow.Table.from_batches(_batches(frame), _schema(frame)).to_pandas()
    table.attrs["attnflow"] = _provenance(frame)
    return table


def _write_parquet(frame: Frame, path: Path) -> None:
    schema, group = _schema(frame), []
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for batch in _batches(frame):
            group.append(batch)
            if sum(map(len, group)) >= _ROW_GROUP:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
        writer.write_table(pyarrow.Table.from_batches(group, schema))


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
    return (pyarrow.record_batch(columns, schema=schema) for columns in frame.chunks())
