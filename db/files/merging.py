"""Merging a run's small Parquet files, just before it ends.

Each filing writes a file for every view, however few rows that has, and each append ends with a
filing. As in filing, what decides between two workers is the transaction that swaps the records.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile
from sqlalchemy import Connection, Row, delete, func, select

from attnflow.db.database import SUMMING_LOCKS, Database
from attnflow.db.files.folder import Folder, Written
from attnflow.db.files.parquet import ROW_GROUP, open_writer, record_file
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import files
from attnflow.errors import FilesError

log = logging.getLogger(__name__)

_SMALL_BYTES, _MERGED_BYTES = 2 << 20, 16 << 20
# A reader of one sentence decodes a whole row group, so they are joined only up to this size.
_JOINED_ROWS = 1 << 16


def merge_small_files(database: Database, folder: Folder, run: RunSpec) -> None:
    small = select(files).filter_by(run_id=run.id).where(files.c.n_bytes < _SMALL_BYTES)
    ordered = small.order_by(files.c.holds, files.c.first)
    rows = database.transact(lambda connection: connection.execute(ordered).all(), write=False)
    for group in _groups(rows):
        if len(group) > 1:
            _merge(database, folder, run, group)


def _groups(rows: Sequence[Row[Any]]) -> Iterator[list[Row[Any]]]:
    for _, of_view in groupby(rows, lambda row: row.holds):
        group: list[Row[Any]] = []
        for row in of_view:
            if row.n_bytes + sum(each.n_bytes for each in group) > _MERGED_BYTES:
                yield group
                group = []
            group.append(row)
        yield group


def _merge(database: Database, folder: Folder, run: RunSpec, group: Sequence[Row[Any]]) -> None:
    paths = [row.path for row in group]
    these = files.c.path.in_(paths)

    def are_recorded(connection: Connection) -> bool:
        return connection.scalar(select(func.count()).where(these)) == len(paths)

    try:
        draft = _write(folder, run, group)
    except FilesError as error:
        if database.transact(are_recorded, write=False):  # Or else another worker was first.
            log.warning("Small files of the run %s stay unmerged: %s", run.name, error)
        return

    def commit(connection: Connection) -> list[str]:
        """Returns the paths that are no longer needed."""
        database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=True)
        if not are_recorded(connection):
            return [draft.path]
        connection.execute(delete(files).where(these))
        last = max(row.last for row in group)
        record_file(folder, connection, run, group[0].holds, draft, group[0].first, last)
        return paths

    folder.remove(database.transact(commit))


def _write(folder: Folder, run: RunSpec, group: Sequence[Row[Any]]) -> Written:
    """`Folder.read` compares the checksums, so no damage is copied into a file that seems whole."""
    written = (Written(*(getattr(row, name) for name in Written._fields)) for row in group)
    sources = [ParquetFile(pyarrow.BufferReader(folder.read(each))) for each in written]
    with folder.incoming(run.id, "draft") as path:
        with open_writer(path, sources[0].schema_arrow.remove_metadata(), run) as writer:
            for table in _row_groups(sources, by_level=group[0].holds == "token_flows"):
                writer.write_table(table, ROW_GROUP)
        return folder.make_durable(path)


def _row_groups(sources: Sequence[ParquetFile], *, by_level: bool) -> Iterator[pyarrow.Table]:
    """With `by_level`, each row group has one level, and is joined only to others of that level."""
    waiting: dict[int | None, list[pyarrow.Table]] = {}
    for source in sources:
        for table in map(source.read_row_group, range(source.num_row_groups)):
            level = table["level"][0].as_py() if by_level else None
            waiting.setdefault(level, []).append(table)
            if sum(map(len, waiting[level])) >= _JOINED_ROWS:
                yield pyarrow.concat_tables(waiting.pop(level))
    yield from map(pyarrow.concat_tables, waiting.values())
