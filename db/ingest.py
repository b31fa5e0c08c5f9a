"""A run's sentences, tokens and words, as the producer stores them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from attnflow.core.records import Record, Tokenized
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.queue.answers import answer_rows
from attnflow.db.queue.batches import add_batch
from attnflow.db.runs import RunSpec, change_run, lock_run, read_run
from attnflow.db.schema import tables

_PRODUCER_LOCKS = 1000
_FROM_RECORD = [column.name for column in tables.sentences.c if hasattr(Record, column.name)]


class Part(NamedTuple):
    """A corpus that was given to a run, and where in the run it begins."""

    start: int
    first_record: int
    digest: str | None  # None for a stream.


def read_parts(connection: Connection, run_id: int) -> list[Part]:
    return [Part(*part) for part in json.loads(read_run(connection, run_id).parts)]


def reopen(database: Database, connection: Connection, run_id: int, part: Part, total: int) -> bool:
    """Let a run take more sentences. False if it has changed since it had `total`."""
    lock_corpus(database, connection, run_id)
    run = read_run(connection, run_id)
    if run.total != total or (run.reading and total > 0):
        return False
    change_run(
        connection, run_id, reading=True, parts=json.dumps([*read_parts(connection, run_id), part])
    )
    return True


def end_part(
    database: Database, connection: Connection, run_id: int, part: Part, stop: int
) -> int | None:
    """Note that a corpus is stored up to index `stop`. If the run should end there too, but goes
    on, returns its length.
    """
    lock_corpus(database, connection, run_id)
    parts, run = read_parts(connection, run_id), read_run(connection, run_id)
    if run.total != stop and not (part.digest and part in parts):
        return int(run.total)
    # The run is reading for its last part. An earlier corpus, given again, does not end that.
    if not parts or parts[-1] == part:
        change_run(connection, run_id, reading=False, parts=json.dumps(parts or [part]))
    return None


def count_records(connection: Connection, run_id: int, total: int) -> int:
    """One past the highest record, which is that of the last of the run's `total` sentences."""
    last = connection.scalar(_of_sentence(tables.sentences.c.record, run_id, total - 1))
    return 0 if last is None else int(last) + 1


def stored_fingerprints(
    connection: Connection, run_id: int, start: int, stop: int
) -> Sequence[bytes]:
    sentences = tables.sentences
    chosen = (sentences.c.run_id == run_id) & sentences.c.sentence.between(start, stop - 1)
    return connection.scalars(
        select(sentences.c.fingerprint).where(chosen).order_by(sentences.c.sentence)
    ).all()


def sample_origins(
    connection: Connection, run_id: int, total: int
) -> set[tuple[str | None, bytes]]:
    """The file and fingerprint of some thousands of the run's sentences, evenly spread."""
    sentences = tables.sentences
    spread = sentences.c.sentence.in_(range(0, total, 1 + total // 5000))
    chosen = select(sentences.c.source, sentences.c.fingerprint).where(
        sentences.c.run_id == run_id, spread, sentences.c.source.is_not(None)
    )
    return {(source, fingerprint) for source, fingerprint in connection.execute(chosen)}


def stored_text(connection: Connection, run_id: int, index: int) -> str:
    return str(connection.scalar(_of_sentence(tables.sentences.c.text, run_id, index)))


def lock_corpus(database: Database, connection: Connection, run_id: int) -> None:
    """Keep other producers off a run, without holding up the workers that count its progress."""
    database.backend.lock(connection, _PRODUCER_LOCKS + run_id, wait=True)


def add_sentences(
    database: Database,
    run: RunSpec,
    part: Part,
    start: int,
    sentences: Sequence[tuple[Record, Tokenized]],
    groups: Sequence[Sequence[int]],
) -> bool:
    """Store sentences from index `start`, with a batch for each group of offsets into them.

    Returns false, and stores nothing, if the run does not end at `start` or takes no more.
    """
    indexed = list(enumerate((pieces for _, pieces in sentences), start))
    tokens = [row for index, pieces in indexed for row in _token_rows(run.id, index, pieces)]
    words = [row for index, pieces in indexed for row in _word_rows(run.id, index, pieces)]
    steps = [
        row
        for index, pieces in indexed
        if (answer := pieces.answer)
        for row in answer_rows(run.id, index, answer, len(pieces.tokens) - len(answer.ids))
    ]
    with database.write() as connection:
        lock_corpus(database, connection, run.id)
        before = read_run(connection, run.id)
        if (before.total, before.reading) != (start, True):
            return False
        batch_ids: dict[int, int] = {}
        for group in groups:
            lengths = [len(sentences[offset][1].tokens) for offset in group]
            batch_ids |= dict.fromkeys(group, add_batch(connection, run, lengths))
        rows = [
            {"run_id": run.id, "sentence": start + offset, "batch_id": batch_ids.get(offset)}
            | _sentence_row(part, *sentence)
            for offset, sentence in enumerate(sentences)
        ]
        database.insert(connection, tables.sentences, rows)
        database.insert(connection, tables.tokens, tokens)
        database.insert(connection, tables.words, words)
        database.insert(connection, tables.answer_tokens, steps)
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


def _of_sentence(column: Any, run_id: int, index: int) -> Any:
    return select(column).filter_by(run_id=run_id, sentence=index)


def _sentence_row(part: Part, record: Record, pieces: Tokenized) -> dict[str, Any]:
    """A column with the name of one of the record's fields takes that."""
    return {name: getattr(record, name) for name in _FROM_RECORD} | {
        "record": part.first_record + record.record,
        "state": "failed" if pieces.error else "pending",
        "error": pieces.error,
        "n_tokens": len(pieces.tokens),
        "truncated": pieces.truncated,
        "encoding": None if pieces.error else pieces.encoding.tobytes(),
        "objective": pieces.objective.to_json(),
        "answer": pieces.answer.text if pieces.answer else record.answer,
    }


def _token_rows(run_id: int, index: int, pieces: Tokenized) -> Iterator[Row]:
    for position, is_special in enumerate(pieces.encoding["special"].tolist()):
        start, end = pieces.spans[position] or (None, None)
        yield {
            "run_id": run_id,
            "sentence": index,
            "position": position,
            "char_start": start,
            "char_end": end,
            "word_index": pieces.word_indices[position],
            "is_special": is_special,
            "token": pieces.tokens[position],
            "role": pieces.roles[position] if pieces.roles else None,
        }


def _word_rows(run_id: int, index: int, pieces: Tokenized) -> Iterator[Row]:
    counts = Counter(pieces.word_indices)
    roles = dict(zip(pieces.word_indices, pieces.roles, strict=False))
    for number, word in enumerate(pieces.words):
        yield {
            "run_id": run_id,
            "sentence": index,
            "word_index": number,
            "char_start": word.start,
            "char_end": word.end,
            "n_tokens": counts[number],
            "word": word.form,
            "tags": word.tags,
            "role": roles.get(number),
        }
