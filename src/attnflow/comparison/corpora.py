"""Checking that two runs have the same text at every index, whichever pairs are then compared."""

from functools import lru_cache

import regex

from attnflow.core.text.words import UNSPACED
from attnflow.db.database import Database
from attnflow.db.read import texts
from attnflow.db.runs import RunSpec

_AT_ONCE = 20_000
_UNSPACED = regex.compile(f"[{UNSPACED}]")

Stored = tuple[Database, RunSpec]
Difference = tuple[int, str, str]  # A sentence's index, and its text in each run.


def first_difference(a: Stored, b: Stored) -> Difference | None:
    """The first sentence that both runs have, and that is neither the same nor a shuffled copy."""
    mine, theirs = (db.transact(texts.read_corpus, run.id, write=False) for db, run in (a, b))
    if mine.digests and mine == theirs:  # Both were given the very same records.
        return None
    return _search(a, b, mine, theirs)


@lru_cache(maxsize=16)
def _search(
    a: Stored, b: Stored, mine: texts.StoredCorpus, theirs: texts.StoredCorpus
) -> Difference | None:
    """A stored text never changes, so the answer holds until a run grows. The explorer asks again
    for every page.
    """
    for start in range(0, min(mine.stop, theirs.stop), _AT_ONCE):
        indices = range(start, start + _AT_ONCE)
        with a[0].read() as left, b[0].read() as right:
            runs = (left, a[1].id), (right, b[1].id)
            texts_a, texts_b = (texts.read_texts(*run, indices) for run in runs)
            unequal = sorted(n for n, text in texts_a.items() if texts_b.get(n, text) != text)
            if not unequal:
                continue
            shuffled = set().union(*(texts.find_shuffled(*run, unequal) for run in runs))
            for n in unequal:
                if n not in shuffled:
                    return n, texts_a[n], texts_b[n]
                if _pieces(texts_a[n]) != _pieces(texts_b[n]):
                    # The stored words decide. They are read only now, since that is slow.
                    words_a, words_b = (sorted(texts.read_words(*run, n)) for run in runs)
                    if words_a != words_b:
                        return n, texts_a[n], texts_b[n]
    return None


def _pieces(text: str) -> list[str]:
    """What shuffling keeps: the stretches between spaces, or the characters of a script that has
    no spaces.

    >>> _pieces("dogs bark!") == _pieces("bark! dogs"), _pieces("猫坐") == _pieces("坐猫")
    (True, True)
    """
    return sorted(text if not text.isascii() and _UNSPACED.search(text) else text.split())
