"""Testing rankings against gold evidence: how high they place the word that decides."""

import re
from itertools import chain

import numpy as np

from attnflow.core.arrays import Bools, Floats
from attnflow.core.text.records import Record, Target, Tokenized
from attnflow.core.text.words import occurrences, tokens_of, word_grouping
from attnflow.errors import SentenceError
from attnflow.evaluation.masking import highest_first
from attnflow.producer.records.targets import parse_target


def gold_words(record: Record, pieces: Tokenized) -> Bools:
    """A mask (word,) of the evidence: a word's index, a span, or all matches of typed words."""
    assert record.evidence
    place = parse_target(record.evidence)
    spans = [(word.start, word.end) for word in pieces.words]
    places = _places(record.evidence, record.text) if place is None else [place]
    gold = np.any([tokens_of(each, spans, pieces.words) for each in places], 0)
    if not gold.any():
        raise SentenceError(f"its evidence, {record.evidence[:60]!r}, is not in its text")
    return np.asarray(gold)


def _places(typed: str, text: str) -> list[Target]:
    """Where `typed` occurs as a phrase or, failing that, as a list of words that all occur.

    >>> _places('["keys", "box"]', "The keys to the box"), _places("keys, door", "The keys")
    ([(4, 8), (16, 19)], [])
    """
    each = [occurrences(word, text) for word in re.findall(r'[^\s,;|"\[\]]+', typed)]
    return [*(occurrences(typed, text) or chain.from_iterable(each * all(each)))]


def reciprocal_rank(scores: Floats, positions: Floats, pieces: Tokenized, gold: Bools) -> float:
    """1 / rank of the best gold word. A word sums the `scores` of its tokens at `positions`."""
    owners = [pieces.word_indices[int(position)] for position in positions]
    sums = word_grouping(owners, len(gold)).sum(scores)
    ranked = gold[~np.isnan(sums)][highest_first(sums[~np.isnan(sums)])]
    if not ranked.any():
        raise SentenceError("its evidence is not among the tokens that the model saw")
    return 1 / (1 + int(ranked.argmax()))
