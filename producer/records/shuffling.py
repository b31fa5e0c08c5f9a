"""A text with its words in a random order: a baseline for what position alone explains."""

import json
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from attnflow.core.text.records import Record, Word
from attnflow.core.text.words import ORIGINAL_INDEX, UNSPACED, split_words
from attnflow.errors import SentenceError
from attnflow.producer.fields.values import compact_json

_UNSPACED = regex.compile(f"[{UNSPACED}]")


def shuffled(record: Record, seed: int) -> Record:
    """Shuffle the space-separated pieces of the text, each within its message or its half of a
    pair. The order depends only on the seed and the text.

    >>> shuffled(Record("Dogs don't bark, [MASK] do."), 0).text
    "[MASK] Dogs do. don't bark,"
    """
    if record.error:
        return record
    words = record.words or split_words(record.text)
    units = list(_units(record, words))
    bounds = [turn.start for turn in record.turns or ()] or [record.second or 0]
    draw = random.Random(f"{seed} {record.text}").random  # Only this is stable across versions.
    keys = [(bisect_right(bounds, words[unit[0]].start), draw()) for unit in units]
    return _reordered(record, words, units, sorted(range(len(units)), key=keys.__getitem__))


def shuffled_like(record: Record, originals: Sequence[int]) -> Record:
    """Put a text's words in the order of another's shuffle, given as each word's original index.

    >>> shuffled_like(Record("Cats can purr"), [2, 0, 1]).text
    'purr Cats can'
    """
    if len(words := split_words(record.text)) != len(originals):
        raise SentenceError(
            f"it has {len(originals)} words and its counterfactual {len(words)}, so they cannot be "
            "shuffled alike; make them line up"
        )
    units = list(_units(record, words))
    order = sorted(range(len(units)), key=lambda n: originals.index(units[n][0]))
    return _reordered(record, words, units, order)


def _reordered(
    record: Record, words: Sequence[Word], units: Sequence[range], order: Sequence[int]
) -> Record:
    text = record.text
    spans = [(words[unit[0]].start, words[unit[-1]].end) for unit in units]
    written, done, target = "", 0, record.target
    moved: list[Word] = []
    for (slot_start, slot_end), n in zip(spans, order, strict=True):
        (start, end), written, done = spans[n], written + text[done:slot_start], slot_end
        shift, written = len(written) - start, written + text[start:end]
        if isinstance(record.target, tuple) and start < record.target[1] and record.target[0] < end:
            target = max(record.target[0], start) + shift, min(record.target[1], end) + shift
        for index in units[n]:
            target = len(moved) if index == record.target else target
            moved.append(_moved(words[index], index, shift))
    return record._replace(text=written + text[done:], words=tuple(moved), target=target)


def _units(record: Record, words: Sequence[Word]) -> Iterator[range]:
    """Groups of words that move together: those with no space between them, and a target's."""
    first, last = record.target if isinstance(record.target, tuple) else (0, 0)

    def apart(before: Word, after: Word) -> bool:
        if after.start < before.end or (first < before.end and after.start < last):
            return False
        return before.end < after.start or bool(_UNSPACED.search(before.form[-1] + after.form[0]))

    starts = [n for n in range(len(words)) if not n or apart(words[n - 1], words[n])]
    return (range(*ends) for ends in pairwise([*starts, len(words)]))


def _moved(word: Word, index: int, shift: int) -> Word:
    tags = json.loads(word.tags or "{}") | {ORIGINAL_INDEX: index}
    return Word(word.form, word.start + shift, word.end + shift, compact_json(tags))
