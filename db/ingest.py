"""A run's sentences, tokens and words, as the producer stores them."""

import json
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, select

from attnflow.core.stages import Stage
from attnflow.core.text.records import Record, Tokenized
from attnflow.db.columns import Encoded
from attnflow.db.database import Database
from attnflow.db.images import image_rows
from attnflow.db.queue.answers import answer_rows, answer_span_rows
from attnflow.db.queue.batches import add_batch
from attnflow.db.runs import RunSpec, change_run, count_progress, lock_run, read_run
from attnflow.db.schema import tables
from attnflow.db.text_columns import sentence_columns, span_columns, token_columns, word_columns

_PRODUCER_LOCKS, _PART_LOCKS = 1000, 1 << 30
_PAGE_ROWS = 10_000


Ranges = tuple[tuple[int, int], ...]  # Each has a start, and a stop that is excluded.


@dataclass(frozen=True)
class Part:
    """One corpus of a run, with the index of its first sentence. Each --append adds a part."""

    start: int
    first_record: int
    digest: str | None  # None for a stream.
    # The working directory, if the corpus was named by relative paths.
    directory: str | None = field(default=None, compare=False)
    # The corpus's sentences that were left out because the run already had them.
    skipped: Ranges = field(default=(), compare=False)


class Booking(NamedTuple):
    """Where an appended part will end. Its indices are reserved until it is stored, so that
    several producers can fill a run at once.
    """

    stop: int
    next_record: int


Parts = dict[Part, Booking | None]


class StoredSentence(NamedTuple):
    """What --append compares of a sentence."""

    part: Part
    source: str | None
    fingerprint: bytes
    text: str


def read_parts(connection: Connection, run_id: int) -> Parts:
    """A part is stored as [start, first record, digest], then any booking and details."""
    parts: Parts = {}
    for row in json.loads(read_run(connection, run_id).parts):
        details = row.pop() if isinstance(row[-1], dict) else {}
        start, first_record, digest, *booking = row
        skipped = tuple(map(tuple, details.get("skipped", ())))
        part = Part(start, first_record, digest, details.get("directory"), skipped)
        parts[part] = Booking(*booking) if booking else None
    return parts


def book(
    database: Database,
    connection: Connection,
    run_id: int,
    part: Part,
    booking: Booking,
    seen: tuple[Parts, Booking],
) -> bool:
    """Reserve indices for a part. False if the run's parts or end have changed since `seen`."""
    lock_corpus(database, connection, run_id)
    parts = read_parts(connection, run_id)
    if (parts, end_of(connection, run_id, parts)) != seen:
        return False
    change_run(connection, run_id, reading=True, parts=_as_json(parts | {part: booking}))
    return True


def end_part(
    database: Database, connection: Connection, run_id: int, part: Part, stop: int
) -> int | None:
    """Mark a part as stored up to index `stop`. Returns None, or the run's length if the run
    should end at `stop` but does not.
    """
    lock_corpus(database, connection, run_id)
    parts, run = read_parts(connection, run_id), read_run(connection, run_id)
    if run.total != stop and not (part.digest and part in parts):
        return int(run.total)
    # An earlier corpus, given again, does not end the reading of a later one.
    if not parts or parts.get(part) or [*parts][-1] == part:
        parts[part] = None
        change_run(connection, run_id, reading=any(parts.values()), parts=_as_json(parts))
    return None


def end_of(connection: Connection, run_id: int, parts: Parts) -> Booking:
    """One past the last sentence and the last record, stored or reserved."""
    last = select(*tables.sentences.c["sentence", "record"]).filter_by(run_id=run_id)
    stored = connection.execute(last.order_by(tables.sentences.c.sentence.desc()).limit(1)).first()
    end = Booking(stored.sentence + 1, stored.record + 1) if stored else Booking(0, 0)
    return max([end, *filter(None, parts.values())])


def _as_json(parts: Parts) -> str:
    rows = []
    for part, booking in parts.items():
        details = {"directory": part.directory, "skipped": part.skipped}
        row = [part.start, part.first_record, part.digest, *(booking or ())]
        rows.append([*row, details] if any(details.values()) else row)
    return json.dumps(rows)


def stored_fingerprints(
    connection: Connection, run_id: int, start: int, stop: int
) -> Sequence[bytes]:
    sentences = tables.sentences
    chosen = (sentences.c.run_id == run_id) & sentences.c.sentence.between(start, stop - 1)
    return connection.scalars(
        select(sentences.c.fingerprint).where(chosen).order_by(sentences.c.sentence)
    ).all()


def stored_sentences(
    connection: Connection, run_id: int, parts: Parts, stop: int
) -> Iterator[StoredSentence]:
    """The run's sentences before index `stop`, in order."""
    by_start = {0: Part(0, 0, None)} | {part.start: part for part in parts}
    starts, columns = sorted(by_start), tables.sentences.c
    of_run = select(*columns["sentence", "source", "fingerprint", "text"]).filter_by(run_id=run_id)
    for first in range(0, stop, _PAGE_ROWS):
        page = of_run.where(columns.sentence.between(first, min(first + _PAGE_ROWS, stop) - 1))
        for index, *values in connection.execute(page.order_by(columns.sentence)).all():
            yield StoredSentence(by_start[starts[bisect_right(starts, index) - 1]], *values)


def stored_text(connection: Connection, run_id: int, index: int) -> str:
    text = select(tables.sentences.c.text).filter_by(run_id=run_id, sentence=index)
    return str(connection.scalar(text))


def lock_corpus(database: Database, connection: Connection, run_id: int) -> None:
    """Keep other producers off a run, without holding up the workers that count its progress."""
    database.backend.lock(connection, _PRODUCER_LOCKS + run_id, wait=True)


def encode_pieces(
    database: Database, run_id: int, start: int, found: Sequence[Tokenized]
) -> list[Encoded]:
    """The rows of the tokens, words and spans of the sentences from index `start`."""
    return [
        *database.encode_columns(tables.tokens, token_columns(run_id, start, found)),
        *database.encode_columns(tables.words, word_columns(run_id, start, found)),
        *database.encode_columns(tables.spans, span_columns(run_id, start, found)),
    ]


def add_sentences(
    database: Database,
    run: RunSpec,
    part: Part,
    start: int,
    sentences: Sequence[tuple[Record, Tokenized]],
    encoded: Sequence[Encoded],
    groups: Sequence[Sequence[int]],
) -> bool:
    """Store sentences from index `start`, with a batch for each group of offsets into them.
    `encoded` is what `encode_pieces` gave for them.

    Returns false, and stores nothing, if the part does not end at `start` or the run takes no more.
    """
    records, tokenized = zip(*sentences, strict=True)
    indexed = list(enumerate(tokenized, start))
    columns = sentence_columns(run.id, start, part.first_record, records, tokenized)
    answers = [(index, each.answer, each.encoding) for index, each in indexed if each.answer]
    steps = [row for answer in answers for row in answer_rows(run.id, *answer)]
    written = [row for answer in answers for row in answer_span_rows(run.id, *answer)]
    of_images = image_rows(run.id, start, tokenized) if run.settings.images else {}
    with database.write() as connection:
        if not _may_add(database, connection, run.id, part, start):
            return False
        batch_ids: dict[int, int] = {}
        for group in groups:
            encodings = [sentences[offset][1].encoding for offset in group]
            batch_ids |= dict.fromkeys(group, add_batch(connection, run, encodings))
        columns["batch_id"] = [*map(batch_ids.get, range(len(sentences)))]
        database.insert_columns(connection, tables.sentences, columns)
        database.insert_encoded(connection, encoded)
        database.insert(connection, tables.answer_tokens, steps)
        database.insert(connection, tables.answer_spans, written)
        for table, rows in of_images.items():
            database.insert(connection, table, rows)
        counts = lock_run(connection, run.id)
        if counts.done and counts.done + counts.failed == counts.total:  # The workers were idle.
            count_progress(connection, run.id, 0, 0, 0, Stage.READING)
        change_run(
            connection,
            run.id,
            total=counts.total + len(sentences),
            failed=counts.failed + len(sentences) - len(batch_ids),
            truncated=counts.truncated + sum(pieces.truncated for _, pieces in sentences),
            tokens_left=counts.tokens_left
            + sum(len(sentences[offset][1].encoding) for offset in batch_ids),
        )
    return True


def _may_add(
    database: Database, connection: Connection, run_id: int, part: Part, start: int
) -> bool:
    """Only producers of the same part wait for each other."""
    database.backend.lock(connection, _PRODUCER_LOCKS + run_id, wait=True, shared=True)
    own = zlib.crc32(f"{run_id} {part.start}".encode()) % _PART_LOCKS
    database.backend.lock(connection, _PART_LOCKS + own, wait=True)
    parts, run = read_parts(connection, run_id), read_run(connection, run_id)
    if parts.get(part):
        return not stored_fingerprints(connection, run_id, start, start + 1)
    return (run.total, run.reading) == (start, True) and not any(parts.values())
