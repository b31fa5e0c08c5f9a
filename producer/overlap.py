"""Which sentences of a corpus the run has already, so that --append stores only the others.

Equal sentences prove little, since two files may both begin with "Yes.". So this module also asks
whether a file is the very file that the stored sentences came from. Where it cannot tell a file
that has grown from a new one, it refuses, and the user decides with --overlap.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnflow.db.ingest import Part, Ranges, StoredFile
from attnflow.errors import RunConflictError
from attnflow.helpers.text import count
from attnflow.producer.corpus import Corpus

log = logging.getLogger(__name__)

Fingerprints = NDArray[np.uint64]

# Two corpora do not share this many different sentences, in the same order, by chance.
_BEYOND_CHANCE = 10
# These names mean another stream in each command.
_STREAMS = ("<stdin>", "/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_IF_NEW = "If they are new records that only look the same, give --overlap keep."


class _File(NamedTuple):
    """Consecutive sentences that come from one file, in the run or in the corpus."""

    name: str
    start: int
    fingerprints: Fingerprints
    is_stream: bool  # Standard input or a Python object, which has no path.
    identity: Hashable | None  # Equal for all paths to one file. None if it cannot be found.

    @property
    def stop(self) -> int:
        return self.start + len(self.fingerprints)


class Overlap:
    """A comparison of one corpus with the sentences of a run. `choice` is that of --overlap."""

    def __init__(
        self, run_name: str, stored: Sequence[StoredFile], corpus: Corpus, choice: str | None
    ) -> None:
        self._run_name, self._choice = run_name, choice
        self._files = list(_files_of(corpus))
        self._fingerprints = _joined(self._files)
        self._stored = list(_stored_files(stored, self._files))
        self._unfinished = {each.start for each in stored if not each.finished}
        self._by_identity: dict[Hashable, list[_File]] = defaultdict(list)
        self._by_first_sentence: dict[int, list[_File]] = defaultdict(list)
        self._identities_by_part: dict[int, set[Hashable]] = defaultdict(set)
        for origin, each in zip(stored, self._stored, strict=True):
            self._identities_by_part[origin.part.start].add(each.identity)
            self._by_first_sentence[int(each.fingerprints[0])].append(each)
            if each.identity is not None:
                self._by_identity[each.identity].append(each)
        self._notes: list[str] = []

    def repeated_part(self, parts: Sequence[Part]) -> Part | None:
        """The part that this corpus repeats, among `parts` that have exactly its sentences.

        None if it is another file, which is the same only by chance or by the user's word.
        """
        identities = {file.identity for file in self._files} - {None}
        for part in parts:
            if self._identities_by_part[part.start] <= identities:
                log.info("The run %s already has this corpus; nothing is added.", self._run_name)
                return part
        are_other_files = identities and all(
            None not in self._identities_by_part[part.start] for part in parts
        )
        by_chance = self._choice is None and not _is_beyond_chance(self._fingerprints)
        if not parts or (are_other_files and (by_chance or self._choice == "keep")):
            return None
        log.warning("The run %s already has exactly this corpus; nothing is added.", self._run_name)
        return parts[-1]

    def skipped(self) -> Ranges:
        """The ranges of the corpus's sentences that the run has already."""
        is_new = np.ones(len(self._fingerprints), bool)
        grown, position = set(), 0
        for file in self._files:
            own = self._by_identity.get(file.identity, [])
            if position == file.start and (known := self._known_from_same_file(file, own)):
                grown.add(file.identity)
                position += known
            if position < file.stop and self._choice != "keep":
                position += self._known_from_elsewhere(file, position, file.identity in grown)
            is_new[file.start : position] = False
            position = max(position, file.stop)
        self._check_repeats(is_new, grown)
        if not is_new.all():
            log.info(
                "The run %s already has %s of this corpus; adding the other %s.",
                *(self._run_name, count(int((~is_new).sum()), "sentence"), f"{is_new.sum():,}"),
            )
        edges = np.flatnonzero(np.diff(is_new, prepend=True, append=True)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    def warn(self) -> None:
        """Tell the user of each decision that rested on less than certainty."""
        for note in self._notes:
            log.warning("%s", note)

    def _known_from_same_file(self, file: _File, own: Sequence[_File]) -> int:
        """How many of the file's first sentences were stored from it, by one append or several.

        The file may have been written anew in between, so its earliest appends need not match.
        """
        if any(each.start in self._unfinished for each in own):
            raise RunConflictError(
                f"The run {self._run_name} has not finished storing {file.name} from an earlier "
                "command. Let that command finish, or repeat it, before you append this one."
            )
        stored, offset = _joined(own), 0
        for each in own:
            length = min(len(stored) - offset, len(file.fingerprints))
            if np.array_equal(stored[offset : offset + length], file.fingerprints[:length]):
                if offset + length < len(stored):
                    self._notes.append(
                        f"The run {self._run_name} already has all of {file.name}, and more that "
                        "once followed it; nothing of that file is added."
                    )
                return length
            offset += len(each.fingerprints)
        return 0

    def _known_from_elsewhere(self, file: _File, position: int, has_grown: bool) -> int:
        """How many sentences from `position` on the run got by another path, or from a stream."""
        matches = list(self._matches(position, file.identity if has_grown else None))
        if not matches:
            return 0
        shared = _joined(matches)
        if self._choice == "skip":
            return len(shared)
        found = (
            f"{count(len(shared), 'sentence')} of {file.name} repeat, in order, what the run "
            f"{self._run_name} got from {matches[0].name}"
        )
        is_other_file = file.identity is not None and any(
            each.identity not in (None, file.identity) for each in matches
        )
        if is_other_file and not _is_beyond_chance(shared):
            return 0
        # A stream has no path to go by. One that goes on from the run's end is taken to have grown.
        continues_run = (
            (file.is_stream or matches[-1].is_stream)
            and matches[-1] is self._stored[-1]
            and len(shared) > 1
        )
        if is_other_file or not (continues_run or _is_beyond_chance(shared)):
            raise RunConflictError(
                f"Cannot tell whether {file.name} is new or has grown: {found}. If these are the "
                f"same records, give --overlap skip to add only the rest. {_IF_NEW}"
            )
        self._notes.append(f"The first {found}, so they are not added again (see --overlap).")
        return len(shared)

    def _matches(self, position: int, counted: Hashable | None) -> Iterator[_File]:
        """Stored files that the corpus repeats whole, one after another, from `position` on."""
        earliest = 0
        while position < len(self._fingerprints):
            rest = self._fingerprints[position:]
            whole = [
                each
                for each in self._by_first_sentence.get(int(rest[0]), [])
                if each.start >= earliest
                and each.start not in self._unfinished
                and (counted is None or each.identity != counted)
                and np.array_equal(each.fingerprints, rest[: len(each.fingerprints)])
            ]
            if not whole:
                return
            longest = max(whole, key=lambda each: len(each.fingerprints))
            yield longest
            position, earliest = position + len(longest.fingerprints), longest.stop

    def _check_repeats(self, is_new: NDArray[np.bool_], grown: set[Hashable]) -> None:
        """Refuse what was edited, reordered or sampled, which would be in the run twice."""
        if self._choice == "keep":
            return
        new_by_file = [
            file._replace(fingerprints=file.fingerprints[is_new[file.start : file.stop]])
            for file in self._files
            if file.identity not in grown and is_new[file.start : file.stop].any()
        ]
        for file in new_by_file:
            if own := self._by_identity.get(file.identity):
                before, now = np.unique(_joined(own)), np.unique(file.fingerprints)
                if 2 * _is_among(now, before).sum() >= min(len(before), len(now)):
                    raise self._would_repeat(file.name)
                self._notes.append(
                    f"The run {self._run_name} has other sentences from {file.name}, so the file "
                    "or the options that read it have changed. All its sentences are added."
                )
        new, stored = np.unique(_joined(new_by_file)), np.unique(_joined(self._stored))
        for files, others in ((self._stored, new), (new_by_file, stored)):
            for file in files:
                repeated = _is_among(np.unique(file.fingerprints), others)
                if repeated.sum() >= max(_BEYOND_CHANCE, 0.9 * len(repeated)):
                    raise self._would_repeat(file.name)
        if repeats := int(_is_among(_joined(new_by_file), stored).sum()):
            self._notes.append(
                f"The run {self._run_name} already has the same text and fields as "
                f"{count(repeats, 'new sentence')}. Repeated sentences get rows of their own."
            )

    def _would_repeat(self, name: str) -> RunConflictError:
        return RunConflictError(
            f"The run {self._run_name} already has sentences of {name}, which --append would "
            f"repeat. Append only what is new, or choose another --name. {_IF_NEW}"
        )


def _files_of(corpus: Corpus) -> Iterator[_File]:
    start = 0
    for source, records in groupby(corpus.records(), lambda record: record.source):
        fingerprints = array("Q")
        for record in records:
            fingerprints.frombytes(record.fingerprint)
        yield _file(source, corpus.directory, start, np.frombuffer(fingerprints, np.uint64))
        start += len(fingerprints)


def _stored_files(stored: Sequence[StoredFile], given: Sequence[_File]) -> Iterator[_File]:
    """Earlier releases did not note the folder that a relative path started from. Such a path is
    taken to mean the `given` file whose path ends with it, unless it could mean two files.
    """
    by_ending: dict[tuple[str, ...], set[Hashable]] = defaultdict(set)
    for file in given:
        names = Path(file.name).absolute().parts if file.identity is not None else ()
        for first in range(1, len(names)):
            by_ending[names[first:]].add(file.identity)
    for each in stored:
        fingerprints = np.frombuffer(each.fingerprints, np.uint64)
        file = _file(each.source, each.part.directory, each.start, fingerprints)
        if each.part.directory is None and not (file.is_stream or Path(file.name).is_absolute()):
            meanings = {file.identity, *by_ending[Path(file.name).parts]} - {None}
            file = file._replace(identity=meanings.pop() if len(meanings) == 1 else None)
        yield file


def _file(
    source: str | None, directory: str | None, start: int, fingerprints: Fingerprints
) -> _File:
    if source is None or source.startswith(_STREAMS):
        return _File(source or "a Python corpus", start, fingerprints, True, None)
    try:
        status = Path(directory or "", source).stat()
    except OSError:  # It was moved or deleted, or lies on another machine.
        return _File(source, start, fingerprints, False, None)
    return _File(source, start, fingerprints, False, (status.st_dev, status.st_ino))


def _joined(files: Sequence[_File]) -> Fingerprints:
    return np.concatenate([np.zeros(0, np.uint64), *(file.fingerprints for file in files)])


def _is_beyond_chance(fingerprints: Fingerprints) -> bool:
    return len(np.unique(fingerprints)) >= _BEYOND_CHANCE


def _is_among(fingerprints: Fingerprints, ordered: Fingerprints) -> NDArray[np.bool_]:
    """Like `np.isin`, which would sort a large run again for each small file."""
    return np.asarray(
        ordered.searchsorted(fingerprints, "right") > ordered.searchsorted(fingerprints)
    )
