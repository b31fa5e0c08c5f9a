"""A place in a text, as people give it: a word, its index, or a span of characters."""

import re

from attnflow.core.records import Target
from attnflow.core.words import occurrences

TARGET_FORMS = "a word's index or a span within its text, or a word that is there once"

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


def only_place(phrase: str, text: str, start: int = 0) -> Target | None:
    places = occurrences(phrase, text, start)
    return places[0] if len(places) == 1 else None


def fits(target: Target, text: str) -> bool:
    return isinstance(target, int) or target[1] <= len(text)
