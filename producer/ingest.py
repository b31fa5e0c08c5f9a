"""Tokenizes a corpus and stores it in a run. An interrupted call resumes where it stopped."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from attnflow.core.text.records import Record, Tokenized
from attnflow.db import ingest as store
from attnflow.db.columns import Encoded
from attnflow.db.database import Database
from attnflow.db.ingest import Booking, Part, Parts
from attnflow.db.queue.grouping import Limits, group_by_length
from attnflow.db.runs import RunSpec, read_run, tensor_budget
from attnflow.db.schema.tables import MOST_SENTENCES
from attnflow.errors import RunConflictError
from attnflow.helpers.machine import quick_switches, rare_collections
from attnflow.helpers.sizes import format_size
from attnflow.producer.corpus import Corpus
from attnflow.producer.disk_choices import LARGE_BYTES, DiskChoices, describe_choices
from attnflow.producer.overlap import Overlap, Sentences

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.reader import Reader

log = logging.getLogger(__name__)

# A window is a chunk of consecutive records, sorted into batches and stored in one transaction.
_WINDOW_RECORDS = 4096
_WINDOW_CHARACTERS = 1 << 20
_IMAGE_CHARACTERS = 1 << 14  # What an image counts as, so that the model need not wait for many.


class Prepared(NamedTuple):
    """A window that is ready to store."""

    start: int
    pieces: list[Tokenized]
    encoded: list[Encoded]  # The rows of its tokens, words and spans.


class Ingest:
    def __init__(
        self, database: Database, run: RunSpec, tokenizer: "Reader", batch_tokens: int
    ) -> None:
        self._database, self._run, self._tokenizer = database, run, tokenizer
        self._batch_tokens = batch_tokens
        self._disk: DiskChoices | None = None  # From the first window that is stored.
        self._told_of_disk = False

    def store(
        self,
        corpus: Corpus,
        on_window: Callable[[int], None],
        *,
        append: bool = False,
        overlap: str | None = None,
    ) -> None:
        """After each window, `on_window` gets the number of sentences read so far."""
        placed = self._database.with_retries(partial(self._place, corpus, append, overlap))
        if placed is None:
            on_window(0)
            return
        part, corpus = placed
        index = part.start
        # Do not read ahead in a stream: waiting for its next window would delay the current one.
        read = windows(corpus.records())
        pairs = pairwise(chain(read, [[]])) if corpus.size else ((each, []) for each in read)
        with rare_collections(), quick_switches(), ThreadPoolExecutor(1) as pool:
            ahead: Future[Prepared] | None = None
            for window, following in pairs:
                if index + len(window) > MOST_SENTENCES:
                    raise RunConflictError(
                        f"A run holds at most {MOST_SENTENCES:,} sentences; divide the corpus "
                        "among several runs."
                    )
                known = self._database.with_retries(partial(self._count_known, index, window))
                begun, ahead = ahead, None
                if known < len(window):  # Tokenize the next window while this one is stored.
                    prepared = begun or pool.submit(self._prepare, index, window)
                    if following:
                        ahead = pool.submit(self._prepare, index + len(window), following)
                    storing = partial(self._store_window, part, window, prepared.result(), pool)
                    self._tell_of_disk(window, prepared.result(), part.start + (corpus.size or 0))
                    self._database.with_retries(storing)
                index += len(window)
                on_window(index - part.start)
        end_part = partial(store.end_part, self._database)
        total = self._database.transact(end_part, self._run.id, part, index)
        if total is not None:
            raise self._conflict(f"it has {total:,} sentences, and this one {index:,}")

    def _tell_of_disk(self, window: Sequence[Record], prepared: Prepared, total: int) -> None:
        """Say once that the run will be large, while there is still time to choose otherwise."""
        run, read = self._run, prepared.start + len(window)
        if self._disk is None:
            self._disk = DiskChoices(
                run.network, "files" if run.in_files else self._database.dialect
            )
            self._disk.add(window, prepared.pieces)
        if (
            not self._told_of_disk
            and (size := self._disk.for_sentences(max(total, read))) > LARGE_BYTES
        ):
            self._told_of_disk = True
            log.warning(
                "The run will take %s %s on disk. %s",
                *("about" if total >= read else "more than", format_size(size)),
                describe_choices(self._disk.others(size)),
            )

    def _place(
        self, corpus: Corpus, append: bool, choice: str | None
    ) -> tuple[Part, Corpus] | None:
        """The corpus's position in the run, and the sentences to store; None if none is new.

        A corpus that was given before keeps its earlier position, so that it resumes.
        """
        while True:  # Retry if another producer changes the run meanwhile.
            with self._database.read(snapshot=True) as connection:
                parts = store.read_parts(connection, self._run.id)
                run = read_run(connection, self._run.id)
                end = store.end_of(connection, self._run.id, parts)
            equal = [part for part in parts if part.digest and part.digest == corpus.digest]
            unfinished = [part for part in equal if parts[part]]
            if unfinished or not append:
                part = [*unfinished, *equal, Part(0, 0, corpus.digest, corpus.directory)][0]
                return part, corpus.without(part.skipped)
            if not end.stop:
                log.info("There was no run %s to append to; starting it.", self._run.name)
            if run.reading and run.total and not any(parts.values()) and not equal:
                raise RunConflictError(
                    f"The run {self._run.name} has not read all of its last corpus; repeat that "
                    "command before you --append another. Producers that work side by side all "
                    "take --append."
                )
            self._refuse_unfinished_prefix(corpus, parts)
            with self._database.read() as connection:
                stored = Sentences(
                    store.stored_sentences(connection, self._run.id, parts, end.stop)
                )
            overlap = Overlap(self._run.name, stored, corpus, choice)
            if repeated := overlap.repeated_part(equal):
                return repeated, corpus.without(repeated.skipped)
            skipped = overlap.skipped({part for part, booking in parts.items() if booking})
            part = Part(*end, corpus.digest, corpus.directory, skipped)
            new = corpus.without(part.skipped)
            if new.size:
                booking = Booking(part.start + new.size, part.first_record + new.n_records)
                book = partial(store.book, self._database)
                with self._database.write() as connection:
                    if not book(connection, self._run.id, part, booking, (parts, end)):
                        continue
            for note in overlap.notes:
                log.warning("%s", note)
            return (part, new) if new.size else None

    def _refuse_unfinished_prefix(self, corpus: Corpus, parts: Parts) -> None:
        """Refuse a corpus that has grown since an unfinished append reserved indices for it."""
        unfinished = {
            (booking.stop - part.start + sum(b - a for a, b in part.skipped), part.digest)
            for part, booking in parts.items()
            if booking
        }
        longest = max((size for size, _ in unfinished), default=0)
        digest = hashlib.sha256()
        for size, record in enumerate(islice(corpus.records(), longest), 1):
            digest.update(record.fingerprint)
            if (size, digest.hexdigest()) in unfinished:
                raise RunConflictError(
                    f"The run {self._run.name} has not finished an earlier --append of this "
                    "corpus, which was shorter then. If that command has stopped, finish it by "
                    f"adding --limit {record.record + 1} to this one. Then append the whole."
                )

    def _prepare(self, start: int, window: Sequence[Record]) -> Prepared:
        pieces = self._tokenizer.tokenize(window)
        encoded = store.encode_pieces(self._database, self._run.id, start, pieces)
        return Prepared(start, pieces, encoded)

    def _store_window(
        self, part: Part, window: Sequence[Record], prepared: Prepared, pool: Executor
    ) -> None:
        start, pieces, encoded = prepared
        # The loop repeats only if another producer stores some of these sentences first.
        while (known := self._count_known(start, window)) < len(window):
            if known:
                window = window[known:]
                start, pieces, encoded = pool.submit(self._prepare, start + known, window).result()
            with self._database.read() as connection:
                run, budget = read_run(connection, self._run.id), tensor_budget(connection)
                parts = store.read_parts(connection, self._run.id)
            last = run.reading and [*parts][-1:] in ([], [part])
            if not parts.get(part) and (any(parts.values()) or (run.total == start and not last)):
                if self._count_known(start, window):  # Another producer has just stored them.
                    continue
                raise self._conflict(f"it has {run.total:,} sentences, and this one more")
            more = self._run.settings.generate or 0
            lengths = {n: len(p.encoding) + more for n, p in enumerate(pieces) if not p.error}
            limits = Limits.of(self._run, self._batch_tokens, budget)
            groups = list(group_by_length(lengths, limits))
            sentences = list(zip(window, pieces, strict=True))
            if store.add_sentences(
                self._database, self._run, part, start, sentences, encoded, groups
            ):
                return

    def _count_known(self, start: int, window: Sequence[Record]) -> int:
        """How many of the window's sentences are stored already. Raises if any of them differs."""
        with self._database.read() as connection:
            known = store.stored_fingerprints(connection, self._run.id, start, start + len(window))
            for index, (fingerprint, record) in enumerate(zip(known, window, strict=False), start):
                if fingerprint != record.fingerprint:
                    text = store.stored_text(connection, self._run.id, index)
                    if text == record.text:
                        raise self._conflict(f"its sentence {index} has other fields or images")
                    differs = f"is {text[:40]!r}, not {record.text[:40]!r}"
                    raise self._conflict(f"its sentence {index} {differs}")
        return len(known)

    def _conflict(self, difference: str) -> RunConflictError:
        return RunConflictError(
            f"The run {self._run.name} has another corpus: {difference}. Choose another --name, "
            "or --append."
        )


def windows(records: Iterable[Record]) -> Iterator[list[Record]]:
    window: list[Record] = []
    characters = 0
    for record in records:
        window.append(record)
        characters += len(record.text) + len(record.meta or "")
        for picture in record.images:
            characters += len(picture.content or "") // 16 + _IMAGE_CHARACTERS
        if len(window) == _WINDOW_RECORDS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
