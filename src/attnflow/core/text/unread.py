"""The parts of a truncated text that the model did not read, and how to say so."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from attnflow.core.text.records import Tokenized, Word
from attnflow.helpers.text import count

Ranges = Sequence[tuple[int, int]]  # Of characters, in order.


class Part(NamedTuple):
    text: str
    unit: int | None  # The index of the word or span that it is in, if any.
    unread: bool = False


def divide(text: str, units: Ranges, unread: Ranges) -> Iterator[Part]:
    """Split a text into its words or spans, what lies between them, and what was not read. Where
    units share characters, as in a treebank, the first has them.

    >>> [*divide("so very dull", [(0, 12)], unread=[(8, 12)])]
    [Part(text='so very ', unit=0, unread=False), Part(text='dull', unit=None, unread=True)]
    """
    nothing, cut_off = -1, -2
    owners = [nothing] * len(text)
    for owner, (start, end) in [*reversed([*enumerate(units)]), *((cut_off, r) for r in unread)]:
        owners[start:end] = [owner] * len(text[start:end])
    start = 0
    for owner, characters in groupby(owners):
        end = start + len([*characters])
        yield Part(text[start:end], owner if owner >= 0 else None, owner == cut_off)
        start = end


def unread_of(pieces: Tokenized) -> Ranges:
    return unread_ranges(pieces.words, {*pieces.word_indices}) if pieces.truncated else ()


def unread_ranges(words: Sequence[Word], with_tokens: Collection[int | None]) -> Ranges:
    """Each run of words that have no token. In a pair, both texts may have lost their ends.

    >>> unread_ranges([Word("a", 0, 1), Word("b", 2, 3), Word("c", 4, 5)], {None, 0})
    [(2, 5)]
    """
    ranges, read_up_to = [], 0
    for was_read, group in groupby(enumerate(words), lambda each: each[0] in with_tokens):
        run = [word for _, word in group]
        if was_read:
            read_up_to = run[-1].end
        elif run[-1].end > read_up_to:  # A treebank's words may share their characters.
            ranges.append((max(run[0].start, read_up_to), run[-1].end))
    return ranges


def unread_note(truncated: bool, n_unread_tokens: int | None) -> str | None:
    """
    >>> unread_note(True, 74)
    'Truncated: the model did not read 74 tokens of the text.'
    """
    if not truncated:
        return None
    part = count(n_unread_tokens, "token") if n_unread_tokens else "the end"
    return f"Truncated: the model did not read {part} of the text."
