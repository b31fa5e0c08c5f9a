"""The tokens of a word or an answer, as they would be written after a text."""

from collections.abc import Callable
from typing import Any

import regex

from attnflow.core.text.words import UNSPACED
from attnflow.errors import SentenceError

_TAKES_NO_SPACE_AFTER = regex.compile(
    rf"([\s\p{{Ps}}\p{{Pi}}{UNSPACED}]|(^|\s)[\"'\p{{Sc}}#@]|\w[-/=])\Z"
)
_TAKES_NO_SPACE_BEFORE = regex.compile(rf"[\s\p{{Pe}}\p{{Pf}}.,;:!?%'{UNSPACED}]|n['\u2019]t\b")

Span = tuple[int, int]


def space_between(before: str, text: str) -> str:
    """
    >>> space_between("The keys", "are"), space_between("Why", "?"), space_between("猫", "坐")
    (' ', '', '')
    """
    joined = not before or _TAKES_NO_SPACE_AFTER.search(before)
    return "" if joined or _TAKES_NO_SPACE_BEFORE.match(text) else " "


def as_written(before: str, word: str) -> str:
    """A next word with any space in front. A prefix ## forces no space, and Ġ or ▁ one.

    >>> [as_written("It was in 19", word) for word in ("##84", "Ġ84", "days")]
    ['84', ' 84', ' days']
    """
    if marked := regex.fullmatch(r"(?s)(##|[Ġ▁])(.+)", word):
        return f"{'' if marked[1] == '##' else ' '}{marked[2]}"
    if word[0].isdigit() and regex.search(r"\d[.,:]?\Z", before):
        raise SentenceError(
            f"{word[:60]!r} may continue the last number, or be a new one; write ##{word[:60]} "
            f"for the first, or Ġ{word[:60]} for the second"
        )
    return space_between(before, word) + word


def following(
    encode: Callable[..., Any], before: str, gap: str, text: str
) -> tuple[list[int], list[Span]]:
    """Tokenize `gap + text` as it would follow `before`: the ids, and their spans in `text`."""
    known, whole = encode(
        [before, before + gap + text], add_special_tokens=False, verbose=False
    ).encodings
    first, start = len(known), len(before) + len(gap)
    if whole.ids[:first] != known.ids:
        if before.endswith(" "):
            raise SentenceError(
                f"it ends in a space, which the model reads as a part of {text[:60]!r}; remove the "
                "space"
            )
        (whole,) = encode([gap + text], add_special_tokens=False, verbose=False).encodings
        first, start = 0, len(gap)
    spans = [(max(a - start, 0), max(b - start, 0)) for a, b in whole.offsets[first:]]
    return whole.ids[first:], [trimmed(text, span) for span in spans]


def trimmed(text: str, span: Span) -> Span:
    """The span without its leading space, which byte-level tokenizers include in a word."""
    start, end = span
    return end - (len(text[start:end].lstrip()) or end - start), end
