"""From a file's rows to sentences: which field is the text, the id and the target."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from attnflow.core.text.answers import ASSISTANT
from attnflow.core.text.records import UNSTORABLE, Record, text_fault
from attnflow.errors import CorpusError, SentenceError
from attnflow.producer.fields.nested import ABSENT, look_up
from attnflow.producer.fields.values import DEEPEST, as_text, as_typed, plain
from attnflow.producer.options import Reading
from attnflow.producer.readers.decoding import check_size
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.table import is_empty
from attnflow.producer.records.field_names import FieldNames
from attnflow.producer.records.messages import (
    is_conversation,
    read_answer,
    read_context,
    read_conversation,
    system_prompt,
    without_null_keys,
)
from attnflow.producer.records.prompt_fields import PromptFields
from attnflow.producer.records.targets import place_target

# The fields of a file are those of its first rows, since one row may lack some.
_SAMPLE_ROWS = 100
_TOO_DEEP = "<nested too deeply>"
_as_meta = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
# In JSON a NUL is escaped, and so is any backslash of the text's own.
_UNSTORABLE_JSON = re.compile(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udfff]")
_NO_CHAT = Record("")
_TYPED = ("label", "versus", "evidence")  # What a record takes from a field, as it stands.


def to_records(
    rows: Iterator[Row],
    source: str | None,
    reading: Reading,
    shared: Mapping[str, Any] | None = None,
) -> Iterator[list[Record]]:
    """Each row's sentences. Their `record` is left for the caller to number.

    `shared` are fields that every row has besides its own.
    """
    rows = map(_with_named_messages, rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if sample:
        fields = _Fields(sample, source, reading, shared or {})
        yield from map(fields.records, chain(sample, rows))


def _with_named_messages(row: Row) -> Row:
    bare = isinstance(row.content, list) and is_conversation(row.content)
    return row._replace(content={"messages": row.content}) if bare else row


class _Fields:
    def __init__(
        self, sample: Sequence[Row], source: str | None, reading: Reading, shared: Mapping[str, Any]
    ) -> None:
        self._source, self._label = source, source or "The corpus"
        self._reading, self._shared = reading, shared
        sound = [row for row in sample if not row.error]
        if not sound and len(sample) > 1:
            raise CorpusError(
                f"{self._label}, line {sample[0].line}: {sample[0].error}; the next records "
                "are no better. Check --format."
            )
        self._names = names = FieldNames(sound, shared, self._label)
        if reading.chat and names.matches("role") and names.matches("content"):
            raise CorpusError(
                f"{self._label} has a record for each message. Give each conversation one record: "
                '{"messages": [...]}.'
            )
        self._pair, self._target = self._find("pair_field"), self._find("target_field")
        self._typed = {
            key: names.find(f"{key}_field", name)
            for key in _TYPED
            if (name := getattr(reading, f"{key}_field"))
        }
        self._answer = self._find("answer_field")
        if reading.answer_file:  # Each row's line of that file passes for one of its fields.
            self._answer = "line in the --answer-file"
        treebank = any(row.words for row in sound)
        usual_id = "sent_id" if treebank else sample[0].id_field
        plain_ids = names.matches(usual_id) if len(names.own) > 1 else []
        self._id = self._find("id_field") or next(iter(plain_ids), None)
        self._prompt = PromptFields(names, self._label, reading) if reading.prompt else None
        self._texts: list[str | None] = [names.find("text_field", n) for n in reading.text_field]
        if not self._texts:
            taken = (self._pair, self._target, self._answer, *self._typed.values())
            self._texts = [None if self._prompt else names.plain_text(reading, taken)]
        if reading.chat and self._answer:
            self._answer = self._conversation_answer(self._answer)
        self._used = {*self._texts, self._pair, self._id, self._answer}
        self._decodable = self._used | {*(self._prompt.names.values() if self._prompt else ())}
        for key in self._typed.keys() & {"label", "versus"}:
            reading.class_fields.update(names.class_fields(f"{key}_field", self._typed[key]))
        if self._pair and self._target and not reading.target_in:
            reading.warn(
                f"{self._target} counts from the start of the first text. If it counts from "
                f"{self._pair}, give --target-in second; --dry-run shows the targets."
            )

    def _conversation_answer(self, path: str) -> str:
        """`messages[-1].content` means `messages`: the model must not read that message twice."""
        for name in filter(None, self._texts):
            if path.casefold().startswith(f"{name.casefold()}["):
                if re.fullmatch(r"\[-1\](\.content|\.value)?", path[len(name) :].casefold()):
                    return name
                raise CorpusError(
                    f"--answer-field {path} is inside the conversation, so the model would read "
                    f"it twice. Give --answer-field {name} to explain the last message."
                )
        return path

    def records(self, row: Row) -> list[Record]:
        fields: dict[Any, Any] = {self._answer: row.answer} if self._reading.answer_file else {}
        if row.error or not isinstance(row.content, Mapping):
            fields[None] = self._plain(self._decoded(row.content))
            return [self._record(row, None, fields, None, {})]
        given = self._values(row.content)
        added = self._names.class_names(given)
        given |= added
        others = {
            name: value.strip() if row.padded and isinstance(value, str) else value
            for name, value in given.items()
            if name not in self._used
            and value is not None
            # The name of a class is stored only beside its number.
            and not (name in added and self._names.added[name] in self._used)
        }
        for path in self._names.nested:
            try:
                if (value := look_up(given, path)) is not ABSENT:
                    fields[path] = self._plain(value)
            except SentenceError as fault:
                row = row._replace(error=str(fault))
        fields = given | fields
        identity = fields.get(self._id) if self._id else None
        identity = identity if identity is None else as_text(identity).strip()
        return [self._record(row, name, fields, identity, others) for name in self._texts]

    def _values(self, content: Mapping[Any, Any]) -> dict[str, Any]:
        fields = {**self._shared, **{str(name): value for name, value in content.items()}}
        for name, value in fields.items():
            if isinstance(value, bytes):
                fields[name] = self._from_binary(name, value)
            elif not isinstance(value, str | int):
                fields[name] = self._plain(value)
        return fields

    def _record(
        self,
        row: Row,
        name: str | None,
        fields: Mapping[Any, Any],
        identity: str | None,
        others: dict[str, Any],
    ) -> Record:
        parts, indent, error = self._parts(row, name, fields)
        chat_input = [None if self._prompt else parts[0], fields]
        if row.from_arrow and self._reading.chat:
            chat_input = without_null_keys(chat_input)
        chat = self._chat(name, *chat_input)
        if chat.turns:
            parts[0] = chat.text
        error = error or chat.error or text_fault(parts[0])
        if not error and len(parts) > 1 and (fault := text_fault(parts[1])):
            error = f"as to its {self._pair}, {fault}"
        text = "\n".join(["" if part is None else as_text(part) for part in parts])
        meta, given_meta = _as_meta(others) if others else None, None
        if added := self._names.added:
            given_meta = _as_meta({key: value for key, value in others.items() if key not in added})
        sizes = len(text), len(meta or ""), len(identity or ""), len(chat.answer or "")
        check_size(max(sizes), self._label, row.line)
        if UNSTORABLE.search(identity or "") or _UNSTORABLE_JSON.search(meta or ""):
            error = error or "another of its fields holds a NUL, or is not valid text"
            identity = meta = None
        target = None
        if self._target:
            given, in_second = (
                as_typed(fields.get(self._target)),
                self._reading.target_in == "second",
            )
            target, fault = place_target(
                given, text, None if error else parts[0], indent, in_second
            )
            error = error or (fault and f"its {self._target} {fault}")
            if self._prompt and not in_second:
                self._prompt.warn_of_place(self._target, given)
        typed: dict[str, Any] = {
            key: as_typed(fields.get(name)) for key, name in self._typed.items()
        }
        for key, field in self._typed.items():
            if not typed[key] and not error:
                error = f"its {field} is missing"
            if key != "evidence" and isinstance(fields.get(field), list | dict) and not error:
                error = f"its {field} holds several values, not one label"
        if self._prompt and "evidence" in typed:
            self._prompt.warn_of_place(self._typed["evidence"], typed["evidence"])
        typed |= {"answer": chat.answer, "turns": chat.turns, "chat": chat.chat}
        return Record(
            UNSTORABLE.sub("\ufffd", text),
            source=self._source,
            line=row.line,
            field=name and UNSTORABLE.sub("\ufffd", name),
            external_id=identity,
            meta=meta,
            given_meta=meta and given_meta,
            error=error,
            second=len(parts[0]) + 1 if len(parts) > 1 and not error else None,
            target=target,
            words=row.words if name == "text" and not (self._pair or error) else None,
            **({} if error else typed),
        )

    def _parts(
        self, row: Row, name: str | None, fields: Mapping[Any, Any]
    ) -> tuple[list[Any], int, str | None]:
        """The text with any second text, the indent, and any fault.

        The indent is the space that was stripped from the start of the text that targets count in.
        """
        parts: list[Any] = [fields.get(name), fields.get(self._pair)][: 1 + bool(self._pair)]
        indent, in_second, error = 0, self._reading.target_in == "second", row.error
        if row.padded:  # A spreadsheet turns a sentence such as 2004 into a number.
            parts = [part if part is None else as_text(part) for part in parts]
            counted = parts[in_second] or ""
            indent = len(counted) - len(counted.lstrip())
            parts = [part and part.strip() for part in parts]
        if self._prompt and not error:
            try:
                parts[0] = self._prompt.fill(fields, padded=row.padded).text
            except SentenceError as fault:
                error = str(fault)
        # A record that lacks the field altogether, or whose target would lie in it, still fails.
        has_empty_pair = self._pair and self._pair in fields and is_empty(parts[1])
        if has_empty_pair and not in_second and not (error or text_fault(parts[0])):
            self._reading.warn(
                f"{self._label}: where {self._pair} is empty, the record is one text, not a pair."
            )
            parts.pop()
        return parts, indent, error

    def _chat(self, name: str | None, text: Any, fields: Mapping[Any, Any]) -> Record:
        """What is particular to a prompt: any turns and any answer, or else an error."""
        found, own = _NO_CHAT, self._answer is not None and self._answer == name
        try:
            if is_conversation(text) and (self._reading.chat or not isinstance(text, str)):
                if self._pair or not self._reading.chat:
                    raise SentenceError("it is a list of messages; give --chat, and no pair")
                found = read_conversation(text, self._unused(fields), answered=own)
            elif self._reading.chat:
                found = self._user_turn(self._unused(fields))
            elif is_conversation(text):
                self._reading.warn(f"{self._label} seems to hold messages, which take --chat.")
            if own and not found.turns:
                raise SentenceError("to hold its own answer, it must be a --chat's messages")
            if not self._answer or own:
                return found
            answer = read_answer(fields.get(self._answer))
        except SentenceError as error:
            return Record("", error=str(error))
        answer = as_text(answer).strip() if isinstance(answer, str | int | float) else answer
        if fault := text_fault(answer):
            return found._replace(error=f"as to its {self._answer}, {fault}")
        last = found.turns[-1] if found.turns else None
        if last and last.role == ASSISTANT and found.text[last.start :].strip() == answer:
            return found._replace(
                error=f"its last message is its answer already; give --answer-field {name}"
            )
        return found._replace(answer=answer)

    def _user_turn(self, fields: Mapping[Any, Any]) -> Record:
        if system_prompt(fields):  # Beside a plain text, the field often names a program.
            self._reading.warn(
                f"{self._label}: the field `system` is a system prompt only beside a list of "
                "messages. Beside a plain text it goes to `meta`, and the model does not read it."
            )
        return Record("", chat=read_context(fields))

    def _unused(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        """The fields that a chat template may get, since they are not in the text already."""
        return {name: value for name, value in fields.items() if name not in self._decodable}

    def _from_binary(self, name: str, value: bytes) -> Any:
        """An id that is no text, such as a UUID, is written in hexadecimal."""
        if name not in self._decodable:
            self._reading.warn(f"{self._label}: leaving out the binary field {name[:40]!r}.")
            return None
        decoded = self._decoded(value)
        return value.hex() if name == self._id and text_fault(decoded) else decoded

    def _decoded(self, value: Any) -> Any:
        """Older writers of Parquet store text as bare bytes."""
        if isinstance(value, bytes):
            with suppress(UnicodeError):
                return value.decode(self._reading.encoding or "utf-8", "surrogateescape")
        return value

    def _plain(self, value: Any) -> Any:
        return plain(value, self._too_deep)

    def _too_deep(self) -> str:
        self._reading.warn(
            f"{self._label} nests fields over {DEEPEST} deep; what lies below is stored as "
            f"{_TOO_DEEP!r}."
        )
        return _TOO_DEEP

    def _find(self, option: str) -> str | None:
        name = getattr(self._reading, option)
        return None if name is None else self._names.find(option, name)
