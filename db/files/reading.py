"""Some finished sentences' `Results` again, from their files or their parts."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow

from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.results import NETWORKS, Flat, Results
from attnflow.db.columns import among
from attnflow.db.database import Database
from attnflow.db.files.folder import Folder, despite_filing
from attnflow.db.files.parts import read_parts
from attnflow.db.files.query import query_files
from attnflow.db.files.rows import finished_rows
from attnflow.db.runs import NO_SENTENCE, RunSpec, Scope
from attnflow.db.schema.tables import SERIES


class _Source(NamedTuple):
    """Where the records of a series are."""

    view: str
    order: str  # The columns that put them in order.
    named: dict[str, str] = {}  # noqa: RUF012 (The view's column for a field of another name.)
    only: str = "TRUE"


_JOINT = {"head": str(MEAN_HEAD)}  # In these views, the view's own `v.head` is a real head.
_SOURCES = {
    "layers": _Source("layer_flows", "layer"),
    "layer_heads": _Source("layer_head_flows", "layer, v.head", _JOINT),
    "head_relevance": _Source("layer_head_flows", "layer, v.head", _JOINT, "relevance IS NOT NULL"),
    "span_head_scores": _Source("layer_head_scores", "layer, v.head, span", _JOINT),
    "token_flows": _Source("token_flows", "level, position"),
    "span_flows": _Source("span_flows", "level, span"),
    "token_edges": _Source(
        "edge_flows", "query, key", {"query": "query_position", "key": "key_position"}
    ),
    "span_edges": _Source(
        "span_edge_flows", "query, key", {"query": "query_span", "key": "key_span"}
    ),
    "token_scores": _Source("token_scores", "target, position", {"node": "position"}),
    "span_scores": _Source("span_scores", "target, span", {"node": "span"}),
    "token_steps": _Source("answer_scores", "step, position", {"node": "position"}),
    "word_steps": _Source(
        "answer_word_scores", "step, node", {"step": "answer_word_index", "node": "word_index"}
    ),
    "span_steps": _Source(
        "answer_span_scores", "step, node", {"step": "answer_span", "node": "span"}
    ),
    "cell_scores": _Source("image_scores", "cell", {"node": "cell"}),
    "cell_steps": _Source(
        "answer_image_scores", "step, node", {"step": "answer_word_index", "node": "cell"}
    ),
}


def read_results(
    database: Database,
    folder: Folder,
    run: RunSpec,
    sentences: Sequence[int],
    names: Collection[str],
    levels: int | None = None,
) -> Results:
    """The named tables, and `networks`. With `levels`, `token_flows` may lack higher levels."""

    def read_unfiled() -> tuple[Results, set[int]]:
        with database.read(snapshot=True) as connection:
            rows = finished_rows(connection, run.id, among(sentences))
            solved_in = {row.sentence: row.solved_in for row in rows}
            found = read_parts(folder, connection, run.id, solved_in, [NETWORKS, *names])
        return found, {*solved_in}

    def select(columns: str, view: str, rest: str) -> pyarrow.Table:
        # The range lets DuckDB skip row groups.
        these = f"sentence BETWEEN {min(filed)} AND {max(filed)} AND {among(filed).text}"
        statement = f"SELECT {columns} FROM {view} v WHERE {these} {rest}"
        with query_files(database, folder, statement, Scope(run, filed)) as reader:
            return reader.read_all()

    unfiled, known = despite_filing(read_unfiled)
    filed = [index for index in sentences if index not in known] or [NO_SENTENCE]
    numbers = "sentence, head, coalesce(bottleneck_layer, -1) AS bottleneck_layer, max_flow"
    found = {NETWORKS: select(numbers, "head_flows", "")}
    for name in names:
        source, column = _SOURCES[name], SERIES[name]
        keys = [key.name for key in column.table.primary_key if key.name != "run_id"]
        fields = column.info["fields"]
        listed = ", ".join(f"{source.named.get(each, each)} AS {each}" for each in (*keys, *fields))
        lowest = f"level < {levels}" if levels and name == "token_flows" else source.only
        order = ", ".join([*keys, source.order])
        records = select(listed, source.view, f"AND {lowest} ORDER BY {order}")
        found[name] = _as_series(records, keys, fields)
    for name, table in unfiled.tables.items():
        found[name] = _joined(table, found[name])
    return Results(found)


def _as_series(records: pyarrow.Table, keys: Sequence[str], fields: Sequence[str]) -> pyarrow.Table:
    """From a row for each record to one for each series. The records are in order."""
    begins = np.zeros(len(records), bool)
    begins[:1] = True
    for values in (records[key].to_numpy() for key in keys):
        begins[1:] |= values[1:] != values[:-1]
    starts = np.flatnonzero(begins)
    numbers = {name: records[name].to_numpy().astype(np.float32) for name in fields}
    series = Flat(np.diff(starts, append=len(records)), numbers).as_lists()
    return records.select(keys).take(starts).append_column("series", series)


def _joined(unfiled: pyarrow.Table, filed: pyarrow.Table) -> pyarrow.Table:
    return pyarrow.concat_tables([unfiled, filed.select(unfiled.column_names).cast(unfiled.schema)])
