"""Writing a batch's results. The local runner and the cluster's workers both use this."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, delete, update

from attnflow.core.batches import Explained, HeadResults
from attnflow.db.database import Database
from attnflow.db.schema import tables


def write_results(
    database: Database, connection: Connection, run_id: int, heads: Iterable[HeadResults]
) -> None:
    """Store some heads' flows for a locked batch. Views hide them until the batch is finished."""
    profiles, edges, scores, answer_scores = [], [], [], []
    for results in heads:
        key = {"run_id": run_id, "head": results.head}
        profiles += [key | block for block in results.profiles]
        edges += [key | block for block in results.edges]
        scores += [key | block for block in results.scores]
        answer_scores += [key | row for row in results.answer_scores]
        mark_failures(connection, run_id, results.failures)
    database.insert_blocks(connection, tables.heads, profiles)
    database.insert_blocks(connection, tables.edges, edges)
    database.insert_blocks(connection, tables.scores, scores)
    database.insert(connection, tables.answer_scores, answer_scores)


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
