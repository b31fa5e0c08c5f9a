"""A conversation as one text: its messages, with a line break between them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from attnflow.core.answers import ASSISTANT
from attnflow.core.records import Record, Turn, text_fault
from attnflow.errors import SentenceError

_ROLES = ("system", "user", ASSISTANT)
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)


def is_conversation(value: Any) -> bool:
    """A list of messages, or what a table's cell holds for one."""
    if isinstance(value, str):
        return bool(_AS_TEXT.match(value))
    return isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value)


def read_conversation(value: Any, *, answered: bool = False) -> Record:
    """If it is `answered`, its last message is the answer. Raises `SentenceError` with a reason."""
    try:
        messages = [*map(_message, json.loads(value) if isinstance(value, str) else value)]
    except (ValueError, RecursionError) as error:
        if isinstance(error, SentenceError):
            raise
        raise SentenceError("its messages are not valid JSON; write them with json.dumps") from None
    answer = None
    if answered:
        role, answer = messages.pop()
        if role != ASSISTANT or text_fault(answer):
            raise SentenceError("its last message is no answer of the assistant")
    turns: list[Turn] = []
    for role, content in messages:
        start = turns[-1].end + 1 if turns else 0
        turns.append(Turn(role, start, start + len(content)))
    text = "\n".join(content for _, content in messages)
    if fault := text_fault(text):
        raise SentenceError(fault)
    return Record(text, answer=answer, turns=tuple(turns))


def _message(given: Any) -> tuple[str, str]:
    fields = {str(k).casefold(): v for k, v in given.items()} if isinstance(given, Mapping) else {}
    role, content = str(fields.get("role")).strip().casefold(), fields.get("content")
    if isinstance(content, list):  # As multimodal chats have it.
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if role not in _ROLES or not isinstance(content, str):
        raise SentenceError(
            "each of its messages needs a `role` (system, user or assistant), and text as `content`"
        )
    return role, content
