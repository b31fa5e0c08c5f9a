"""The one writer of results, for `run` and for the cluster."""

from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, update

from attnflow.core.records import HeadResults, Predictions
from attnflow.db.database import Database
from attnflow.db.queue import batches
from attnflow.db.schema import tables


def write_results(
    database: Database, connection: Connection, run_id: int, heads: Iterable[HeadResults]
) -> None:
    """Store heads of a locked batch. No view shows them until the batch is finished."""
    profiles, edges, scores = [], [], []
    for results in heads:
        head = results.head
        profiles += [(run_id, sentences, head, *rest) for sentences, *rest in results.profiles]
        edges += [
            (run_id, sentence, head, layer, series) for sentence, layer, series in results.edges
        ]
        scores += [(run_id, sentence, head, *score) for sentence, *score in results.scores]
        batches.mark_failures(connection, run_id, results.failures)
    database.insert_blocks(connection, tables.heads, profiles)
    database.insert(connection, tables.edges, edges)
    database.insert(connection, tables.scores, scores)


def write_predictions(connection: Connection, run_id: int, predictions: Predictions) -> None:
    if predictions:
        sentences = tables.sentences
        this = (sentences.c.run_id == run_id) & (sentences.c.sentence == bindparam("index"))
        rows = [
            {"index": index, "prediction": label, "probability": chance}
            for index, (label, chance) in predictions.items()
        ]
        connection.execute(update(sentences).where(this), rows)
