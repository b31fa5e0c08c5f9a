"""Turns a reader's rows into `Record`s, by finding the fields with the text, id and target."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from attnflow.core.text.answers import ASSISTANT
from attnflow.core.text.records import UNSTORABLE, Record, Span, text_fault
from attnflow.errors import CorpusError, SentenceError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.nested import ABSENT, look_up
from attnflow.producer.fields.values import MAX_DEPTH, as_option, as_text, compact_json, json_value
from attnflow.producer.options import Reading
from attnflow.producer.readers.decoding import RECORD_LIMIT, check_size
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.table import is_empty
from attnflow.producer.records import messages
from attnflow.producer.records.field_names import FieldNames
from attnflow.producer.records.named_spans import field_spans, named_spans
from attnflow.producer.records.prompt_fields import PromptFields
from attnflow.producer.records.targets import place_target

# The fields of a file are those of its first rows, since one row may lack some.
_SAMPLE_ROWS = 100
_MAPPING = (dict, Mapping)  # The test for a dict is the quicker.
_TOO_DEEP = "<nested too deeply>"
# An escaped NUL (not an escaped backslash followed by u0000), or a lone surrogate.
_UNSTORABLE_JSON = re.compile(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udfff]")


def to_records(
    rows: Iterator[Row], source: str | None, reading: Reading, shared: Mapping[str, Any]
) -> Iterator[list[Record]]:
    """Each row's sentences, not yet numbered. `shared` fields are added to every row."""
    rows = map(_with_named_messages, rows)
    if sample := list(islice(rows, _SAMPLE_ROWS)):
        builder = _RecordBuilder(sample, source, reading, shared)
        yield from map(builder.records, chain(sample, rows))


def _with_named_messages(row: Row) -> Row:
    bare = isinstance(row.content, list) and messages.is_conversation(row.content)
    return row._replace(content={"messages": row.content}) if bare else row


class _RecordBuilder:
    def __init__(
        self, sample: Sequence[Row], source: str | None, reading: Reading, shared: Mapping[str, Any]
    ) -> None:
        self._source, self._label = source, source or "The corpus"
        self._reading, self._shared = reading, shared
        self._in_second = reading.target_in == "second"
        valid = [row for row in sample if not row.error]
        if not valid and len(sample) > 1:
            raise CorpusError(
                f"{self._label}, line {sample[0].line}: {sample[0].error}; the next records "
                "are no better. Check --format."
            )
        self._names = names = FieldNames(valid, shared, self._label)
        if reading.chat and names.matches("role") and names.matches("content"):
            raise CorpusError(
                f"{self._label} has a record for each message. Give each conversation one record: "
                '{"messages": [...]}.'
            )
        self._pair, self._target = self._find("pair_field"), self._find("target_field")
        self._label_fields = {
            key: names.find(f"{key}_field", name)
            for key in ("label", "versus", "evidence")
            if (name := getattr(reading, f"{key}_field"))
        }
        self._answer, self._spans = self._find("answer_field"), self._find("spans_field")
        if reading.answer_file:  # A row's line of that file is treated as a field with this name.
            self._answer = "line in the --answer-file"
        usual_id = "sent_id" if any(row.words for row in valid) else sample[0].id_field
        plain_ids = names.matches(usual_id) if len(names.own) > 1 else []
        self._id = self._find("id_field") or next(iter(plain_ids), None)
        self._prompt = PromptFields(names, self._label, reading) if reading.prompt else None
        self._texts: list[str | None] = [names.find("text_field", n) for n in reading.text_field]
        if not self._texts:
            taken = [self._pair, self._target, self._answer, self._spans]
            taken += self._label_fields.values()
            self._texts = [None if self._prompt else names.default_text_field(reading, taken)]
        if reading.chat and self._answer:
            self._answer = self._conversation_answer(self._answer)
        self._used = {*self._texts, self._pair, self._id, self._answer}
        self._text_and_id = self._used | {*(self._prompt.names.values() if self._prompt else ())}
        for key in self._label_fields.keys() & {"label", "versus"}:
            reading.class_fields.update(names.class_fields(f"{key}_field", self._label_fields[key]))
        extras = (self._pair, self._target, self._answer, self._prompt, self._label_fields)
        self._is_plain = not (any(extras) or reading.chat or reading.spans or names.added)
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
        if row.error or not isinstance(row.content, _MAPPING):
            fields[None] = self._json_value(self._decoded(row.content))
            return [self._record(row, None, fields, {})]
        given = self._values(row.content)
        added = self._names.class_names(given) if self._names.added else {}
        given |= added
        others = {
            name: value.strip() if row.from_table and isinstance(value, str) else value
            for name, value in given.items()
            if name not in self._used
            and value is not None
            # The name of a class is stored only beside its number.
            and not (name in added and self._names.added[name] in self._used)
        }
        for path in self._names.nested:
            try:
                if (value := look_up(given, path)) is not ABSENT:
                    fields[path] = self._json_value(value)
            except SentenceError as fault:
                row = row._replace(error=str(fault))
        return [self._record(row, name, given | fields, others) for name in self._texts]

    def _values(self, content: Mapping[Any, Any]) -> dict[str, Any]:
        fields = {**self._shared, **{str(name): value for name, value in content.items()}}
        for name, value in fields.items():
            if isinstance(value, bytes):
                fields[name] = self._from_binary(name, value)
            elif not isinstance(value, (str, int)):
                fields[name] = self._json_value(value)
        return fields

    def _record(
        self, row: Row, name: str | None, fields: Mapping[Any, Any], others: dict[str, Any]
    ) -> Record:
        """The sentence in the field `name`. `others` are the fields that go to `meta`."""
        identity = fields.get(self._id) if self._id else None
        identity = identity if identity is None else as_text(identity).strip()
        meta, given_meta = compact_json(others) if others else None, None
        if self._is_plain and (plain := self._plain_record(row, name, fields, identity, meta)):
            return plain
        parts, indent, error = self._parts(row, name, fields)
        chat_input: list[Any] = [None if self._prompt else parts[0], fields]
        if row.from_arrow and self._reading.chat:
            chat_input = messages.without_null_keys(chat_input)
        chat = self._chat(name, *chat_input)
        if chat.turns:
            parts[0] = chat.text
        error = error or chat.error or text_fault(parts[0])
        if not error and len(parts) > 1 and (fault := text_fault(parts[1])):
            error = f"as to its {self._pair}, {fault}"
        text = "\n".join(["" if part is None else as_text(part) for part in parts])
        if added := self._names.added:
            given_meta = compact_json(
                {key: value for key, value in others.items() if key not in added}
            )
        sizes = len(text), len(meta or ""), len(identity or ""), len(chat.answer or "")
        check_size(max(sizes), self._label, row.line)
        if UNSTORABLE.search(identity or "") or _UNSTORABLE_JSON.search(meta or ""):
            error = error or "another of its fields holds a NUL, or is not valid text"
            identity = meta = None
        target = None
        if self._target:
            given, first = as_option(fields.get(self._target)), None if error else parts[0]
            target, fault = place_target(given, text, first, indent, self._in_second)
            error = error or (fault and f"its {self._target} {fault}")
            if self._prompt and not self._in_second:
                self._prompt.warn_of_offsets(self._target, given)
        extras: dict[str, Any] = {"answer": chat.answer, "turns": chat.turns, "chat": chat.chat}
        try:
            extras |= self._labels(row, fields)
            if self._reading.spans and not error:
                extras["ranges"] = self._ranges(row, fields, text, indent)
        except SentenceError as problem:
            error = error or str(problem)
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
            **({} if error else extras),
        )

    def _plain_record(
        self,
        row: Row,
        name: str | None,
        fields: Mapping[Any, Any],
        identity: str | None,
        meta: str | None,
    ) -> Record | None:
        """A shortcut to what `_record` returns, if the row is one ordinary text; otherwise None."""
        if not isinstance(text := fields.get(name), str) or row.error or row.words:
            return None
        text = text.strip() if row.from_table else text
        whole = f"{text}{name}{identity}{meta}"
        odd = UNSTORABLE.search(whole) or "\\u0000" in whole or messages.is_conversation(text)
        if odd or not text.strip() or len(whole) > RECORD_LIMIT:
            return None
        return Record(text, self._source, row.line, 0, name, identity, meta)

    def _ranges(
        self, row: Row, fields: Mapping[Any, Any], text: str, indent: int
    ) -> tuple[Span, ...] | None:
        if not self._spans:
            filled = self._prompt and self._prompt.fill(fields, from_table=row.from_table)
            return field_spans(filled.ranges) if filled else None
        if self._prompt:
            self._reading.warn(
                f"Any numbers in {self._spans} count from the start of the whole --prompt."
            )
        try:
            return named_spans(fields.get(self._spans), text, indent * (not self._in_second))
        except SentenceError as fault:
            raise SentenceError(f"its {self._spans} {fault}") from None

    def _labels(self, row: Row, fields: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
        for key, field in self._label_fields.items():
            value = fields.get(field)
            if not as_option(value):
                raise SentenceError(f"its {field} is missing")
            if key != "evidence" and isinstance(value, list | dict):
                raise SentenceError(f"its {field} holds several values, not one label")
            if (
                key == "evidence"
                and row.from_table
                and isinstance(items := parse_cell(value), list)
            ):
                value = items
            if key == "evidence" and self._prompt:
                self._prompt.warn_of_offsets(field, as_option(value))
            yield key, as_option(value)

    def _parts(
        self, row: Row, name: str | None, fields: Mapping[Any, Any]
    ) -> tuple[list[Any], int, str | None]:
        """The text (or the two texts of a pair), the indent, and any error.

        The indent is the number of stripped leading spaces, by which a target's span must shift.
        """
        parts: list[Any] = [fields.get(name), fields.get(self._pair)][: 1 + bool(self._pair)]
        indent, error = 0, row.error
        if row.from_table:  # A spreadsheet turns a sentence such as 2004 into a number.
            parts = [part if part is None else as_text(part) for part in parts]
            counted = parts[self._in_second] or ""
            indent = len(counted) - len(counted.lstrip())
            parts = [part and part.strip() for part in parts]
        if self._prompt and not error:
            try:
                parts[0] = self._prompt.fill(fields, from_table=row.from_table).text
            except SentenceError as fault:
                error = str(fault)
        # A record that lacks the field altogether, or whose target would lie in it, still fails.
        has_empty_pair = self._pair and self._pair in fields and is_empty(parts[1])
        if has_empty_pair and not (self._in_second or error or text_fault(parts[0])):
            self._reading.warn(
                f"{self._label}: where {self._pair} is empty, the record is one text, not a pair."
            )
            parts.pop()
        return parts, indent, error

    def _chat(self, name: str | None, text: Any, fields: Mapping[Any, Any]) -> Record:
        """A partial record with only the conversation and the answer, or with an error."""
        found, own = Record(""), self._answer is not None and self._answer == name
        try:
            if messages.is_conversation(text) and (self._reading.chat or not isinstance(text, str)):
                if self._pair or not self._reading.chat:
                    raise SentenceError("it is a list of messages; give --chat, and no pair")
                found = messages.read_conversation(text, self._unused(fields), answered=own)
            elif self._reading.chat:
                found = self._user_turn(self._unused(fields))
            elif messages.is_conversation(text):
                self._reading.warn(f"{self._label} seems to hold messages, which take --chat.")
            if own and not found.turns:
                raise SentenceError("to hold its own answer, it must be a --chat's messages")
            if not self._answer or own:
                return found
            answer = messages.read_answer(fields.get(self._answer))
        except SentenceError as error:
            return Record("", error=str(error))
        answer = as_text(answer).strip() if isinstance(answer, str | int | float) else answer
        if fault := text_fault(answer):
            return found._replace(error=f"as to its {self._answer}, {fault}")
        last = found.turns[-1] if found.turns else None
        if last and last.role == ASSISTANT and found.text[last.start :].strip() == answer:
            return found._replace(error=f"it ends with its answer; give --answer-field {name}")
        return found._replace(answer=answer)

    def _user_turn(self, fields: Mapping[Any, Any]) -> Record:
        if messages.system_prompt(fields):  # Beside a plain text, the field often names a program.
            self._reading.warn(
                f"{self._label}: the field `system` is a system prompt only beside a list of "
                "messages. Beside a plain text it goes to `meta`, and the model does not read it."
            )
        return Record("", chat=messages.read_context(fields))

    def _unused(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        """The fields that a chat template may get, since they are not in the text already."""
        return {name: value for name, value in fields.items() if name not in self._text_and_id}

    def _from_binary(self, name: str, value: bytes) -> Any:
        """Decode a text or an id, and drop other binary fields. A UUID becomes hexadecimal."""
        if name not in self._text_and_id:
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

    def _json_value(self, value: Any) -> Any:
        return json_value(value, self._too_deep)

    def _too_deep(self) -> str:
        self._reading.warn(
            f"{self._label} nests fields over {MAX_DEPTH} deep; what lies below is stored as "
            f"{_TOO_DEEP!r}."
        )
        return _TOO_DEEP

    def _find(self, option: str) -> str | None:
        name = getattr(self._reading, option)
        return None if name is None else self._names.find(option, name)
