"""`Results` in a SQL database. `tables.SERIES` says which column holds each table's series."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from sqlalchemy import Column, Connection, Table, bindparam, delete, update

from attnflow.core.arrays import Floats
from attnflow.core.results import NETWORKS, Explained, Flat, Results
from attnflow.core.text.context import logarithms
from attnflow.db.arrow import arrow_schema
from attnflow.db.columns import Encoded, RowsByColumn, among
from attnflow.db.database import Database, Encoder, encode_blocks
from attnflow.db.schema import tables


class EncodedResults(NamedTuple):
    rows: Sequence[Any]  # In the store's own form.
    failures: dict[int, str]


def table_holding(name: str) -> Table:
    """The database's table for one of the tables of `Results`."""
    return tables.heads if name == NETWORKS else tables.SERIES[name].table


def encode_results(encoder: Encoder, run_id: int, results: Results) -> EncodedResults:
    """Do the work of storing that needs no transaction, so that no lock is held meanwhile."""
    by_table: dict[Table, dict[str, pyarrow.Table]] = defaultdict(dict)
    for name, table in results.tables.items():
        by_table[table_holding(name)][name] = table
    rows: list[Encoded] = []
    for stored, parts in by_table.items():
        rows += encode_blocks(encoder, stored, [*_blocks(run_id, parts)])
    return EncodedResults(rows, results.failures)


def write_results(
    database: Database, connection: Connection, run_id: int, parts: Sequence[EncodedResults]
) -> None:
    """Store some heads' flows for a locked batch. Views hide them until the batch is finished."""
    database.insert_encoded(connection, (each for part in parts for each in part.rows))
    for part in parts:
        mark_failures(connection, run_id, part.failures)


def read_results(
    database: Database,
    connection: Connection,
    run_id: int,
    sentences: Sequence[int],
    names: Iterable[str],
    heads: Sequence[int] | None = None,
    levels: int | None = None,
) -> Results:
    """The named tables, and `networks`. With `levels`, `token_flows` may lack higher levels."""
    chosen = f"h.run_id = {run_id} AND h.{among(sentences).text}"
    if heads is not None:
        chosen += f" AND h.head IN ({', '.join(map(str, heads))})"
    numbers = tables.heads.c["sentence", "head", "bottleneck_layer", "max_flow"]
    query = f"SELECT {', '.join(numbers.keys())} FROM attnflow_heads h WHERE {chosen}"
    networks = connection.exec_driver_sql(query).all()
    found = {NETWORKS: _as_table(numbers, [*zip(*networks, strict=True)])}
    for name in names:
        column = tables.SERIES[name]
        keys = [key for key in column.table.primary_key if key.name != "run_id"]
        fields = column.info["fields"]
        key_values, lengths, values = database.backend.read_series(
            connection,
            [f"h.{key.name}" for key in keys],
            f"h.{column.name}",
            len(fields),
            f"""FROM {column.table.name} h JOIN attnflow_sentences s USING (run_id, sentence)
            WHERE {chosen} AND s.{among(sentences).text} AND h.{column.name} IS NOT NULL""",
            f"{levels} * s.n_tokens" if levels and name == "token_flows" else None,
        )
        series = Flat(lengths, dict(zip(fields, values, strict=True))).as_lists()
        found[name] = _as_table(keys, key_values).append_column("series", series)
    return Results(found)


def write_predictions(connection: Connection, run_id: int, explained: Explained) -> None:
    """Store what the model found for a locked batch, but for its steps."""
    rows = [{"index": index, **each._asdict()} for index, each in explained.predictions.items()]
    _update_sentences(connection, run_id, rows)
    of_tokens, of_sentences = explained.probabilities.items(), explained.chances.items()
    rows = [
        {
            "index": index,
            "answer_probability": float(each.prod()),
            "answer_log_probability": float(logarithms(each).sum()),
        }
        for index, each in of_tokens
    ]
    _update_sentences(connection, run_id, rows)
    by_step = {index: {"probability": each} for index, each in of_tokens}
    _update_parts(connection, run_id, tables.answer_tokens.c.step, by_step)
    by_span = {index: each._asdict() for index, each in of_sentences}
    _update_parts(connection, run_id, tables.answer_spans.c.answer_span, by_span)


def _update_parts(
    connection: Connection,
    run_id: int,
    numbered: Column[int],
    by_sentence: Mapping[int, Mapping[str, Floats]],
) -> None:
    """Set columns of the rows that `numbered` counts within each sentence. NaN becomes NULL."""
    rows = [
        {"index": index, "number": number}
        | {name: None if np.isnan(x) else float(x) for name, x in zip(columns, values, strict=True)}
        for index, columns in by_sentence.items()
        for number, values in enumerate(zip(*columns.values(), strict=True))
    ]
    if rows:
        these = update(numbered.table).filter_by(run_id=run_id, sentence=bindparam("index"))
        connection.execute(these.where(numbered == bindparam("number")), rows)


def delete_steps(connection: Connection, run_id: int, steps: Results) -> None:
    """Delete what is stored of these sentences' steps."""
    for name, table in steps.tables.items():
        scored = among([*{*table["sentence"].to_pylist()}])
        connection.execute(delete(table_holding(name)).filter_by(run_id=run_id).where(scored))


def mark_failures(connection: Connection, run_id: int, reasons: Mapping[int, str]) -> None:
    """Record errors, so that these sentences fail when their batch finishes. The first stays."""
    rows = [{"index": index, "error": reason} for index, reason in reasons.items()]
    _update_sentences(connection, run_id, rows, tables.sentences.c.error.is_(None))


def _update_sentences(connection: Connection, run_id: int, rows: list[Any], *only: Any) -> None:
    if rows:
        these = update(tables.sentences).filter_by(run_id=run_id, sentence=bindparam("index"))
        connection.execute(these.where(*only), rows)


def _as_table(columns: Iterable[Any], values: Sequence[Sequence[Any]]) -> pyarrow.Table:
    schema = arrow_schema({column.name: column.type.python_type for column in columns})
    return pyarrow.table([*values], schema=schema) if values else schema.empty_table()


def _blocks(run_id: int, parts: Mapping[str, pyarrow.Table]) -> Iterator[RowsByColumn]:
    """The rows of one stored table, from the tables whose series it holds side by side.

    A backend takes them in stretches whose series are equally long, and whose method is the same.
    """
    plain = _plain_columns(parts.values())
    series = {tables.SERIES[name].name: Flat.of(x) for name, x in parts.items() if name != NETWORKS}
    alike = [flat.lengths for flat in series.values()]
    if "method" in plain:
        alike.append(plain["method"])
    for start, stop in _stretches(alike):
        block: dict[str, Any] = {name: values[start:stop] for name, values in plain.items()}
        if "method" in block:
            block["method"] = block["method"][0]
        for name, flat in series.items():  # An empty series is NULL.
            block[name] = flat.stacked(start, stop) if flat.lengths[start] else None
        if any(block[name] is not None for name in series):
            yield {"run_id": run_id} | block


def _plain_columns(parts: Iterable[pyarrow.Table]) -> dict[str, Any]:
    """All columns but the series, of tables that have the same rows."""
    columns: dict[str, Any] = {}
    for table in parts:
        for name in {*table.column_names} - {"series"}:
            values = table[name].to_numpy()
            assert np.array_equal(columns.get(name, values), values), "The tables' rows differ."
            columns[name] = values
    return columns


def _stretches(columns: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The ranges of rows in which none of these columns changes.

    >>> [*_stretches([np.array([1, 1, 1, 2]), np.array([5, 6, 6, 6])])]
    [(0, 1), (1, 3), (3, 4)]
    """
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return pairwise([0, *(1 + np.flatnonzero(changes)).tolist(), len(columns[0])])
