"""From a file's rows to sentences: which field is the text, the id and the target."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from attnflow.core.records import UNSTORABLE, Record, Target, text_fault
from attnflow.core.words import split_words
from attnflow.errors import CorpusError, SentenceError
from attnflow.helpers.checks import flag
from attnflow.producer.messages import is_conversation, read_answer, read_conversation
from attnflow.producer.options import Reading
from attnflow.producer.readers.decoding import check_size
from attnflow.producer.readers.row import Row
from attnflow.producer.targets import only_place, parse_target, within
from attnflow.producer.values import DEEPEST, as_text, as_typed, plain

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
        keyed = (row.content for row in sound if isinstance(row.content, Mapping))
        self._names = list(dict.fromkeys(map(str, chain.from_iterable(keyed))))
        self._own = list(self._names)
        self._names += [name for name in shared if name not in self._own]
        if reading.chat and self._matches("role") and self._matches("content"):
            raise CorpusError(
                f"{self._label} has a record for each message. Give each conversation one record: "
                '{"messages": [...]}.'
            )
        self._pair = self._find("pair_field", reading.pair_field)
        self._target = self._find("target_field", reading.target_field)
        typed = {name: getattr(reading, f"{name}_field") for name in _TYPED}
        self._typed = {
            name: self._find(f"{name}_field", field) for name, field in typed.items() if field
        }
        self._answer = self._find("answer_field", reading.answer_field)
        treebank = any(row.words for row in sound)
        plain_ids = self._matches("sent_id" if treebank else "id") if len(self._own) > 1 else []
        self._id = self._find("id_field", reading.id_field) or next(iter(plain_ids), None)
        self._texts = [self._find("text_field", name) for name in reading.text_field] or [
            self._plain_text()
        ]
        self._used = {*self._texts, self._pair, self._id, self._answer}
        if self._pair and self._target and not reading.target_in:
            reading.warn(
                f"{self._target} counts from the start of the first text. If it counts from "
                f"{self._pair}, give --target-in second; --dry-run shows the targets."
            )

    def records(self, row: Row) -> list[Record]:
        if row.error or not isinstance(row.content, Mapping):
            bare = self._plain(self._decoded(row.content))
            return [self._record(row, None, {None: bare}, None, None)]
        fields = {**self._shared, **{str(name): value for name, value in row.content.items()}}
        for name, value in fields.items():
            if isinstance(value, bytes):
                fields[name] = self._from_binary(name, value)
            elif not isinstance(value, str | int):
                fields[name] = self._plain(value)
        others = {
            name: value.strip() if row.padded and isinstance(value, str) else value
            for name, value in fields.items()
            if name not in self._used and value is not None
        }
        identity = fields.get(self._id) if self._id else None
        identity = identity if identity is None else as_text(identity).strip()
        return [self._record(row, name, fields, identity, others) for name in self._texts]

    def _record(
        self,
        row: Row,
        name: str | None,
        fields: Mapping[Any, Any],
        identity: str | None,
        others: dict[str, Any] | None,
    ) -> Record:
        parts: list[Any] = [fields.get(name), fields.get(self._pair)][: 1 + bool(self._pair)]
        indent, in_second = 0, self._reading.target_in == "second"
        if row.padded:  # A spreadsheet turns a sentence such as 2004 into a number.
            parts = [part if part is None else as_text(part) for part in parts]
            counted = parts[in_second] or ""
            indent = len(counted) - len(counted.lstrip())
            parts = [part and part.strip() for part in parts]
        chat = self._chat(parts[0], name, fields)
        if chat.turns:
            parts[0] = chat.text
        error = row.error or chat.error or text_fault(parts[0])
        if not error and self._pair and (fault := text_fault(parts[1])):
            error = f"as to its {self._pair}, {fault}"
        text = "\n".join(["" if part is None else as_text(part) for part in parts])
        meta = _as_meta(others) if others else None
        sizes = len(text), len(meta or ""), len(identity or ""), len(chat.answer or "")
        check_size(max(sizes), self._label, row.line)
        if UNSTORABLE.search(identity or "") or _UNSTORABLE_JSON.search(meta or ""):
            error = error or "another of its fields holds a NUL, or is not valid text"
            identity = meta = None
        target = None
        if self._target:
            given = as_typed(fields.get(self._target))
            target = parse_target(given, indent)
            if in_second and target is not None and not error:
                target = _after(parts[0], target)
            try:
                if target is None and not error:
                    target = only_place(given, text, in_second * (len(parts[0]) + 1))
                target = target and within(target, text)
            except SentenceError as fault:
                error = error or f"its {self._target} {fault}"
        typed: dict[str, Any] = {
            key: as_typed(fields.get(name)) for key, name in self._typed.items()
        }
        for key, field in self._typed.items():
            if not typed[key] and not error:
                error = f"its {field} is missing"
            if key != "evidence" and isinstance(fields.get(field), list | dict) and not error:
                error = f"its {field} holds several values, not one label"
        typed |= {"answer": chat.answer, "turns": chat.turns}
        return Record(
            UNSTORABLE.sub("\ufffd", text),
            source=self._source,
            line=row.line,
            field=name and UNSTORABLE.sub("\ufffd", name),
            external_id=identity,
            meta=meta,
            error=error,
            second=len(parts[0]) + 1 if self._pair and not error else None,
            target=target,
            words=row.words if name == "text" and not (self._pair or error) else None,
            **({} if error else typed),
        )

    def _chat(self, text: Any, name: str | None, fields: Mapping[Any, Any]) -> Record:
        """What is particular to a prompt: any turns and any answer, or else an error."""
        found, own = _NO_CHAT, self._answer is not None and self._answer == name
        try:
            if is_conversation(text) and (self._reading.chat or not isinstance(text, str)):
                if self._pair or not self._reading.chat:
                    raise SentenceError("it is a list of messages; give --chat, and no pair")
                found = read_conversation(text, fields, answered=own)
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
        return found._replace(answer=answer)

    def _from_binary(self, name: str, value: bytes) -> Any:
        """An id that is no text, such as a UUID, is written in hexadecimal."""
        if name not in self._used:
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

    def _matches(self, name: str) -> list[str]:
        alike = [
            known for known in self._names if known.strip().casefold() == name.strip().casefold()
        ]
        return [known for known in alike if known.strip() == name] or alike

    def _find(self, option: str, name: str | None) -> str | None:
        if name is None:
            return None
        matches = self._matches(name)
        if len(matches) != 1:
            problem = "several fields" if matches else "no field"
            fix = "Rename one" if matches else f"Check {flag(option)}"
            raise CorpusError(f"{self._label} has {problem} {name!r}; {self._listing()}. {fix}.")
        return matches[0]

    def _plain_text(self) -> str | None:
        usual = [name for name in self._own if name.strip().casefold() in self._reading.plain_names]
        taken = (self._pair, self._target, self._answer, *self._typed.values())
        candidates = usual or [name for name in self._own if name not in taken]
        if len(candidates) > 1 or (self._own and not candidates):
            chat = ", or give --chat" * bool(self._matches("messages") and not self._reading.chat)
            raise CorpusError(
                f"{self._label}: cannot tell which field is the text; {self._listing()}. Name "
                f"it with --text-field{chat}."
            )
        return next(iter(candidates), None)

    def _listing(self) -> str:
        names = ", ".join(repr(name.strip()[:40]) for name in self._names[:40])
        return f"its fields are {names}" if names else "it holds bare text, with no fields"


def _after(first: str, target: Target) -> Target:
    """A target in the second text of a pair, counted from the start of the first."""
    if isinstance(target, int):
        return target + len(split_words(first))
    return target[0] + len(first) + 1, target[1] + len(first) + 1
