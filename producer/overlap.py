"""Which sentences of a corpus the run already has, so that --append does not store them twice.

1. A file that has only grown since the run read it adds just its new records.
2. Any other sentence is a repeat if the run has its text, whatever its other fields are. A few
   repeats are added, since two files may both hold "Yes.". Too many to be chance are refused.
3. `--overlap skip` leaves out all repeats instead, and `--overlap keep` adds them all.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnflow.db.ingest import Part, Ranges, StoredSentence
from attnflow.errors import RunConflictError
from attnflow.helpers.text import count
from attnflow.producer.corpus import Corpus

log = logging.getLogger(__name__)

Hashes = NDArray[np.int64]

_BEYOND_CHANCE = 3  # Sharing fewer distinct texts than this may be chance.
_COPIED_PASSAGE = 10  # Unrelated files do not share this many consecutive texts.
_STREAMS = ("<stdin>", "/dev/stdin", "/dev/fd/", "/proc/self/fd/")


class _File(NamedTuple):
    """Consecutive sentences that come from one file, in the run or in the corpus."""

    name: str
    part: Part
    span: slice  # Its place among the sentences of the run, or of the corpus.
    is_stream: bool  # Standard input or a Python object, which has no path.
    identity: Hashable | None  # Equal for all paths to one file. None if it cannot be found.


class Sentences:
    """The files of a run or a corpus, and each sentence's fingerprint and the hash of its text."""

    def __init__(self, sentences: Iterable[StoredSentence]) -> None:
        fingerprints, texts = array("q"), array("q")
        self.files: list[_File] = []
        for (part, source), group in groupby(sentences, lambda each: each[:2]):
            start = len(texts)
            for each in group:
                fingerprints.frombytes(each.fingerprint)
                texts.append(hash(each.text.strip()))  # Only some formats keep outer spaces.
            is_stream = source is None or source.startswith(_STREAMS)
            name, span = source or "a Python corpus", slice(start, len(texts))
            identity = None if is_stream else _identity(Path(part.directory or "", name))
            self.files.append(_File(name, part, span, is_stream, identity))
        self.fingerprints, self.texts = np.asarray(fingerprints), np.asarray(texts)


class Overlap:
    """Compares one corpus with a run. `choice` is the value of --overlap."""

    def __init__(
        self, run_name: str, stored: Sentences, corpus: Corpus, choice: str | None
    ) -> None:
        self._run, self._stored, self._choice = f"The run {run_name}", stored, choice
        part = Part(0, 0, None, corpus.directory)
        self._given = Sentences(
            StoredSentence(part, each.source, each.fingerprint, each.text)
            for each in corpus.records()
        )
        self._by_identity: dict[Hashable, list[_File]] = defaultdict(list)
        for file in self._stored.files:
            self._by_identity[file.identity].append(file)
        self.notes: list[str] = []  # Warnings, to be logged once the append is certain to go ahead.

    def repeated_part(self, equal: Sequence[Part]) -> Part | None:
        """The part that this corpus repeats, among those with exactly the same sentences.

        None if the corpus is another file, which is equal by chance or has --overlap keep.
        """
        given = {file.identity for file in self._given.files} - {None}
        stored = {
            part: {file.identity for file in self._stored.files if file.part == part}
            for part in equal
        }
        if same := next((part for part in equal if stored[part] <= given), None):
            log.info("%s already has this corpus; nothing is added.", self._run)
            return same
        are_other_files = given and all(None not in each for each in stored.values())
        by_chance = self._choice is None and len(np.unique(self._given.texts)) < _BEYOND_CHANCE
        if not equal or (are_other_files and (by_chance or self._choice == "keep")):
            return None
        log.warning("%s already has exactly this corpus; nothing is added.", self._run)
        return equal[-1]

    def skipped(self, unfinished: set[Part]) -> Ranges:
        """The ranges of the corpus's sentences to leave out."""
        texts, stored = self._given.texts, np.sort(self._stored.texts)
        is_new = np.ones(len(texts), bool)
        for file in self._given.files:
            is_new[file.span][: self._count_read_before(file, unfinished)] = False
        if self._choice != "keep" and not unfinished:
            is_new[: self._count_continued()] = False
        repeats = is_new & (_count_in(texts, stored) > 0)
        if self._choice == "skip":  # A text that the run has twice is left out twice, no more.
            repeats &= _count_earlier(texts) < _count_in(texts, stored)
            is_new &= ~repeats
        elif self._choice is None and repeats.any():
            self._refuse_copies(is_new, repeats)
        if repeats.any():
            fate = "are left out" if self._choice == "skip" else "get rows of their own"
            self.notes.append(
                f"{self._run} already has the same text as "
                f"{count(int(repeats.sum()), 'new sentence')}. These repeats {fate}."
            )
        if not is_new.all():
            known = f"{self._run} already has {count(int((~is_new).sum()), 'sentence')}"
            log.info("%s of this corpus; adding the other %s.", known, f"{is_new.sum():,}")
        edges = np.flatnonzero(np.diff(is_new, prepend=True, append=True)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    def _count_read_before(self, file: _File, unfinished: set[Part]) -> int:
        """How many of the file's first sentences the run has from this same file.

        The file may have been overwritten in between, so its earliest appends need not match.
        """
        earlier = self._by_identity[file.identity] if file.identity else []
        if any(each.part in unfinished for each in earlier):
            raise RunConflictError(
                f"{self._run} has not finished storing {file.name} from an earlier command. Let "
                "that command finish, or repeat it, before you append this one."
            )
        if not earlier:
            return 0
        given = self._given.fingerprints[file.span]
        stored = np.concatenate([self._stored.fingerprints[each.span] for each in earlier])
        for each in earlier:
            if np.array_equal(stored[: len(given)], given[: len(stored)]):
                return min(len(stored), len(given))
            stored = stored[each.span.stop - each.span.start :]
        self.notes.append(
            f"{self._run} has other sentences from {file.name}: the file or the options that "
            "read it have changed."
        )
        return 0

    def _count_continued(self) -> int:
        """How many of the corpus's first sentences repeat the run's last files.

        A stream or a moved file has no path to compare, so only this shows that it has grown.
        """
        first, n_continued, has_stream, has_lost_file = self._given.files[0], 0, False, False
        for file in reversed(self._stored.files):
            last = self._stored.fingerprints[file.span.start :]
            is_other_file = first.identity and file.identity not in (None, first.identity)
            if is_other_file or len(last) > len(self._given.texts):
                break
            has_stream |= first.is_stream or file.is_stream
            has_lost_file |= file.identity is None
            least = 2 if has_stream else _BEYOND_CHANCE
            is_enough = (has_stream or has_lost_file) and len(last) >= least
            if is_enough and np.array_equal(last, self._given.fingerprints[: len(last)]):
                n_continued = len(last)
        if n_continued:
            self.notes.append(
                f"The first {count(n_continued, 'sentence')} of {first.name} are the last of the "
                "run, so they are not added again (see --overlap)."
            )
        return n_continued

    def _refuse_copies(self, is_new: NDArray[np.bool_], repeats: NDArray[np.bool_]) -> None:
        """Refuse a file that seems to be edited, sampled, converted or cut from a stored one."""
        texts = self._given.texts
        shared = np.unique(texts[repeats])
        stored = [self._stored.texts[file.span] for file in self._stored.files]
        if (
            any(_is_mostly(each, shared) for each in stored)
            or any(self._is_copy(file, is_new[file.span], shared) for file in self._given.files)
            or (len(shared) >= _COPIED_PASSAGE and _has_passage(texts[is_new], self._stored.texts))
        ):
            source = self._stored.files[
                np.argmax([_count_in(each, shared).sum() for each in stored])
            ]
            raise RunConflictError(
                f"{self._run} already has sentences of {source.name}, which --append would "
                f"repeat: it has the text of {repeats.sum():,} of the "
                f"{count(int(is_new.sum()), 'sentence')} to add. Give --overlap skip to leave "
                "those out, or --overlap keep to add them again, or choose another --name."
            )

    def _is_copy(self, file: _File, is_new: NDArray[np.bool_], shared: Hashes) -> bool:
        """Even one shared text counts if the file may be the very one that the run read."""
        texts = self._given.texts[file.span]
        if _is_mostly(texts[is_new], shared):
            return True
        if not is_new.all():  # The file has grown.
            return False
        if file.identity and (earlier := self._by_identity[file.identity]):
            before = np.unique(np.concatenate([self._stored.texts[each.span] for each in earlier]))
            return _is_mostly(texts, before, least=1) or _is_mostly(before, np.sort(texts), least=1)
        may_be_same = self._stored.files if file.identity is None else self._by_identity[None]
        stored = (self._stored.texts[each.span] for each in may_be_same)
        return any(np.array_equal(each, texts[: len(each)]) for each in stored)


def _identity(path: Path) -> Hashable | None:
    try:
        status = path.stat()
    except OSError:  # The file was moved or deleted, or is on another machine.
        return None
    return status.st_dev, status.st_ino


def _is_mostly(texts: Hashes, ordered: Hashes, least: int = _BEYOND_CHANCE) -> bool:
    """Whether half of the different `texts`, and at least `least` of them, are in `ordered`."""
    found = _count_in(np.unique(texts), ordered)
    return bool(np.count_nonzero(found) >= max(least, len(found) / 2))


def _has_passage(texts: Hashes, stored: Hashes) -> bool:
    """Whether a passage of consecutive texts follows the same order in `stored`."""
    follows = np.isin(texts[:-1] * 31 + texts[1:], stored[:-1] * 31 + stored[1:])
    return b"\1" * (_COPIED_PASSAGE - 1) in follows.tobytes()


def _count_in(texts: Hashes, ordered: Hashes) -> Hashes:
    """How often each text occurs in a sorted array."""
    return ordered.searchsorted(texts, "right") - ordered.searchsorted(texts)


def _count_earlier(texts: Hashes) -> Hashes:
    """How often each text has occurred before its own position."""
    order = texts.argsort(kind="stable")
    return order.argsort() - texts[order].searchsorted(texts)
