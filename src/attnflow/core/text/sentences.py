"""Where a text's sentences start.

Line breaks divide the text first, except those that only wrap a sentence. sentencex, which knows
abbreviations and every script's full stops, then divides each part. It never splits between what
it takes for quotes, however far apart, so it gets the text without them.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from attnflow.core.text.words import UNSPACED

_BLOCK = regex.compile(r"(?m)(?:^[^\S\n]*\S.*\n?)+")  # Lines with no blank one between them.
_LINE = regex.compile(r".+\n?")
_NARROWEST_PAGE = 20  # columns
_FULL = 0.8  # Of the widest line. In a proportional font, full lines differ in length.
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
_FIRST_WORD = regex.compile(rf"[{UNSPACED}]|\S*")
_QUOTED_LINE = regex.compile(r"[>\s]*")
# A list's item, a heading, a table's row, a rule or a fence; or a speaker, as in "Question:".
_OPENS_A_PART = regex.compile(
    r"([-*+•◦▪‣]|\#{1,6}|\(?(\d{1,3}|[a-z])[.)]|\[\d+\]:?|\p{Lu}\w*( \d+)?:)\s"
    r"|\||```|~~~|[-=]{3}|<\p{L}|\d{1,3}、"
)
_ENDS_A_PART = regex.compile(r"\#{1,6}\s|\||```|~~~|[-=]{3,}\s*$")
# Signs that a block is running text: a sentence ends inside a line, or a line ends inside a phrase.
_RUNS_ON = regex.compile(
    r"\p{Ll}{2}[.!?] +\p{Lu}|\n[>\s]*\p{Ll}|(,|\b(to|in|on|at|for|with|from)) *\r?\n"
    rf"|[{UNSPACED}]\r?\n.*\p{{Sentence_Terminal}}"
)
_ENDS_INSIDE_A_PHRASE = regex.compile(r"\s(the|an?|of|and|or)\s*\Z")

_ASIDE = regex.compile(r"\([^()]{1,80}\)|`[^`]{1,80}`")  # Too short to be worth dividing.
_INNER_STOP = regex.compile(r"[.!?](?=.*\w)", regex.DOTALL)
_APOSTROPHE = regex.compile(r"(?<=\w)['\u2019](?=\w)")
# sentencex takes a Chinese full stop before a digit or a Latin letter for part of a word.
_AFTER_A_WIDE_STOP = regex.compile(r"(?<=[\u3002\uff01\uff1f])[0-9A-Za-z]")
# Without a space now and then, its time grows with the square of a text's length.
_SPARE_LETTER = regex.compile(r"(?<=[\u3002\uff01\uff1f]\w)\w(?=\w)")
_ENCLOSING = regex.compile(r"[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\"'`*_~<>]|--+")
_ODD_SPACE = regex.compile(r"[^\S ]")  # sentencex panics at one of several bytes before an initial.
# What follows a full stop and still belongs to its sentence: quotes, emphasis, a footnote's mark.
_CLOSING = regex.compile(r"(?:\[\d{1,3}\]|[^\w\s]|_|\s»(?!\w))*+(?=\s|\Z)")
_CLOSING_UNSPACED = regex.compile(r"(?:\[\d{1,3}\]|[\p{Pe}\p{Pf}\p{Sentence_Terminal}])*")
_NEEDS_NO_SPACE = regex.compile(rf"[^\x00-\x7f…]|.[\p{{P}}]*[{UNSPACED}]")
_GOES_ON = regex.compile(r"(?:[!?]\S+|\S*[)\]*`])\s+\p{Ll}|\S*[,;:]\s")  # As in: "Go!" she said.
_ITEM_NUMBER = regex.compile(r"\W*(\d{1,3}(\.\d{1,3})*|[a-z])\.\W*")
_WORD = regex.compile(r"\w")


def sentence_starts(text: str) -> list[int]:
    """The offsets that divide a text into sentences, from 0. Marks alone are no sentence.

    >>> sentence_starts('**One.** He said "Two. Three."\\n---')
    [0, 8, 22]
    """
    lines = [*_line_starts(text), len(text)]
    starts = [start + at for start, end in pairwise(lines) for at in _after_stops(text[start:end])]
    worded = [a for a, b in pairwise([*starts, len(text)]) if _WORD.search(text, a, b)]
    return [0, *worded[1:]]


def _line_starts(text: str) -> Iterator[int]:
    """The starts of the lines that do not continue the line before."""
    for block in _BLOCK.finditer(text):
        yield block.start()
        lines = list(_LINE.finditer(text, *block.span()))
        page = _page_width(block[0], [line[0] for line in lines])
        for before, line in pairwise(lines):
            if not _is_wrapped(before[0], line[0], page):
                yield line.start()


def _page_width(block: str, lines: Sequence[str]) -> int | None:
    """The width that a block was wrapped to, if it may have been."""
    if len(lines) == 1 or not _RUNS_ON.search(block):
        return None
    widths = sorted(map(_width, lines))
    widest = widths[-2] if len(widths) > 3 else widths[-1]  # An address may stick out.
    return widest if widest >= _NARROWEST_PAGE else None


def _is_wrapped(before: str, line: str, page: int | None) -> bool:
    """A line continues another if it begins in lower case, or if its first word had no room."""
    first, second = (_QUOTED_LINE.sub("", each, count=1) for each in (before, line))
    if _ENDS_A_PART.match(first) or _OPENS_A_PART.match(second) or not second:
        return False
    if second[0].islower() or _ENDS_INSIDE_A_PHRASE.search(first[-20:]):
        return True
    word = _FIRST_WORD.findall(second[:200])[0]
    return page is not None and _width(before) + 1 + _width(word) >= _FULL * page


def _width(line: str) -> int:
    return len(line.rstrip()) + len(_WIDE.findall(line))


def _after_stops(text: str) -> Iterator[int]:
    """0, and the end of each sentence but the last. The English rules know most abbreviations."""
    from sentencex import get_sentence_boundaries

    yield (start := 0)
    for found in get_sentence_boundaries("en", _masked(text))[:-1]:
        stop = found["start_index"] + len(found["text"].rstrip())
        end = _sentence_end(text, stop) if stop > start else None
        if end and not _ITEM_NUMBER.fullmatch(text, start, end):
            yield (start := end)


def _masked(text: str) -> str:
    """An equally long text, without what would mislead sentencex."""
    text = _ASIDE.sub(lambda aside: _INNER_STOP.sub("x", aside[0]), text)
    text = _AFTER_A_WIDE_STOP.sub("\u4e00", _APOSTROPHE.sub("x", text))
    text = _ODD_SPACE.sub(" ", _SPARE_LETTER.sub(" ", text))
    return str(_ENCLOSING.sub(lambda marks: " " * len(marks[0]), text))


def _sentence_end(text: str, stop: int) -> int | None:
    """The end of the sentence whose full stop is before `stop`; None if it goes on."""
    if closing := _CLOSING.match(text, stop):
        return None if _GOES_ON.match(text, stop - 1) else closing.end()
    if not _NEEDS_NO_SPACE.match(text, stop - 1):  # As in torch.Tensor
        return None
    closing = _CLOSING_UNSPACED.match(text, stop)
    assert closing
    end: int = closing.end()
    for mark in ("**", "*", '"'):  # These close only if an earlier one has opened.
        if text.startswith(mark, end) and text.count(mark, 0, end) % 2:
            end += len(mark)
    return end
