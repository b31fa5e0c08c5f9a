"""The views over `Results` in memory. DuckDB runs the same definitions that the databases have."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow
from sqlalchemy import Connection, Table

from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import NETWORKS, Flat, Results
from attnflow.db.arrow import arrow_schema, read_table
from attnflow.db.columns import Series
from attnflow.db.database import Database
from attnflow.db.results import read_results
from attnflow.db.runs import RunSpec
from attnflow.db.schema import tables, views

RUN_ID = 0
_CONSTANTS = {"id": RUN_ID, "run_id": RUN_ID, "state": "done"}


def names_in(view: str) -> set[str]:
    """The words of a view's SQL here. Among them are the tables and columns that it reads."""
    return set(re.findall(r"\w+", views.view(view, "duckdb").query))


@cache
def _duckdb() -> duckdb.DuckDBPyConnection:
    """It holds no data. Each query has a connection of its own to it, and touches no file."""
    return duckdb.connect(config={"enable_external_access": False, "temp_directory": ""})


class MemoryStore:
    """The results of some finished sentences of one `run`, and their rows of `tables.TEXTS`.

    A table, series or column that is left out counts as empty.
    """

    def __init__(
        self, run: str, spec: NetworkSpec, results: Results, texts: Mapping[Table, pyarrow.Table]
    ) -> None:
        about = {"name": run, "direction": spec.settings.direction, "n_heads": spec.n_heads}
        about["settings"] = json.dumps(spec.settings.to_dict())
        self._results = results.tables
        self._texts = {tables.runs: pyarrow.Table.from_pylist([about]), **texts}

    def select(self, view: str, columns: str = "*", rest: str = "") -> pyarrow.Table:
        """Run `SELECT columns FROM view rest`."""
        names = names_in(view)
        with _duckdb().cursor() as connection:
            connection.execute("SET integer_division = true")  # As in the databases.
            for name in names & tables.SERIES.keys():
                connection.register(name, self._records(name))
            for name in names & tables.metadata.tables.keys():
                table = tables.metadata.tables[name]
                connection.register(name, _completed(table, self._rows(table, names)))
            source = views.view(view, "duckdb").query
            return connection.sql(f"SELECT {columns} FROM ({source}) {rest}").to_arrow_table()

    def rows(self, view: str, columns: str) -> list[dict[str, Any]]:
        """All of a view's rows, in order. There are none if a series that it reads was left out."""
        if not names_in(view) & tables.SERIES.keys() <= self._results.keys():
            return []
        return list(self.select(view, columns, f"ORDER BY {views.view(view).key}").to_pylist())

    def _rows(self, table: Table, names: Iterable[str]) -> pyarrow.Table | None:
        """What the view needs of a table, apart from any series."""
        if table is tables.heads:
            return self._results.get(NETWORKS)
        for name in self._results.keys() & names:
            if tables.SERIES[name].table is table:
                return self._results[name]
        return self._texts.get(table)

    def _records(self, name: str) -> pyarrow.Table:
        """A series as a table of its own: the keys, each record's number `n`, and its fields."""
        column = tables.SERIES[name]
        if name not in self._results:
            keys = {key.name: key.type.python_type for key in column.table.primary_key}
            fields = dict.fromkeys(column.info["fields"], float)
            return arrow_schema(keys | {"n": int} | fields).empty_table()
        flat = Flat.of(table := self._results[name])
        rows = flat.rows
        records = table.drop_columns("series").take(rows)
        records = records.append_column("n", [np.arange(len(rows)) - flat.starts[rows]])
        for field, values in flat.columns.items():
            records = records.append_column(field, pyarrow.array(values, from_pandas=True))
        return records


def read_into_memory(
    database: Database,
    connection: Connection,
    run: RunSpec,
    sentences: Sequence[int],
    view: str,
    heads: Sequence[int] | None = None,
    levels: int | None = None,
) -> MemoryStore:
    """All that one view needs of some finished sentences, for some heads and lowest levels."""
    names, asked = names_in(view), (database, connection, run.id, sentences)
    texts = {
        table: read_table(*asked, table, sorted(names & {*table.c.keys()} - _CONSTANTS.keys()))
        for table in tables.TEXTS
        if table.name in names
    }
    results = read_results(*asked, names & tables.SERIES.keys(), heads, levels)
    return MemoryStore(run.name, run.network, results, texts)


def _completed(table: Table, given: pyarrow.Table | None) -> pyarrow.Table:
    """With all the table's columns but its series, in their types."""
    plain = (column for column in table.c if not isinstance(column.type, Series))
    schema = arrow_schema({column.name: column.type.python_type for column in plain})
    if not given:
        return schema.empty_table()
    columns = [
        given[field.name].cast(field.type)
        if field.name in given.column_names
        else pyarrow.repeat(pyarrow.scalar(_CONSTANTS.get(field.name), field.type), len(given))
        for field in schema
    ]
    return pyarrow.table(columns, schema=schema)
