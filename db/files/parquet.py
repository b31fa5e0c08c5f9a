"""Writing one of a run's Parquet files, and giving it its place."""

import json
from pathlib import Path

import pyarrow
from pyarrow.parquet import ParquetWriter
from sqlalchemy import Connection, insert

from attnflow.db.files.folder import Folder, Written, name_of
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import files

ROW_GROUP = 1 << 21


def open_writer(path: Path, schema: pyarrow.Schema, run: RunSpec) -> ParquetWriter:
    """A dictionary makes integers no smaller than zstd does, in twice the time. Only the keys
    lie in an order that lets a reader skip.
    """
    measures = [field.name for field in schema if pyarrow.types.is_floating(field.type)]
    numbers = [field.name for field in schema if pyarrow.types.is_integer(field.type)]
    writer = ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in (*measures, *numbers)],
        use_byte_stream_split=measures,
        write_statistics=[name for name in ("run", "sentence", "level") if name in schema.names],
        write_page_index=True,
        write_batch_size=1 << 14,
        store_schema=False,
    )
    about = {"run": run.name, "settings": run.settings.to_dict()}
    writer.add_key_value_metadata({"attnflow": json.dumps(about)})
    return writer


def place_of(run: RunSpec, view: str, draft: Written, first: int) -> str:
    """The names of a view's files sort by their first sentences."""
    unique = Path(draft.path).stem.partition("-")[2]
    return f"{name_of(run)}/{view}/{run.id}-{first:010}-{unique}.parquet"


def record_file(
    folder: Folder,
    connection: Connection,
    run: RunSpec,
    view: str,
    draft: Written,
    first: int,
    last: int,
) -> None:
    """Move a draft of the sentences from `first` to `last` to its place, and record it there."""
    folder.move(draft, path := place_of(run, view, draft, first))
    about = {"run_id": run.id, "first": first, "last": last, "holds": view}
    connection.execute(insert(files), about | draft._asdict() | {"path": path})
