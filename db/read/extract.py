"""Copying one run into a SQLite file of its own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Connection, Select, Table, select

from attnflow.db.columns import Row, Series
from attnflow.db.database import Database
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import all_runs
from attnflow.db.schema import tables
from attnflow.db.summaries import update_summaries

_ROWS_AT_ONCE = 500
_MAY_BE_HUGE = (
    tables.edges,
    tables.scores,
    tables.answer_scores,
    tables.span_edges,
    tables.patches,
    tables.exact_heads,
)
# The copy has no cluster, and no sums yet. An unfinished run goes on there with `attnflow run`.
_AT_REST = {"on_cluster": False, "admitted": False, "summed": None}


def extract_run(database: Database, run_id: int, path: Path) -> Status:
    """Copy the run as it is at one moment, and return its status at that moment."""
    with Database(path) as copy:
        with copy.create().write() as writer, database.read(snapshot=True) as reader:
            status = read_status(reader, run_id)
            for table, statement in _selections(run_id):
                for rows in _read(reader, table, statement):
                    copy.insert(writer, table, rows)
        update_summaries(copy, copy.transact(all_runs, write=False)[0], always=True)
        copy.close()
        with copy.own_errors(), copy.backend.engine.connect() as connection:
            # One file, readable anywhere.
            connection.exec_driver_sql("PRAGMA journal_mode = DELETE")
    return status


def _selections(run_id: int) -> Iterator[tuple[Table, Select[Any]]]:
    yield tables.runs, select(tables.runs).where(tables.runs.c.id == run_id)
    sentences = tables.sentences
    of_experiments = tables.knockouts, tables.patches, tables.exact_heads
    for table in (tables.batches, *tables.TEXTS, *tables.RESULTS, *of_experiments):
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
