"""A run's rows as Parquet, CSV, JSON Lines or a pandas frame."""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow

from attnflow.api import parquet
from attnflow.db.arrow import arrow_schema
from attnflow.db.read.frames import Frame
from attnflow.db.read.needs import missing_option
from attnflow.db.read.status import Status
from attnflow.errors import SettingsError
from attnflow.figures.terminal.status import truncation
from attnflow.figures.terminal.tables import json_lines, write_csv
from attnflow.helpers.checks import several_of
from attnflow.helpers.text import count
from attnflow.version import VERSION

log = logging.getLogger(__name__)

_PARTITIONS = ("head", "level", "layer", "method")
_STATUS_FIELDS = ("state", "total", "done", "failed", "pending")


def write_view(frame: Frame, path: Path, form: str, *, raw: bool) -> None:
    _require_rows(frame)
    if form == "parquet":
        parquet.write_file(_batches(frame), _schema(frame), path)
        return
    # Without a byte order mark, Excel reads a CSV as Windows-1252.
    encoding = "utf-8-sig" if form == "csv" and not raw else "utf-8"
    with path.open("w", encoding=encoding, newline="") as out:
        if form == "csv":
            write_csv(out, list(frame.types), frame.rows(), raw=raw)
        else:
            out.writelines(f"{line}\n" for line in json_lines(list(frame.types), frame.rows()))


def write_folder(frame: Frame, folder: Path, partition_by: str | Iterable[str] | None) -> None:
    """Parquet files, in a subfolder such as `head=0/` for each value of those columns."""
    _require_rows(frame)
    possible = [name for name in _PARTITIONS if name in frame.types]
    names = possible[:1]
    if partition_by is not None:
        names = list(several_of("partition_by", partition_by, possible))
    folder.mkdir()
    while True:
        try:
            return parquet.write_partitions(_batches(frame), _schema(frame), folder, names)
        except parquet.NullPartitionError as error:
            names.remove(error.column)
            log.warning(
                "Some rows of %s have no %s, and pandas cannot read a subfolder for NULL. That "
                "column stays inside the files instead.",
                *(frame.view, error.column),
            )


def to_pandas(frame: Frame) -> Any:
    table = pyarrow.Table.from_batches(_batches(frame), _schema(frame)).to_pandas()
    table.attrs["attnflow"] = _provenance(frame)
    return table


def tell_what_is_missing(status: Status) -> None:
    """Say which of the run's sentences had no results, or only part, when an export began."""
    if status.truncated:
        log.warning("The run %s has %s.", status.run, truncation(status))
    if status.unfinished_search:
        log.warning("The run %s: %s", status.run, status.unfinished_search)
    if status.state != "done":
        log.warning(
            "The run %s is not finished: of its %s, %s done, %s failed and %s pending%s. Only "
            "those that are done have results; export it again once it has finished.",
            status.run,
            count(status.total, "sentence"),
            *(f"{number:,}" for number in (status.done, status.failed, status.pending)),
            ", with more still to be read" if status.state == "reading" else "",
        )
    elif status.failed:
        log.info(
            "%s of the %s of %s failed, with no results; the view `sentences` gives the reasons.",
            f"{status.failed:,}",
            count(status.total, "sentence"),
            status.run,
        )


def _require_rows(frame: Frame) -> None:
    if option := missing_option(frame.run.network, frame.view):
        raise SettingsError(
            f"The run {frame.run.name} has no {frame.view}; that takes a run with {option}."
        )


def _provenance(frame: Frame) -> dict[str, Any]:
    what: dict[str, Any] = {"run": frame.run.name, "view": frame.view}
    what |= {"heads": frame.heads, "levels": frame.levels}
    what["status"] = {name: getattr(frame.status, name) for name in _STATUS_FIELDS}
    what["truncated"] = frame.status.truncated
    what["provenance"] = json.loads(frame.provenance.to_json())
    return what | {"settings": frame.run.settings.to_dict(), "exported_by": VERSION}


def _schema(frame: Frame) -> Any:
    return arrow_schema(frame.types).with_metadata({"attnflow": json.dumps(_provenance(frame))})


def _batches(frame: Frame) -> Iterator[Any]:
    metadata = _schema(frame).metadata
    for table in frame.tables():
        yield from table.replace_schema_metadata(metadata).to_batches()
