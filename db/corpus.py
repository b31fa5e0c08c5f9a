"""A run's sentences and tokens, as the producer stores them."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from attnflow.db import tables
from attnflow.db.batches import add_batch
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, change_run, lock_run
from attnflow.records import Record, Tokenized

_PRODUCER_LOCKS = 1000


def stored_fingerprints(
    connection: Connection, run_id: int, start: int, stop: int
) -> Sequence[bytes]:
    sentences = tables.sentences
    chosen = (sentences.c.run_id == run_id) & sentences.c.sentence.between(start, stop - 1)
    return connection.scalars(
        select(sentences.c.fingerprint).where(chosen).order_by(sentences.c.sentence)
    ).all()


def stored_text(connection: Connection, run_id: int, index: int) -> str:
    sentences = tables.sentences
    this = (sentences.c.run_id == run_id) & (sentences.c.sentence == index)
    return str(connection.scalar(select(sentences.c.text).where(this)))


def lock_corpus(database: Database, connection: Connection, run_id: int) -> None:
    """Keep other producers off a run, without holding up the workers that count its progress."""
    database.backend.lock(connection, _PRODUCER_LOCKS + run_id, wait=True)


def add_sentences(
    database: Database,
    run: RunSpec,
    start: int,
    sentences: Sequence[tuple[Record, Tokenized]],
    groups: Sequence[Sequence[int]],
) -> bool:
    """Store sentences from index `start`, with a batch for each group of offsets into them.

    Returns false, and stores nothing, if the run does not end at `start` or takes no more.
    """
    tokens = [
        (run.id, index, position, *(span or (None, None)), None, special, token)
        for index, (_, pieces) in enumerate(sentences, start)
        for position, (token, span, special) in enumerate(
            zip(pieces.tokens, pieces.spans, pieces.encoding["special"].tolist(), strict=True)
        )
    ]
    with database.write() as connection:
        lock_corpus(database, connection, run.id)
        runs = tables.runs
        state = connection.execute(
            select(*runs.c["total", "reading"]).where(runs.c.id == run.id)
        ).first()
        if state is None or tuple(state) != (start, True):
            return False
        batch_ids: dict[int, int] = {}
        for group in groups:
            lengths = [len(sentences[offset][1].tokens) for offset in group]
            batch_ids |= dict.fromkeys(group, add_batch(connection, run, lengths))
        rows = [
            _sentence_row(run.id, start + offset, batch_ids.get(offset), *sentence)
            for offset, sentence in enumerate(sentences)
        ]
        database.insert(connection, tables.sentences, rows)
        database.insert(connection, tables.tokens, tokens)
        counts = lock_run(connection, run.id)
        change_run(
            connection,
            run.id,
            total=start + len(sentences),
            failed=counts.failed + len(sentences) - len(batch_ids),
            truncated=counts.truncated + sum(pieces.truncated for _, pieces in sentences),
            tokens_left=counts.tokens_left
            + sum(len(sentences[offset][1].tokens) for offset in batch_ids),
        )
    return True


def _sentence_row(
    run_id: int, index: int, batch_id: int | None, record: Record, pieces: Tokenized
) -> tuple[object, ...]:
    return (
        *(
            run_id,
            index,
            "failed" if pieces.error else "pending",
            len(pieces.tokens),
            pieces.truncated,
        ),
        *(batch_id, pieces.error, None, None, record.fingerprint, record.external_id),
        *(record.source, record.line, record.record, record.field),
        *(None if pieces.error else pieces.encoding.tobytes(), record.text, record.meta),
    )
