"""Tracing the tokens of a templated conversation back to its messages.

The template is applied twice: to the messages, and to short placeholders for them. The text between
the placeholders is the template's own, and the rest of the real result comes from the messages.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from attnflow.attention.tokenizing.next_words import Span, trimmed
from attnflow.core.text.answers import TEMPLATE
from attnflow.core.text.records import Turn
from attnflow.errors import SentenceError

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_REWRITTEN = (
    "the chat template rewrites its text, so words cannot be traced; take out what it changes, "
    "such as a <think> block"
)


def placeholder(number: int) -> str:
    """A placeholder for a message's content, in private-use characters that no text has."""
    return f"\ue000{number}\ue001"


class _MessageSpan(NamedTuple):
    start: int
    role: str
    sources: Sequence[int]  # For each of its characters there, the offset in the record's text.


class MessageSpans:
    def __init__(
        self, templated: str, marked: str, record_text: str, turns: Sequence[Turn]
    ) -> None:
        opening, *rest = _PLACEHOLDER.split(marked)
        filled = {n for n, turn in enumerate(turns) if turn.start < turn.end}
        if lost := filled - set(map(int, rest[::2])):
            raise SentenceError(f"the chat template leaves out its {turns[min(lost)].role} message")
        self._record_text, self._spans, at = record_text, list[_MessageSpan](), len(opening)
        if not templated.startswith(opening):
            raise SentenceError(_REWRITTEN)
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            turn = turns[int(number)]
            forms = (
                form
                for form in _forms(record_text, turn)
                if templated.startswith(form[0] + after, at)
            )
            if not (form := next(forms, None)):
                raise SentenceError(_REWRITTEN)
            written, sources = form
            self._spans += [_MessageSpan(at, turn.role, sources)] * bool(written)
            at += len(written) + len(after)
        if at != len(templated):
            raise SentenceError(_REWRITTEN)

    def trace(self, offsets: Iterable[Span]) -> tuple[list[Span | None], list[str]]:
        """Each token's span in the record's text, and its role. Template tokens have no span."""
        starts = [message.start for message in self._spans]
        spans: list[Span | None] = []
        roles = []
        for start, end in offsets:
            span, role = None, TEMPLATE
            if index := bisect_left(starts, end):
                shift, message_role, sources = self._spans[index - 1]
                first, stop = max(start - shift, 0), min(end - shift, len(sources))
                if first < stop:
                    span = trimmed(self._record_text, (sources[first], sources[stop - 1] + 1))
                    role = message_role
                elif first == stop < len(sources):  # A token of bare space, with no width.
                    span, role = (sources[first], sources[first]), message_role
            spans.append(span)
            roles.append(role)
        return spans, roles


def _forms(record_text: str, turn: Turn) -> Iterator[tuple[str, Sequence[int]]]:
    """How a template may write a message: as it is, trimmed, or (a tool's result) within JSON."""
    whole = record_text[turn.start : turn.end]
    for kept in (whole, whole.rstrip(), whole.lstrip(), whole.strip()):
        start = turn.start + whole.index(kept)
        yield kept, range(start, start + len(kept))
    escaped = [json.dumps(character, ensure_ascii=False)[1:-1] for character in whole]
    yield "".join(escaped), [n for n, each in enumerate(escaped, turn.start) for _ in each]
