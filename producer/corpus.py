"""A corpus, from wherever it comes, as a stream of records."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from attnflow.errors import CorpusError
from attnflow.producer.decoding import read_lines
from attnflow.records import UNSTORABLE, Record, text_fault

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]


@dataclass(frozen=True)
class Corpus:
    stem: str
    records: Callable[[], Iterator[Record]]
    # Unknown for a stream, which can be read only once.
    size: int | None = None
    digest: str | None = None


@contextmanager
def open_corpus(source: Source, encoding: str | None = None) -> Iterator[Corpus]:
    """Read the corpus through once, so that a fault in it stops the run before it begins."""
    try:
        b"\0\0\0\0".decode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise CorpusError(
            f"--encoding is a name such as utf-8 or cp1252; not {encoding!r}."
        ) from error
    sources: Any = [source] if isinstance(source, str | os.PathLike) else source
    if (
        isinstance(sources, list)
        and sources
        and (sources is not source or all(isinstance(s, os.PathLike) for s in sources))
    ):
        paths = [Path(path) for path in sources]
        yield _survey(
            paths[0].stem, lambda: _numbered(r for p in paths for r in _read_file(p, encoding))
        )
        return
    with tempfile.TemporaryFile("w+") as spool:
        for record in _numbered(
            Record(s["text"] if isinstance(s, Mapping) else s) for s in sources
        ):
            print(json.dumps(astuple(record)), file=spool)

        def replay() -> Iterator[Record]:
            spool.seek(0)
            return (Record(*json.loads(line)) for line in spool)

        yield _survey("corpus", replay)


def _survey(stem: str, records: Callable[[], Iterator[Record]]) -> Corpus:
    digest, size = hashlib.sha256(), 0
    for record in records():
        digest.update(record.fingerprint)
        size += 1
    if size == 0:
        raise CorpusError(f"The corpus {stem} is empty; give one sentence a line.")
    return Corpus(stem, records, size, digest.hexdigest())


def _read_file(path: Path, encoding: str | None) -> Iterator[Record]:
    try:
        with path.open("rb") as stream:
            for number, line in enumerate(read_lines(stream, str(path), encoding), 1):
                if line.strip():
                    yield Record(line.strip(), str(path), number)
    except OSError as error:
        raise CorpusError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _numbered(records: Iterable[Record]) -> Iterator[Record]:
    for index, record in enumerate(records):
        error = text_fault(record.text)
        yield replace(record, record=index, text=UNSTORABLE.sub("\ufffd", record.text), error=error)
