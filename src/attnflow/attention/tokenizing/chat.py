"""Tokenizes a record with its chat template, as transformers' `apply_chat_template` does."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from attnflow.attention.tokenizing.chat_tracing import MessageSpans, placeholder
from attnflow.attention.tokenizing.next_words import Span
from attnflow.core.options.settings import Settings
from attnflow.core.options.template_options import template_variables
from attnflow.core.text.answers import ASSISTANT
from attnflow.core.text.records import ChatExtras, Record, Turn
from attnflow.errors import ModelError, SentenceError, SettingsError, first_line

log = logging.getLogger(__name__)

# For templates that tell the model the date: the same command must give the same tokens.
_TODAY = date(2025, 1, 1)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANSWER = "\ue002answer"
_SHORTEST_MARKER = 6  # Shorter template text could occur in any message by chance.

Messages = list[dict[str, Any]]


class Templated(NamedTuple):
    text: str
    gap: str | None  # Whitespace that begins the answer's first token. None after a prefill.
    ids: list[int]
    spans: list[Span | None]  # Each token's character span in `record.text`, if it has one.
    roles: list[str]


class _Template:
    def __init__(self, source: str) -> None:
        self.source = _ASKS_THE_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        self.words = frozenset(re.findall(r"\w+", source))  # Includes every variable that it reads.


class Chat:
    def __init__(self, backend: Any, settings: Settings) -> None:
        try:
            source = backend.get_chat_template()
        except ValueError:
            raise ModelError(
                f"{settings.model} has no chat template; choose its instruction-tuned version, or "
                "leave out --chat."
            ) from None
        self.digest = "sha256:" + hashlib.sha256(source.encode()).hexdigest()[:16]
        self._backend, self._plain = backend, _Template(source)
        self._with_tools = _Template(backend.get_chat_template(tools=[]))  # May be a separate one.
        self._variables = template_variables(settings.template_option)
        self._warned: set[str] = set()
        if unknown := self._variables.keys() - self._plain.words - self._with_tools.words:
            raise SettingsError(
                f"The chat template of {settings.model} has no variable {min(unknown)!r}; check "
                "--template-option."
            )

    def encode(self, record: Record, *, answered: bool = False) -> Templated:
        """Tokenize the prompt. If `answered`, it ends where the template puts a finished answer."""
        extras: ChatExtras = json.loads(record.chat or "{}")
        turns = record.turns or (Turn("user", 0, len(record.text)),)
        others = extras.get("messages") or [{}] * len(turns)
        passages, contents = self._divide(record, turns)
        messages = [
            {"role": turn.role, "content": content} | more
            for turn, (content, _), more in zip(turns, contents, others, strict=True)
        ]
        # Empty content stays empty, since a template may ask whether there is any.
        marked = [
            message | {"content": message["content"] and mark}
            for message, (_, mark) in zip(messages, contents, strict=True)
        ]
        given = {name: value for name in ("tools", "documents") if (value := extras.get(name))}
        variables = self._variables | given
        self._refuse_templated(record.text)
        continues = extras.get("continues", False)
        (text, gap), (frame, _) = (
            self._prompt(each, variables, continues, answered) for each in (messages, marked)
        )
        self._require_reading(text, messages, given, continues, answered)
        text, frame = self._finished(text, record), self._finished(frame, record)
        message_spans = MessageSpans(text, frame, record.text, passages)
        (pieces,) = self._backend([text], add_special_tokens=False, verbose=False).encodings
        spans, roles = message_spans.trace(pieces.offsets)
        if continues:
            self._warn(
                "A conversation ends in the assistant's message, so the model continues that "
                "message. To explain the message itself, name its field as --answer-field too."
            )
        return Templated(text, gap, pieces.ids, spans, roles)

    def _divide(
        self, record: Record, turns: Sequence[Turn]
    ) -> tuple[Sequence[Turn], list[tuple[str, str]]]:
        """The passages to trace, and each message's content: as it is, and as placeholders."""
        return turns, [(record.text[a:b], placeholder(n)) for n, (_, a, b) in enumerate(turns)]

    def _finished(self, templated: str, record: Record) -> str:
        """The text to tokenize."""
        return templated

    def _refuse_templated(self, text: str) -> None:
        """The template's closing words, such as "Assistant:", are harmless inside a text."""
        tokens, closing = self._markers
        found = [token for token in tokens if token in text]
        if found or (closing and text.rstrip().endswith(closing)):
            raise SentenceError(
                f"it holds {[*found, closing][0]!r}, which the chat template adds too; if it is "
                "templated already, give --no-special-tokens in place of --chat"
            )

    def _require_reading(
        self, text: str, messages: Messages, given: dict[str, Any], continues: bool, answered: bool
    ) -> None:
        """Raise if the prompt is the same without the record's tools, documents or calls."""

        def is_same(messages: Messages, kept: dict[str, Any]) -> bool:
            with suppress(SentenceError):
                return (
                    self._prompt(messages, self._variables | kept, continues, answered)[0] == text
                )
            return False

        for name in given:
            if is_same(messages, given | {name: None}):
                raise SentenceError(
                    f"the chat template ignores its `{name}`; choose a model whose template reads "
                    f"them, put them in the text, or give --ignore-field {name}"
                )
        uncalled = [{k: v for k, v in each.items() if k != "tool_calls"} for each in messages]
        if uncalled != messages and is_same(uncalled, given):
            raise SentenceError(
                "the chat template ignores its `tool_calls`; choose a model whose template reads "
                "them, or write each call as its message's text"
            )

    def _prompt(
        self, messages: Messages, variables: dict[str, Any], continues: bool, answered: bool
    ) -> tuple[str, str | None]:
        """The text that the model continues, and any whitespace between that and an answer."""
        if continues:
            return self._render(messages, variables, continue_final_message=True), None
        prompt = self._render(messages, variables, add_generation_prompt=True)
        if not answered:
            return prompt, ""
        # A reasoning model's template may open a finished answer differently from a new one.
        whole = self._render([*messages, {"role": ASSISTANT, "content": _ANSWER}], variables)
        if _ANSWER not in whole:
            raise SentenceError("the chat template leaves out its answer")
        before = whole.rpartition(_ANSWER)[0]
        gap = before.removeprefix(prompt)
        before, gap = (prompt, gap) if gap.isspace() else (before, "")
        bare = before.rstrip(" ")
        return bare, before[len(bare) :] + gap

    def _render(self, messages: Messages, variables: dict[str, Any], **ending: bool) -> str:
        source = self._template(variables).source
        try:
            return str(
                self._backend.apply_chat_template(
                    messages, tokenize=False, chat_template=source, **ending, **variables
                )
            )
        except Exception as error:
            if all(message["content"] is not None for message in messages):
                raise SentenceError(f"the chat template refuses it: {first_line(error)}") from None
        # Many templates fail on a tool call's null content, so retry with an empty string.
        filled = [message | {"content": message["content"] or ""} for message in messages]
        return self._render(filled, variables, **ending)

    def _template(self, variables: dict[str, Any]) -> _Template:
        return self._with_tools if variables.get("tools") else self._plain

    @cached_property
    def _markers(self) -> tuple[list[str], str]:
        """What the template puts around a message: its special tokens, and its closing text."""
        with suppress(SentenceError):
            alone = [{"role": "user", "content": placeholder(0)}]
            frame = self._render(alone, self._variables, add_generation_prompt=True)
            added = self._backend.added_tokens_decoder.values()
            markers = [each.content for each in added if each.special and each.content in frame]
            closing = frame.rpartition(placeholder(0))[2].strip()
            return markers, closing if len(closing) >= _SHORTEST_MARKER else ""
        return [], ""

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
