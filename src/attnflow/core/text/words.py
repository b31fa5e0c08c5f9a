"""Words, which are the same for every model, and the tokens that belong to them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from attnflow.core.grouping import NO_GROUP, Grouping
from attnflow.core.images.cells import IMAGE_WORD
from attnflow.core.text.records import Record, Target, Word

# For a regular expression's [...]: the scripts that put no space between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}，。、：；！？"  # noqa: RUF001
ORIGINAL_INDEX = "original_index"  # The tag that tells where a word stood before it was shuffled.

_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)
_UNKNOWN_WORD = regex.compile("(<unk>|<UNK>)")  # WikiText and others put it for a rare word.
_new = tuple.__new__  # A named tuple's own constructor takes three times as long.


def split_words(text: str) -> list[Word]:
    """Divide at Unicode's word boundaries (UAX 29). Punctuation counts; space does not.

    >>> [word.form for word in split_words("Don't pay $4.50, 猫!")]
    ["Don't", 'pay', '$', '4.50', ',', '猫', '!']
    >>> [word.form for word in split_words("a <unk>, <b>")]
    ['a', '<unk>', ',', '<', 'b', '>']
    """
    words, end = [], 0
    # Without `concurrent=False`, each call would give up the GIL, and wait to get it back.
    parts = _split_around_unknown(text) if "<" in text else _BOUNDARY.split(text, concurrent=False)
    for part in parts:
        start, end = end, end + len(part)
        if part == " ":
            continue
        if (form := part.strip()) is part:
            if part:
                words.append(_new(Word, (part, start, end, None)))
        elif form:
            start += part.index(form)
            words.append(Word(form, start, start + len(form)))
    return words


def words_of(record: Record) -> Sequence[Word]:
    """Each image is one word."""
    if not record.images:
        return record.words or split_words(record.text)
    words, start = [], 0
    for picture in (*record.images, None):
        between = split_words(record.text[start : picture and picture.char_start])
        words += [Word(form, start + a, start + b) for form, a, b, _ in between]
        if picture:
            words.append(Word(IMAGE_WORD, picture.char_start, start := picture.char_end))
    return words


def _split_around_unknown(text: str) -> Iterator[str]:
    for piece in _UNKNOWN_WORD.split(text):
        yield from [piece] if _UNKNOWN_WORD.fullmatch(piece) else _BOUNDARY.split(piece)


def occurrences(phrase: str, text: str, start: int = 0) -> list[tuple[int, int]]:
    """Where a phrase stands as whole words: as typed or, failing that, in any letter case.

    >>> occurrences("the", "The theatre, the end"), occurrences("tom", "Tom's")
    ([(13, 16)], [(0, 3)])
    """
    edge = r"(?:(?w:\b)|\b)"  # Unicode's boundaries split Chinese, and plain ones "Tom's".
    pattern = edge + r"\s+".join(map(regex.escape, phrase.split())) + edge
    for case in (0, regex.IGNORECASE) if phrase.strip() else ():
        if found := [match.span() for match in regex.finditer(pattern, text, case, pos=start)]:
            return found
    return []


def assign_words(
    spans: Sequence[tuple[int, int] | None], words: Sequence[Word]
) -> list[int | None]:
    """For each token, the word that it overlaps most; the earlier on a tie.

    >>> assign_words([None, (0, 3), (3, 4), (4, 5)], [Word("do", 0, 2), Word("n't", 2, 5)])
    [None, 0, 1, 1]
    """
    if not words:
        return [None] * len(spans)
    _, starts, ends, _ = zip(*words, strict=True)
    owners: list[int | None] = []
    for span in spans:
        owner = None
        if span:
            start, end = span
            owner = bisect_right(ends, start)
            if not (owner < len(ends) and starts[owner] <= start < end <= ends[owner]):
                owner = _most_overlapped(start, end, words, owner)
        owners.append(owner)
    return owners


def _most_overlapped(start: int, end: int, words: Sequence[Word], first: int) -> int | None:
    owner, most = None, 0
    for index in range(first, len(words)):
        if words[index].start >= end:
            break
        if (overlap := min(end, words[index].end) - max(start, words[index].start)) > most:
            owner, most = index, overlap
    return owner


def word_grouping(owners: Sequence[int | None], n_words: int | None = None) -> Grouping:
    """From each token's word, if it has one. A word with no token sums to NaN."""
    words = np.array([NO_GROUP if owner is None else owner for owner in owners], int)
    return Grouping(words, int(words.max(initial=0)) + 1 if n_words is None else n_words, np.nan)


def tokens_of(
    target: Target, spans: Sequence[tuple[int, int] | None], words: Sequence[Word]
) -> list[bool]:
    """Which tokens belong to a word, or overlap a span of characters."""
    if isinstance(target, int):
        return [owner == target for owner in assign_words(spans, words)]
    return [span is not None and span[0] < target[1] and target[0] < span[1] for span in spans]
