"""A conversation as one text: its messages, with a line break between them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attnflow.core.answers import ASSISTANT
from attnflow.core.records import Record, Turn, text_fault
from attnflow.errors import SentenceError

_ROLES = ("system", "developer", "user", "tool", ASSISTANT)
_SHAREGPT = {"from": "role", "value": "content", "human": "user", "gpt": ASSISTANT}
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""", re.IGNORECASE)


def is_conversation(value: Any) -> bool:
    """A list of messages, or what a table's cell holds for one."""
    if isinstance(value, str):
        return bool(_AS_TEXT.match(value))
    return isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value)


def read_conversation(value: Any, *, answered: bool = False) -> Record:
    """If it is `answered`, its last message is the answer. Raises `SentenceError` with a reason."""
    messages = _messages(value)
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


def read_answer(value: Any) -> Any:
    """A completion is often a list of one message."""
    if not is_conversation(value):
        return value
    (role, content), *more = _messages(value)
    if more or role != ASSISTANT:
        raise SentenceError("its answer is a list of messages, and not just one of the assistant")
    return content


def _messages(value: Any) -> list[tuple[str, str]]:
    listed = _parsed(value) if isinstance(value, str) else value
    return [_message(number, each) for number, each in enumerate(listed, 1)]


def _parsed(text: str) -> Any:
    """pandas writes a list into a cell as Python does."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise SentenceError("its messages are not valid JSON; write them with json.dumps")


def _message(number: int, given: Any) -> tuple[str, str]:
    pairs = given.items() if isinstance(given, Mapping) else ()
    fields = {_SHAREGPT.get(name := str(key).casefold(), name): value for key, value in pairs}
    role, content = str(fields.get("role")).strip().casefold(), fields.get("content")
    role = _SHAREGPT.get(role, role)
    if isinstance(content, list):  # As multimodal chats have it.
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if role not in _ROLES:
        raise SentenceError(f"its message {number} needs a `role`: one of {', '.join(_ROLES)}")
    if not isinstance(content, str):
        raise SentenceError(f"its message {number} needs text as its `content`")
    return role, content
