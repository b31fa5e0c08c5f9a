"""Copying one run into a SQLite file of its own."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from sqlalchemy import Connection, Select, Table, select, update

from attnflow.core.results import Results
from attnflow.db.columns import Row, Series, among
from attnflow.db.database import Database
from attnflow.db.files import location
from attnflow.db.files.checking import check_files_of
from attnflow.db.files.folder import Folder
from attnflow.db.measures import split_by_memory
from attnflow.db.read.deletion import unless_deleted
from attnflow.db.read.status import Status, read_status
from attnflow.db.results import table_holding
from attnflow.db.runs import RunSpec, all_runs, change_run, read_run
from attnflow.db.schema import tables
from attnflow.db.stores import Store, store_of
from attnflow.db.summaries import update_summaries
from attnflow.helpers.atomic import Place, creating

_ROWS_AT_ONCE = 500
_MAY_BE_HUGE = (
    tables.edges,
    tables.scores,
    tables.answer_scores,
    tables.span_edges,
    tables.patches,
    tables.exact_heads,
    tables.images,
    tables.cell_scores,
)
# The copy has no cluster, and no sums yet. An unfinished run goes on there with `attnflow run`.
_AT_REST = {"on_cluster": False, "admitted": False, "summed": None, "solved_in": None}


def extract_run(database: Database, run: RunSpec, path: Place, files: Path | None) -> Status:
    """Copy the run as it is at one moment, and return its status at that moment.

    The copy keeps its results in the folder `files`, if that is given.
    """
    if files:
        Folder(files, "").check_unused()
    with ExitStack() as on_failure:
        with creating(path) as draft, unless_deleted(database, run), Database(draft) as copy:
            folder = Folder(files, copy.create().uuid) if files else None
            if folder:
                on_failure.callback(_discard, folder, folder.path.exists())
            status = _copy_run(database, run, copy, folder, Path(path).resolve())
        on_failure.pop_all()
    return status


def _copy_run(
    database: Database, run: RunSpec, copy: Database, folder: Folder | None, home: Path
) -> Status:
    """The copy will be moved to `home`."""
    if run.in_files:  # A copy of a damaged file would have a checksum of its own.
        check_files_of(database, run.id, thoroughly=True)
    with database.read(snapshot=True) as reader:
        status = read_status(reader, run.id)
        by_rows = not (folder or run.in_files)
        with copy.create().write() as writer:
            if folder:
                location.choose(copy, writer, folder, home)
            for table, statement in _selections(run.id, with_results=by_rows):
                for rows in _read(reader, table, statement):
                    copy.insert(writer, table, rows)
            # While it counts as being read, no sentences are filed before enough of them wait.
            writer.execute(
                update(tables.runs).values(
                    in_files=bool(folder) or None, finished_at=None, reading=True
                )
            )
        (copied,) = copy.transact(all_runs, write=False)
        if not by_rows:
            _copy_results(store_of(database, run), reader, copy, copied)
        row = read_run(reader, run.id)
    copy.transact(lambda writer: change_run(writer, run.id, reading=row.reading))
    update_summaries(copy, copied, always=True)
    if row.finished_at is not None:
        copy.transact(lambda writer: change_run(writer, run.id, finished_at=row.finished_at))
    copy.close()
    with copy.own_errors(), copy.backend.engine.connect() as connection:
        # One file, readable anywhere.
        connection.exec_driver_sql("PRAGMA journal_mode = DELETE")
    return status


def _discard(folder: Folder, was_there: bool) -> None:
    """It was new or empty. So if it has the copy's own mark, all that it holds is the copy's."""
    if folder.is_there():
        shutil.rmtree(folder.path, ignore_errors=True)
        if was_there:
            folder.path.mkdir(exist_ok=True)


def _copy_results(source: Store, reader: Connection, copy: Database, run: RunSpec) -> None:
    """From one kind of store to another. Each group of sentences stands in for a batch, with a
    negative number that no real one has.
    """
    sentences, target = tables.sentences, store_of(copy, run)
    done = select(*sentences.c["sentence", "n_tokens"]).filter_by(run_id=run.id, state="done")
    sizes = reader.execute(done.order_by(sentences.c.sentence)).all()
    for number, group in enumerate(
        split_by_memory(run, sizes, edges=run.settings.store == "edges")
    ):
        found = source.read(reader, group, tables.SERIES).tables
        encoded = target.encode(_aligned({name: table for name, table in found.items() if table}))
        with copy.write() as writer:
            if run.in_files:
                writer.execute(update(sentences).where(among(group)).values(solved_in=-1 - number))
            target.write(writer, [encoded])
        if run.in_files:
            update_summaries(copy, run)


def _aligned(found: dict[str, pyarrow.Table]) -> Results:
    """The tables that a database stores side by side must have the same rows, in the same order.
    A series that a store left out, since it was empty, gets its row back.
    """
    beside = defaultdict(list)
    for name in found:
        beside[table_holding(name)].append(name)
    for stored, names in beside.items():
        keys = [key.name for key in stored.primary_key if key.name != "run_id"]
        rows = {
            name: [*zip(*found[name].select(keys).to_pydict().values(), strict=True)]
            for name in names
        }
        every = sorted({row for each in rows.values() for row in each})
        for name in names:
            places = {row: n for n, row in enumerate(rows[name])}
            values = (
                found[name].drop_columns(keys).take(pyarrow.array(map(places.get, every), "int64"))
            )
            columns = [*zip(*every, strict=True), *values.columns]
            found[name] = pyarrow.table(columns, [*keys, *values.column_names])
    return Results(found)


def _selections(run_id: int, *, with_results: bool) -> Iterator[tuple[Table, Select[Any]]]:
    yield tables.runs, select(tables.runs).where(tables.runs.c.id == run_id)
    sentences = tables.sentences
    results = tables.RESULTS if with_results else ()
    for table in (tables.batches, *tables.TEXTS, *results, *tables.EXPERIMENTS):
        statement = select(table).where(table.c.run_id == run_id).order_by(*table.primary_key)
        if table in tables.RESULTS:
            same = (sentences.c.run_id == table.c.run_id) & (
                sentences.c.sentence == table.c.sentence
            )
            statement = statement.join(sentences, same).where(sentences.c.state == "done")
        yield table, statement


def _read(connection: Connection, table: Table, statement: Select[Any]) -> Iterator[list[Row]]:
    at_once = 12 if table in _MAY_BE_HUGE else _ROWS_AT_ONCE
    result = connection.execute(statement, execution_options={"yield_per": at_once})
    for rows in result.partitions():
        yield [
            {
                column.name: _series(value)
                if isinstance(column.type, Series)
                else _AT_REST.get(column.name, value)
                for column, value in zip(table.c, row, strict=True)
            }
            for row in rows
        ]


def _series(value: Any) -> Any:
    if isinstance(value, str):
        return np.array(json.loads(value), np.float32).T
    return None if value is None else np.array(value, np.float32)
