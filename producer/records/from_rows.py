"""Turns a reader's rows into `Record`s, by finding the fields with the text, id and target."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from attnflow.core.text.records import UNSTORABLE, Record, text_fault
from attnflow.errors import CorpusError, SentenceError
from attnflow.producer.fields.cells import trimmed
from attnflow.producer.fields.nested import ABSENT, SEVERAL, look_up, prefixes
from attnflow.producer.fields.prompt import FieldRange
from attnflow.producer.fields.values import (
    MAX_DEPTH,
    as_option,
    as_text,
    compact_json,
    flattened,
    json_value,
)
from attnflow.producer.options import WHOLE, Reading
from attnflow.producer.readers.decoding import RECORD_LIMIT, check_size
from attnflow.producer.readers.row import Row
from attnflow.producer.readers.table import is_empty
from attnflow.producer.records import messages
from attnflow.producer.records.chat_fields import Chat, ChatFields, conversation_answer
from attnflow.producer.records.field_names import FieldNames
from attnflow.producer.records.label_fields import LabelFields
from attnflow.producer.records.named_spans import field_spans
from attnflow.producer.records.place_fields import PlaceFields, TextLayout
from attnflow.producer.records.prompt_fields import PromptFields
from attnflow.producer.records.targets import parse_target

# The fields of a file are those of its first rows, since one row may lack some.
SAMPLE_ROWS = 100
_MAPPING = (dict, Mapping)  # The test for a dict is the quicker.
_TOO_DEEP = "<nested too deeply>"
# An escaped NUL (not an escaped backslash followed by u0000), or a lone surrogate.
_UNSTORABLE_JSON = re.compile(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udfff]")


def to_records(
    rows: Iterator[Row], source: str | None, reading: Reading, shared: Mapping[str, Any]
) -> Iterator[list[Record]]:
    """Each row's sentences, not yet numbered. `shared` fields are added to every row."""
    rows = map(_with_named_fields, rows)
    if sample := list(islice(rows, SAMPLE_ROWS)):
        builder = _RecordBuilder(sample, source, reading, shared)
        yield from map(builder.records, chain(sample, rows))


def _with_named_fields(row: Row) -> Row:
    match row.content:
        case [str(text), {"entities": _} as annotations]:  # As spaCy's training data is written.
            return row._replace(content={"text": text, **annotations})
        case list() if messages.is_conversation(row.content):
            return row._replace(content={"messages": row.content})
    return row


class _Meta(NamedTuple):
    """The fields that a sentence stores as JSON."""

    given: dict[str, Any]
    # Names of classes, and the record's other texts. They are no part of a fingerprint.
    added: dict[str, Any]

    def as_json(self) -> tuple[str | None, str | None]:
        """A `Record`'s `meta` and `given_meta`."""
        given = compact_json(self.given) if self.given else None
        return (compact_json(self.given | self.added), given or "") if self.added else (given, None)


class _Parts(NamedTuple):
    """What a sentence's text is made of."""

    texts: list[Any]  # One, or the two of a pair. They are not checked yet.
    ranges: Sequence[FieldRange] = ()  # Of the fields of a --prompt, within the first text.
    error: str | None = None

    def joined(self) -> str:
        return "\n".join("" if text is None else as_text(text) for text in self.texts)


class _RecordBuilder:
    def __init__(
        self, sample: Sequence[Row], source: str | None, reading: Reading, shared: Mapping[str, Any]
    ) -> None:
        self._source, self._label = source, source or "The corpus"
        self._reading, self._shared = reading, shared
        valid = [row for row in sample if not row.error]
        if not valid and (len(sample) > 1 or reading.records):
            line = f", line {sample[0].line}" * bool(sample[0].line)
            others = "; the next records are no better" * (len(sample) > 1)
            option = "--records" if reading.records else "--format"
            raise CorpusError(f"{self._label}{line}: {sample[0].error}{others}. Check {option}.")
        self._names = names = FieldNames(valid, shared, self._label)
        if reading.chat and names.matches("role") and names.matches("content"):
            raise CorpusError(
                f"{self._label} has a record for each message. Give each conversation one record: "
                '{"messages": [...]}.'
            )
        self._pair, self._answer = self._find("pair_field"), self._find("answer_field")
        self._places = places = PlaceFields(names, self._label, reading)
        self._labels = LabelFields(names, reading, from_table=any(row.from_table for row in valid))
        if reading.answer_file:  # A row's line of that file is treated as a field with this name.
            self._answer = "line in the --answer-file"
        usual_id = "sent_id" if any(row.words for row in valid) else sample[0].id_field
        plain_ids = names.matches(usual_id) if len(names.own) > 1 else []
        self._id = self._find("id_field") or next(iter(plain_ids), None)
        self._prompt = PromptFields(names, self._label, reading) if reading.prompt else None
        system = reading.system_field and self._find_context("system_field", reading.system_field)
        ignored = [self._find_context("ignore_field", name) for name in reading.ignore_field]
        taken = [self._pair, self._answer, places.target, places.spans, places.evidence, system]
        taken += [*self._labels.fields.values(), *ignored]
        self._texts: list[str | None] = [names.find("text_field", n) for n in reading.text_field]
        if not self._texts:
            self._texts = [None if self._prompt else names.default_text_field(reading, taken)]
        self._lists = {
            path for path in names.nested if path in self._texts and SEVERAL.search(path)
        }
        if reading.chat and self._answer:
            self._answer = conversation_answer(self._answer, self._texts)
        self._used = {*self._texts, self._pair, self._id, self._answer}
        self._text_and_id = self._used | {*(self._prompt.names.values() if self._prompt else ())}
        unread = {
            path.strip().casefold()
            for name in filter(None, (*self._text_and_id, *ignored))
            for path in (name, *prefixes(name))
        }
        self._chats = ChatFields(reading, self._label, self._answer, system, unread)
        self._is_plain = not (any(taken) or self._prompt or reading.chat or reading.spans)

    def records(self, row: Row) -> list[Record]:
        fields: dict[Any, Any] = {self._answer: row.answer} if self._reading.answer_file else {}
        if row.error or not isinstance(row.content, _MAPPING):
            fields[None] = self._json_value(self._decoded(row.content))
            return [self._record(row, None, fields, _Meta({}, {}))]
        given = self._values(row.content)
        if row.from_table:
            given = {name: trimmed(value) for name, value in given.items()}
        others = {
            name: value
            for name, value in given.items()
            if name not in self._used and value is not None
        }
        classes = self._names.class_names(given) if self._names.added else {}
        given |= classes
        # The name of a class is stored only beside its number.
        classes = {
            name: value
            for name, value in classes.items()
            if value is not None and self._used.isdisjoint((name, self._names.added[name]))
        }
        for path in self._names.nested:
            try:
                if (value := look_up(given, path)) is not ABSENT:
                    fields[path] = self._json_value(value)
            except SentenceError as fault:
                row = row._replace(error=str(fault))
        fields, found = given | fields, list[Record]()
        for name in self._texts:
            meta = _Meta(others, classes | self._other_texts(name, given))
            if name in self._lists:
                items = _items_as_texts(fields.get(name))
                found += [self._record(row, name, fields | {name: item}, meta) for item in items]
            else:
                found.append(self._record(row, name, fields, meta))
        return found

    def _other_texts(self, name: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The record's other --text-fields, since one may be this text's counterfactual."""
        return {
            other: given[other]
            for other in self._texts
            if other and other != name and given.get(other) is not None
            if not _UNSTORABLE_JSON.search(compact_json(given[other]))
        }

    def _values(self, content: Mapping[Any, Any]) -> dict[str, Any]:
        fields = {**self._shared, **{str(name): value for name, value in content.items()}}
        for name, value in fields.items():
            if isinstance(value, bytes):
                fields[name] = self._from_binary(name, value)
            elif not isinstance(value, (str, int)):
                fields[name] = self._json_value(value)
        return fields

    def _record(
        self, row: Row, name: str | None, fields: Mapping[Any, Any], stored: _Meta
    ) -> Record:
        """The sentence in the field `name`."""
        record = self._without_text(row, name, fields, stored)
        if self._is_plain and (plain := self._plain_record(row, record, fields.get(name))):
            return plain

        parts = self._parts(row, name, fields)
        chat = self._read_chat(row, name, parts.texts[0], fields)
        if chat.record.turns:
            parts = parts._replace(texts=[chat.record.text, *parts.texts[1:]])
        record = record._replace(text=parts.joined())
        self._check_size(record, chat.record.answer)

        error = parts.error or chat.record.error or self._fault_in_texts(parts.texts)
        record, fault_in_others = _storable(record)
        if error := error or fault_in_others:
            return self._failed(record, fields, error)

        layout = _layout(record.text, parts, chat.start, self._indent(row, name))
        try:
            record = self._with_places_and_labels(record, fields, layout)
        except SentenceError as fault:
            return self._failed(record, fields, str(fault))
        if name == "text" and not self._pair and not chat.record.turns:
            record = record._replace(words=row.words)  # A treebank's, which index that field alone.
        return _with_chat(record, chat.record)

    def _without_text(
        self, row: Row, name: str | None, fields: Mapping[Any, Any], stored: _Meta
    ) -> Record:
        """A sentence's origin, id and other fields."""
        identity = fields.get(self._id) if self._id else None
        if identity is not None:
            identity = as_text(identity).strip()
        meta, given_meta = stored.as_json()
        return Record("", self._source, row.line, 0, name, identity, meta, given_meta=given_meta)

    def _read_chat(self, row: Row, name: str | None, text: Any, fields: Mapping[Any, Any]) -> Chat:
        if row.from_arrow and self._reading.chat:
            text, fields = messages.without_null_keys([text, fields])
        return self._chats.read(name, text, fields)

    def _check_size(self, record: Record, answer: str | None) -> None:
        for value in (record.text, record.meta, record.external_id, answer):
            check_size(len(value or ""), self._label, record.line)

    def _fault_in_texts(self, texts: Sequence[Any]) -> str | None:
        if fault := text_fault(texts[0]):
            return fault
        if len(texts) == 2 and (fault := text_fault(texts[1])):
            return f"as to its {self._pair}, {fault}"
        return None

    def _with_places_and_labels(
        self, record: Record, fields: Mapping[Any, Any], layout: TextLayout
    ) -> Record:
        found = self._places.read(fields, layout)
        found.update(self._labels.read(fields))
        if self._reading.spans and layout.ranges:
            found.setdefault("ranges", field_spans(layout.ranges))
        return record._replace(second=layout.second, **found)

    def _failed(self, record: Record, fields: Mapping[Any, Any], error: str) -> Record:
        given = fields.get(self._places.target) if self._places.target else None
        return record._replace(error=error, target=parse_target(as_option(given)))

    def _plain_record(self, row: Row, record: Record, text: Any) -> Record | None:
        """A shortcut to what `_record` returns, if the row is one ordinary text; otherwise None."""
        if not isinstance(text, str) or row.error or row.words:
            return None
        whole = f"{text}{record.field}{record.external_id}{record.meta}"
        odd = UNSTORABLE.search(whole) or "\\u0000" in whole or messages.is_conversation(text)
        if odd or not text.strip() or len(whole) > RECORD_LIMIT:
            return None
        return Record(text, *record[1:])

    def _parts(self, row: Row, name: str | None, fields: Mapping[Any, Any]) -> _Parts:
        texts = [fields.get(name)]
        if self._pair:
            texts.append(fields.get(self._pair))
        if row.from_table:  # A spreadsheet turns a sentence such as 2004 into a number.
            texts = [text if isinstance(text, list | None) else as_text(text) for text in texts]
        if row.error:
            return _Parts(texts, error=row.error)
        ranges: Sequence[FieldRange] = ()
        if self._prompt:
            try:
                texts[0], ranges = self._prompt.fill(fields, from_table=row.from_table)
            except SentenceError as fault:
                return _Parts(texts, error=str(fault))
        if self._pair and self._may_leave_out_second(texts, fields):
            self._reading.warn(
                f"{self._label}: where {self._pair} is empty, the record is one text, not a pair."
            )
            texts.pop()
        return _Parts(texts, ranges)

    def _may_leave_out_second(self, texts: Sequence[Any], fields: Mapping[Any, Any]) -> bool:
        """A record that lacks the field altogether, or whose target would lie in it, fails."""
        if self._pair not in fields or self._reading.target_in == "second":
            return False
        return is_empty(texts[1]) and not text_fault(texts[0])

    def _indent(self, row: Row, name: str | None) -> int:
        """The space that was stripped from the start of the cell that offsets count from."""
        if self._reading.target_in == "second":
            name = self._pair
        elif self._prompt and self._reading.offsets_in != WHOLE:
            names = {key.casefold(): field for key, field in self._prompt.names.items()}
            name = names.get((self._reading.offsets_in or next(iter(names))).casefold())
        cell = row.content.get(name) if name and row.from_table else None
        return cell.index(trimmed(cell)) if isinstance(cell, str) else 0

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

    def _find_context(self, option: str, name: str) -> str:
        """A system prompt or tools may first appear after the records that were sampled."""
        is_usual = name in messages.CONTEXT_FIELDS
        return (
            name if is_usual and not self._names.matches(name) else self._names.find(option, name)
        )

    def _find(self, option: str) -> str | None:
        name = getattr(self._reading, option)
        return None if name is None else self._names.find(option, name)


def _storable(record: Record) -> tuple[Record, str | None]:
    """The record without what no database can hold, and a fault if that is another field."""
    text = UNSTORABLE.sub("\ufffd", record.text)
    field = record.field and UNSTORABLE.sub("\ufffd", record.field)
    record = record._replace(text=text, field=field)
    if UNSTORABLE.search(record.external_id or "") or _UNSTORABLE_JSON.search(record.meta or ""):
        fault = "another of its fields holds a NUL, or is not valid text"
        return record._replace(external_id=None, meta=None, given_meta=None), fault
    return record, None


def _layout(text: str, parts: _Parts, start: int | None, indent: int) -> TextLayout:
    """`start` is where the first text begins, after any system prompt."""
    second = len(parts.texts[0]) + 1 if len(parts.texts) == 2 else None
    ranges = parts.ranges
    if start:
        ranges = [each._replace(start=each.start + start, end=each.end + start) for each in ranges]
    return TextLayout(text, start, second, ranges, indent)


def _with_chat(record: Record, chat: Record) -> Record:
    return record._replace(
        answer=chat.answer, turns=chat.turns, chat=chat.chat, context=chat.context
    )


def _items_as_texts(value: Any) -> list[Any]:
    """The texts of a --text-field with [*]. A conversation is one, and an empty list fails."""
    if messages.is_conversation(value):
        return [value]
    if isinstance(value, list) and any(map(messages.is_conversation, value)):
        return value
    return flattened(value) or [None]
