"""Parses a target, which is given as a word, a word's index, or a span of characters."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from attnflow.core.text.records import Target
from attnflow.core.text.words import occurrences, split_words
from attnflow.errors import SentenceError, SettingsError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.values import as_option

_FORMS = "a word's index or a span within its text, or a word that is there once"

_SPAN = re.compile(r"[\[(]?\s*([0-9]{1,9})\s*[-:,]\s*([0-9]{1,9})\s*[\])]?")
# pandas writes [4.0, 8.0] in a column with gaps, and NumPy [4. 8.].
_LISTED_SPAN = re.compile(r"[\[(]\s*([0-9]{1,9})(?:\.0*)?[,\s]+([0-9]{1,9})(?:\.0*)?\s*[\])]")


class Origin(NamedTuple):
    """The part of a text that a record's numbers count from, and its words are looked for in."""

    start: int = 0
    end: int | None = None
    indent: int = 0  # The space that was stripped from that part's start, and that offsets count.
    doubt: str | None = None  # If the part is only a guess: why, and what would settle it.
    offsets_doubt: str | None = None  # The same, where it concerns only offsets of characters.


WHOLE_TEXT = Origin()


class UnknownOriginError(SentenceError):
    """Numbers were given, and it is not known what they count from."""


def parse_target(given: str) -> Target | None:
    """An index or a span.

    >>> parse_target("3"), parse_target("[4, 9]"), parse_target("[4. 9.]"), parse_target("Paris")
    (3, (4, 9), (4, 9), None)
    """
    if match := re.fullmatch(r"([0-9]{1,9})(\.0)?", given := given.strip()):
        return int(match[1])
    match = _SPAN.fullmatch(given) or _LISTED_SPAN.fullmatch(given)
    if match and int(match[1]) < int(match[2]):
        return int(match[1]), int(match[2])
    return None


def place(given: Any, text: str, origin: Origin, *, words_first: bool) -> Target:
    """A place in the whole text. With `words_first`, a string such as "3" or "10:30" that stands
    in the text means those words. Raises `SentenceError` with what is wrong with `given`.
    """
    given = parsed if isinstance(parsed := parse_cell(given), dict) else given
    typed, upto = as_option(given), text[: origin.end]
    target = parse_target(typed)
    is_word = words_first and isinstance(given, str) and occurrences(typed, upto, origin.start)
    if target is None or is_word:
        return _unique_span(typed, upto, origin.start)
    if origin.doubt:
        raise UnknownOriginError(origin.doubt)
    if isinstance(target, int):
        return _word(target, text, origin)
    if origin.offsets_doubt:
        raise UnknownOriginError(origin.offsets_doubt)
    start, end = (origin.start + each - origin.indent for each in target)
    if start < origin.start or end > len(upto):
        raise SentenceError(f"is not {_FORMS}")
    if isinstance(given, Mapping):
        _check_words(given.get("text"), text[start:end])
        _check_decoded_words(given.get("word"), text[start:end])
    return start, end


def _word(index: int, text: str, origin: Origin) -> Target:
    """A field of a prompt may begin or end inside a word of the whole, so it gives a span."""
    if origin.end is None:
        return index + len(split_words(text[: origin.start]))
    words = split_words(text[origin.start : origin.end])
    if index >= len(words):
        raise SentenceError("is past its last word")
    return origin.start + words[index].start, origin.start + words[index].end


def _check_words(quoted: Any, found: str) -> None:
    """Annotation tools repeat a span's words. Label Studio writes a line break in them as \\n."""
    if isinstance(quoted, str):
        first, second = (re.sub(r"\s|\\n", "", each) for each in (quoted, found))
        if first != second:
            raise SentenceError(f"quotes {quoted[:40]!r}, but its offsets give {found[:40]!r}")


def _check_decoded_words(decoded: Any, found: str) -> None:
    """A pipeline decodes a span's tokens, which may have lost their case and their accents."""

    def letters(text: str) -> str:
        return re.sub("[^a-z0-9]", "", unicodedata.normalize("NFKD", text.casefold()))

    is_known = isinstance(decoded, str) and "unk" not in letters(decoded)
    if is_known and letters(decoded) != letters(found):
        raise SentenceError(f"quotes {decoded[:40]!r}, but its offsets give {found[:40]!r}")


def _unique_span(phrase: str, text: str, start: int = 0) -> Target:
    """The span of a phrase. Raises `SentenceError` unless it occurs exactly once."""
    places = occurrences(phrase, text, start)
    if len(places) == 1:
        return places[0]
    if not places:
        raise SentenceError(f"is not {_FORMS}" if phrase.strip() else "is missing")
    spans = " or ".join(f"{a - start}:{b - start}" for a, b in places[:3])
    raise SentenceError(f"is in its text {len(places)} times; give a span, such as {spans}")


def find_target(word: object, text: str) -> Target:
    """The target of `--word`. A string of digits may be an index, or a word of the text."""
    given = str(word)
    try:
        target = parse_target(given)
        if target is None or not (isinstance(word, str) and occurrences(given, text)):
            return place(given, text, WHOLE_TEXT, words_first=False)
        words, typed = split_words(text), _unique_span(given, text)
        if isinstance(target, int) and target < len(words) and words[target].form != given:
            spans = "{}:{} for that, or {}:{}".format(*typed, *words[target][1:3])  # type: ignore[misc]
            raise SentenceError(f"is a word of the text and an index; give {spans} for the index")
        return typed
    except SentenceError as error:
        raise SettingsError(f"--word {given[:60]!r} {error}.") from None
