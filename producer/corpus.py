"""Opens a corpus (files, folders, standard input or a Python object) as a stream of records."""

import hashlib
import os
import pickle
import random
import re
import tempfile
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, Any, TypeAlias

from attnflow.core.text.records import Record
from attnflow.errors import CorpusError
from attnflow.producer.options import Reading
from attnflow.producer.readers import files
from attnflow.producer.readers.formats import format_by_name
from attnflow.producer.readers.image_folders import is_image
from attnflow.producer.readers.memory import read_object
from attnflow.producer.records.answer_file import with_answers
from attnflow.producer.records.image_rows import records_with_images
from attnflow.producer.records.nested_records import nested_rows
from attnflow.producer.records.shuffling import shuffled

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Records: TypeAlias = Callable[[], Iterator[Record]]


@dataclass(frozen=True)
class Corpus:
    stem: str  # The start of the run's default name.
    records: Records
    # The size and the digest are unknown for a stream, which can be read only once.
    size: int | None = None
    digest: str | None = None
    n_records: int = 0  # One past the highest number of a record.
    directory: str | None = None  # The working directory, if its files have relative paths.

    def without(self, skipped: Sequence[tuple[int, int]]) -> "Corpus":
        """The corpus without these ranges of sentences. Its records are renumbered without gaps."""

        def remaining() -> Iterator[Record]:
            edges, previous, n_dropped = list(chain.from_iterable(skipped)), -1, 0
            for number, group in groupby(enumerate(self.records()), lambda each: each[1].record):
                kept = [record for index, record in group if not bisect_right(edges, index) % 2]
                n_dropped += 0 if kept else number - previous
                yield from (record._replace(record=number - n_dropped) for record in kept)
                previous = number

        if not skipped:
            return self
        return _count_and_hash(self.stem, remaining(), remaining, self.directory)


@contextmanager
def open_corpus(
    source: Source, reading: Reading | None = None, *, streaming: bool = False
) -> Iterator[Corpus]:
    """Read the whole corpus once, so that an error in it stops a run before anything is stored.

    A source that can be read only once is copied to a temporary file. With `streaming`, its
    records are passed on as they arrive instead, and the corpus has no size or digest.
    """
    options = reading or Reading()
    paths = _as_paths(source)
    relative = any(path != files.STDIN and not path.is_absolute() for path in paths or ())
    found = files.list_files(paths or (), options)
    if paths is None:
        label, stem, repeatable = "The corpus", "corpus", isinstance(source, Sized)
    else:
        label, stem = files.source_name(paths[0]), files.stem(paths[0])
        repeatable = all(path != files.STDIN and path.is_file() for path, _ in found)

    if options.answer_file:
        _check_answer_file(found, options)
        # The two lengths must be compared before anything is stored, and either may be a pipe.
        repeatable = streaming = False

    def read_rows() -> Iterator[list[Record]]:
        for path, shared in [(None, dict[str, Any]())] if paths is None else found:
            rows = files.read_file(path, options) if path else read_object(source, options)
            rows = nested_rows(rows, options.records) if options.records else rows
            rows = with_answers(rows, label, options) if options.answer_file else rows
            yield from records_with_images(rows, path, options, shared)

    def read() -> Iterator[Record]:
        return _select(read_rows(), options)

    records = read()
    if (first := next(records, None)) is None:
        raise CorpusError(f"{label} is empty: there is no sentence in it.")
    records, directory = chain([first], records), str(Path.cwd()) if relative else None
    if repeatable and not options.sample:
        yield _count_and_hash(stem, records, read, directory)
    elif streaming:
        yield Corpus(stem, lambda: records, directory=directory)
    else:
        with tempfile.TemporaryFile() as copy:
            for record in records:
                pickle.dump(record, copy)
            yield _count_and_hash(stem, _replay(copy), lambda: _replay(copy), directory)


def _check_answer_file(found: Sequence[tuple[Path, Any]], reading: Reading) -> None:
    if len(found) > 1:
        raise CorpusError(
            f"--answer-file matches the lines of one file, and this corpus has {len(found):,}. "
            "Join them, or --append each with its own --answer-file."
        )
    if found and found[0][0] == files.STDIN == Path(reading.answer_file or ""):
        raise CorpusError("Standard input can hold the corpus or its answers, but not both.")


def _as_paths(source: Source) -> list[Path] | None:
    """The paths that `source` names, or None if it holds the sentences themselves."""
    if isinstance(source, str) and (" " in source or not source) and not _may_be_path(source):
        raise CorpusError(
            f"There is no file {source[:60]!r}. Pass sentences in a list, or one to `analyze`."
        )
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif not (isinstance(source, Sequence) and source and all(map(_may_be_path, source))):
        return None
    elif not any(map(_is_clearly_path, source)):
        if all(re.search(r"\w", item) and _exists(item) for item in source):
            raise CorpusError(
                f"{source[0]!r} may be a sentence, or the file or folder of that name. Pass a path "
                'as Path(...), or a sentence as {"text": ...}.'
            )
        return None
    return [Path(os.path.expanduser(item)) for item in source]  # noqa: PTH111


def _may_be_path(item: Any) -> bool:
    if _is_clearly_path(item):
        return True
    return isinstance(item, str) and (_exists(item) or ("/" in item and " " not in item))


def _is_clearly_path(item: Any) -> bool:
    """A bare word such as "tests" is not, even if a folder has that name."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if (format_by_name(Path(item)) or is_image(item)) and len(item.split()) == 1:
        return True
    return bool(re.search(r"\w[/.]|[/.]\w", item)) and _exists(item)


def _exists(name: str) -> bool:
    """Unlike `Path`'s methods, these do not raise on a long text or an unknown user."""
    return "\0" not in name and os.path.lexists(os.path.expanduser(name))  # noqa: PTH111


def _select(rows: Iterator[list[Record]], reading: Reading) -> Iterator[Record]:
    """Number the rows, then apply --limit, --sample and --shuffle-words."""
    numbered: Iterable[tuple[int, list[Record]]] = islice(_numbered(rows, reading), reading.limit)
    if reading.sample:
        numbered = _sample(numbered, reading.sample, reading.seed)
    for number, records in numbered:
        for record in records:
            record = record.numbered(number)
            yield shuffled(record, reading.seed) if reading.shuffle_words else record
    if reading.answer_file:  # The lengths of the two files are compared even under --limit.
        deque(rows, maxlen=0)


def _numbered(rows: Iterator[list[Record]], reading: Reading) -> Iterator[tuple[int, list[Record]]]:
    for number, row in enumerate(rows):
        if number % 4096 == 4095:
            reading.on_progress(f"Reading: {number + 1:,} records so far")
        yield number, row


def _sample(
    rows: Iterable[tuple[int, list[Record]]], size: int, seed: int
) -> list[tuple[int, list[Record]]]:
    """A reservoir sample, in the corpus's order. Only `random()` is stable across versions."""
    draw, kept = random.Random(seed).random, []
    for row in rows:
        if row[0] < size:
            kept.append(row)
        elif (slot := int(draw() * (row[0] + 1))) < size:
            kept[slot] = row
    return sorted(kept, key=lambda row: row[0])


def _count_and_hash(
    stem: str, records: Iterator[Record], again: Records, directory: str | None
) -> Corpus:
    digest, size, last = hashlib.sha256(), 0, -1
    for record in records:
        digest.update(record.fingerprint)
        size, last = size + 1, record.record
    return Corpus(stem, again, size, digest.hexdigest(), last + 1, directory)


def _replay(copy: IO[bytes]) -> Iterator[Record]:
    copy.seek(0)
    with suppress(EOFError):
        while True:
            yield pickle.load(copy)
