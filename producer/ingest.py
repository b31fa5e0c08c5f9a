"""Storing a corpus in a run, a window at a time. Run again, it goes on where it stopped."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from attnflow.db import corpus as stored
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, change_run, lock_run, read_run, tensor_budget
from attnflow.errors import RunConflictError
from attnflow.producer.batching import Limits, group_by_length
from attnflow.producer.corpus import Corpus
from attnflow.records import Record

if TYPE_CHECKING:
    from attnflow.attention.tokenizer import Tokenizer

# Sentences are sorted into batches within a window, and a window is one transaction.
_WINDOW_RECORDS = 4096
_WINDOW_CHARACTERS = 1 << 20


class Ingest:
    def __init__(
        self, database: Database, run: RunSpec, tokenizer: "Tokenizer", batch_tokens: int
    ) -> None:
        self._database, self._run, self._tokenizer = database, run, tokenizer
        self._batch_tokens = batch_tokens

    def store(self, corpus: Corpus, on_window: Callable[[int], None]) -> None:
        """`on_window` is told how many sentences have been read."""
        index = 0
        for window in _windows(corpus.records()):
            self._store_window(index, window)
            index += len(window)
            on_window(index)
        with self._database.write() as connection:
            stored.lock_corpus(self._database, connection, self._run.id)
            total = lock_run(connection, self._run.id).total
            if total != index:
                raise self._conflict(f"it has {total:,} sentences, and this one {index:,}")
            change_run(connection, self._run.id, reading=False)

    def _store_window(self, start: int, window: Sequence[Record]) -> None:
        # This goes round again only if another producer of the same run got in first.
        while (known := self._count_known(start, window)) < len(window):
            start, window = start + known, window[known:]
            with self._database.read() as connection:
                run, budget = read_run(connection, self._run.id), tensor_budget(connection)
            if not run.reading and run.total == start:
                raise self._conflict(f"it has {run.total:,} sentences, and this one more")
            pieces = self._tokenizer.tokenize(window)
            lengths = {
                offset: len(piece.tokens) for offset, piece in enumerate(pieces) if not piece.error
            }
            groups = list(
                group_by_length(lengths, Limits.of(self._run, self._batch_tokens, budget))
            )
            if stored.add_sentences(
                self._database, self._run, start, list(zip(window, pieces, strict=True)), groups
            ):
                return

    def _count_known(self, start: int, window: Sequence[Record]) -> int:
        """How many of the window's first sentences are stored already. They must be the same."""
        with self._database.read() as connection:
            known = stored.stored_fingerprints(connection, self._run.id, start, start + len(window))
            for index, (fingerprint, record) in enumerate(zip(known, window, strict=False), start):
                if fingerprint != record.fingerprint:
                    text = stored.stored_text(connection, self._run.id, index)
                    differs = (
                        "has other fields"
                        if text == record.text
                        else f"is {text[:40]!r}, not {record.text[:40]!r}"
                    )
                    raise self._conflict(f"its sentence {index} {differs}")
        return len(known)

    def _conflict(self, difference: str) -> RunConflictError:
        return RunConflictError(
            f"The run {self._run.name} has another corpus: {difference}. Choose another --name."
        )


def _windows(records: Iterator[Record]) -> Iterator[list[Record]]:
    window: list[Record] = []
    characters = 0
    for record in records:
        window.append(record)
        characters += len(record.text) + len(record.meta or "")
        if len(window) == _WINDOW_RECORDS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
