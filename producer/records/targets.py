"""Parses a target, which is given as a word, a word's index, or a span of characters."""

import re

from attnflow.core.text.records import Target
from attnflow.core.text.words import occurrences, split_words
from attnflow.errors import SentenceError, SettingsError

_FORMS = "a word's index or a span within its text, or a word that is there once"

_SPAN = re.compile(r"[\[(]?\s*([0-9]{1,9})\s*[-:,]\s*([0-9]{1,9})\s*[\])]?")


def parse_target(given: str, indent: int = 0) -> Target | None:
    """An index or a span. `indent` is the space that was stripped from the text's start.

    >>> parse_target("3"), parse_target("[4, 9]"), parse_target("Paris")
    (3, (4, 9), None)
    """
    if match := re.fullmatch(r"([0-9]{1,9})(\.0)?", given := given.strip()):
        return int(match[1])
    if (match := _SPAN.fullmatch(given)) and indent <= int(match[1]) < int(match[2]):
        return int(match[1]) - indent, int(match[2]) - indent
    return None


def _unique_span(phrase: str, text: str, start: int = 0) -> Target:
    """The span of a phrase. Raises `SentenceError` unless it occurs exactly once."""
    places = occurrences(phrase, text, start)
    if len(places) == 1:
        return places[0]
    if not places:
        raise SentenceError(f"is not {_FORMS}" if phrase.strip() else "is missing")
    spans = " or ".join(f"{a - start}:{b - start}" for a, b in places[:3])
    raise SentenceError(f"is in its text {len(places)} times; give a span, such as {spans}")


def _check_span(target: Target, text: str) -> Target:
    if not isinstance(target, int) and target[1] > len(text):
        raise SentenceError(f"is not {_FORMS}")
    return target


def place_target(
    given: str, text: str, first: str | None, indent: int, in_second: bool
) -> tuple[Target | None, str | None]:
    """A record's target, and what is wrong with it, if anything.

    `first` is the first text of a pair, or the only one; None if the record has failed already.
    """
    target = parse_target(given, indent)
    try:
        if first is not None and target is None:
            target = _unique_span(given, text, in_second * (len(first) + 1))
        elif first is not None and target is not None and in_second:
            target = _after_first(first, target)
        return target and _check_span(target, text), None
    except SentenceError as fault:
        return target, str(fault)


def _after_first(first: str, target: Target) -> Target:
    """A target in the second text of a pair, counted from the start of the first."""
    if isinstance(target, int):
        return target + len(split_words(first))
    return target[0] + len(first) + 1, target[1] + len(first) + 1


def find_target(word: object, text: str) -> Target:
    """The target of `--word`. A string of digits may be an index, or a word of the text."""
    given = str(word)
    try:
        target = parse_target(given)
        if target is None or not (isinstance(word, str) and occurrences(given, text)):
            return _unique_span(given, text) if target is None else _check_span(target, text)
        words, typed = split_words(text), _unique_span(given, text)
        if isinstance(target, int) and target < len(words) and words[target].form != given:
            spans = "{}:{} for that, or {}:{}".format(*typed, *words[target][1:3])  # type: ignore[misc]
            raise SentenceError(f"is a word of the text and an index; give {spans} for the index")
        return typed
    except SentenceError as error:
        raise SettingsError(f"--word {given[:60]!r} {error}.") from None
