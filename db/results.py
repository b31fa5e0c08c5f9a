"""Writing a batch's results. The local runner and the cluster's workers both use this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, bindparam, delete, update

from attnflow.core.batches import Explained, HeadResults
from attnflow.db.columns import Block, Encoded
from attnflow.db.database import Database, Encoder, encode_blocks
from attnflow.db.schema import tables

# The field of `HeadResults` that holds each table's rows.
_BLOCKS = {
    tables.heads: "profiles",
    tables.edges: "edges",
    tables.scores: "scores",
    tables.span_edges: "span_edges",
    tables.span_scores: "span_scores",
}


class ResultRows(NamedTuple):
    """Some heads' results, ready to insert."""

    encoded: list[Encoded]
    answer_scores: list[dict[str, Any]]
    failures: dict[int, str]


def result_blocks(run_id: int, heads: Iterable[HeadResults]) -> dict[Table, list[Block]]:
    blocks: dict[Table, list[Block]] = {table: [] for table in _BLOCKS}
    for results in heads:
        key = {"run_id": run_id, "head": results.head}
        for table, name in _BLOCKS.items():
            blocks[table] += [key | block for block in getattr(results, name)]
    return blocks


def encode_results(encoder: Encoder, run_id: int, heads: Sequence[HeadResults]) -> ResultRows:
    """Do the work of storing that needs no transaction, so that no lock is held meanwhile."""
    rows = ResultRows([], [], {})
    for table, blocks in result_blocks(run_id, heads).items():
        rows.encoded.extend(encode_blocks(encoder, table, blocks))
    for results in heads:
        key = {"run_id": run_id, "head": results.head}
        rows.answer_scores.extend(key | row for row in results.answer_scores)
        rows.failures.update(results.failures | rows.failures)  # The first error stays.
    return rows


def write_results(
    database: Database, connection: Connection, run_id: int, parts: Sequence[ResultRows]
) -> None:
    """Store some heads' flows for a locked batch. Views hide them until the batch is finished."""
    database.insert_encoded(connection, (each for part in parts for each in part.encoded))
    for part in parts:
        mark_failures(connection, run_id, part.failures)
        database.insert(connection, tables.answer_scores, part.answer_scores)


def write_explained(
    database: Database, connection: Connection, run_id: int, explained: Explained
) -> None:
    """Store what the model predicted for a locked batch, replacing any earlier attempt's."""
    rows = [{"index": index, **each._asdict()} for index, each in explained.predictions.items()]
    _update_sentences(connection, run_id, rows)
    if chances := [
        {"index": index, "number": step, "probability": float(chance)}
        for index, each in explained.probabilities.items()
        for step, chance in enumerate(each)
    ]:
        key = {"run_id": run_id, "sentence": bindparam("index"), "step": bindparam("number")}
        connection.execute(update(tables.answer_tokens).filter_by(**key), chances)
    if scored := {row["sentence"] for row in explained.answer_scores}:
        table = tables.answer_scores
        connection.execute(
            delete(table).filter_by(run_id=run_id).where(table.c.sentence.in_(scored))
        )
        database.insert(
            connection, table, [{"run_id": run_id} | r for r in explained.answer_scores]
        )


def mark_failures(connection: Connection, run_id: int, reasons: Mapping[int, str]) -> None:
    """Record errors, so that these sentences fail when their batch finishes. The first stays."""
    rows = [{"index": index, "error": reason} for index, reason in reasons.items()]
    _update_sentences(connection, run_id, rows, tables.sentences.c.error.is_(None))


def _update_sentences(connection: Connection, run_id: int, rows: list[Any], *only: Any) -> None:
    if rows:
        these = update(tables.sentences).filter_by(run_id=run_id, sentence=bindparam("index"))
        connection.execute(these.where(*only), rows)
