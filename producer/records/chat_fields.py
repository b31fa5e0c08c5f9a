"""A record's conversation and answer, with the system prompt and tools that stand beside them."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from attnflow.core.text.answers import ASSISTANT
from attnflow.core.text.records import Record, text_fault
from attnflow.errors import CorpusError, SentenceError
from attnflow.producer.fields.nested import ABSENT, look_up, prefixes
from attnflow.producer.fields.values import as_text
from attnflow.producer.options import Reading
from attnflow.producer.records import messages


class Chat(NamedTuple):
    record: Record  # It has only the conversation and the answer, or an error.
    # Where a plain text starts, after any system prompt. None for a list of several messages.
    start: int | None = 0


class ChatFields(NamedTuple):
    reading: Reading
    source: str
    answer: str | None
    system: str | None  # The --system-field.
    unread: Collection[str]  # In lower case: the fields that are in the text already, or ignored.

    def read(self, name: str | None, text: Any, fields: Mapping[Any, Any]) -> Chat:
        """`text` is the value of the field `name`, or what the --prompt has built."""
        is_own = self.answer is not None and self.answer == name
        try:
            if not self.reading.prompt and messages.is_conversation(text):
                if self.reading.pair_field or not self.reading.chat:
                    raise SentenceError("it is a list of messages; give --chat, and no pair")
                beside = self._beside(name, fields)
                found = messages.read_conversation(text, beside, answered=is_own)
                chat = Chat(_with_context(found, beside), None if len(found.turns or ()) > 1 else 0)
            elif is_own:
                raise SentenceError("to hold its own answer, it must be a --chat's messages")
            elif self.reading.chat and not text_fault(text):
                chat = self._user_turn(text, self._beside(name, fields))
            else:
                chat = Chat(Record(""))
            if self.answer and not is_own:
                return chat._replace(record=self._answered(chat.record, name, fields))
        except SentenceError as error:
            return Chat(Record("", error=str(error)))
        return chat

    def _user_turn(self, text: str, beside: dict[str, Any]) -> Chat:
        named = [key for key in messages.SYSTEM_FIELDS if beside.get(key) not in (None, "", [])]
        if not named:
            return Chat(_with_context(Record("", chat=messages.read_context(beside)), beside))
        if not self.system:  # Beside a plain text, `system` often names a program.
            raise CorpusError(
                f"{self.source}: cannot tell whether its field `{named[0]}` is a system prompt. "
                f"Give --system-field {named[0]} if it is, or else --ignore-field {named[0]}."
            )
        found = messages.read_conversation([{"role": "user", "content": text}], beside)
        return Chat(_with_context(found, beside), len(found.text) - len(text))

    def _beside(self, name: str | None, fields: Mapping[Any, Any]) -> dict[str, Any]:
        """What the template reads besides the messages, from each object that holds them."""
        beside: dict[str, Any] = {}
        for key in messages.CONTEXT_FIELDS:
            if self.system and key in messages.SYSTEM_FIELDS:
                continue
            values = list(self._values(key, name, fields))
            if any(value != values[0] for value in values):
                raise SentenceError(f"it has two different fields `{key}`; --ignore-field one")
            beside |= {key: values[0]} if values else {}
        return beside | ({"system": fields.get(self.system)} if self.system else {})

    def _values(self, key: str, name: str | None, fields: Mapping[Any, Any]) -> Iterator[Any]:
        outers = prefixes(name)[1:] if name else []
        for path in [key, *(f"{outer}.{key}" for outer in outers)]:
            value = ABSENT if path.casefold() in self.unread else look_up(fields, path)
            if value is not ABSENT and value not in (None, "", []):
                yield value

    def _answered(self, found: Record, name: str | None, fields: Mapping[Any, Any]) -> Record:
        """Space in front of an answer is part of it, as the indentation of code is."""
        answer = messages.read_answer(fields.get(self.answer))
        answer = as_text(answer).rstrip() if isinstance(answer, str | int | float) else answer
        if fault := text_fault(answer):
            return found._replace(error=f"as to its {self.answer}, {fault}")
        answer = answer.lstrip() if self.reading.chat else answer
        last = found.turns[-1] if found.turns else None
        if last and last.role == ASSISTANT and found.text[last.start :].strip() == answer:
            return found._replace(error=f"it ends with its answer; give --answer-field {name}")
        return found._replace(answer=answer)


def _with_context(record: Record, beside: Mapping[str, Any]) -> Record:
    """It is stored, so that a counterfactual can be given the same."""
    return record._replace(context=json.dumps(beside, default=str))


def conversation_answer(path: str, texts: Collection[str | None]) -> str:
    """`messages[-1].content` means `messages`: the model must not read that message twice."""
    for name in filter(None, texts):
        if path.casefold().startswith(f"{name.casefold()}["):
            if re.fullmatch(r"\[-1\](\.content|\.value)?", path[len(name) :].casefold()):
                return name
            raise CorpusError(
                f"--answer-field {path} is inside the conversation, so the model would read "
                f"it twice. Give --answer-field {name} to explain the last message."
            )
    return path
