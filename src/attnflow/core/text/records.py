"""A sentence as it is read from a corpus (`Record`), and as it is tokenized (`Tokenized`)."""

import json
import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from attnflow.core.images.cells import NO_CELLS, Cells
from attnflow.core.images.picture import Picture
from attnflow.core.text.objective import Objective

# All that the workers need of a token. The database stores these bytes, so a new field goes at the
# end, and its 0 must mean what tokens stored without it meant.
TOKEN = np.dtype(
    [
        ("id", "<i4"),
        ("segment", "u1"),
        ("special", "?"),
        ("mask", "?"),
        ("kept", "?"),
        ("target", "?"),
        ("answer", "?"),
        ("decoded", "?"),  # It is on the decoder's side of an encoder-decoder.
        ("span", "<u2"),
        ("n_spans", "<u2"),  # Of its whole text, which may have spans with no token. 0 for none.
        ("answer_span", "<u2"),  # For a token of an answer: the answer's sentence that it is in.
        ("unpooled", "?"),  # It is in a prompt that an embedding model leaves out of its pooling.
        ("context", "?"),  # Under --spans, it is in the part of a prompt that an answer draws on.
        ("image", "?"),  # It is a patch of an image, or a whole one. Its `id` is `Picture.key`.
    ]
)
Encoding = NDArray[np.void]

UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
_as_json = json.JSONEncoder(check_circular=False).encode


def stored_encoding(data: bytes, n_tokens: int) -> Encoding:
    """Decode stored tokens. Their width tells their fields; fields added since are 0."""
    stored = np.frombuffer(data, f"V{len(data) // n_tokens}")
    return stored.astype(f"V{TOKEN.itemsize}", copy=False).view(TOKEN)


def text_fault(text: object) -> str | None:
    """Why `text` cannot be a sentence, or None if it can."""
    if text is None or (isinstance(text, str) and not text.strip()):
        return "it has no text"
    if not isinstance(text, str):
        return f"its text is of type {type(text).__name__}, not a string"
    if "\0" in text:
        return "it holds a NUL character"
    if UNSTORABLE.search(text):
        return "it holds a lone surrogate, or bytes that are not in its encoding (see --encoding)"
    return None


class Word(NamedTuple):
    form: str
    start: int
    end: int
    tags: str | None = None  # JSON


class Turn(NamedTuple):
    """A message of a conversation, and where it stands in the text."""

    role: str
    start: int
    end: int


class Span(NamedTuple):
    """A part of a text, such as a sentence. The template and the answer have no offsets."""

    name: str
    start: int | None = None
    end: int | None = None
    field: str | None = None  # The field of the --prompt that holds most of it.
    item: int | None = None  # Which item of that field, if it is a list; otherwise 0.


class ChatExtras(TypedDict, total=False):
    """What a chat template gets besides each message's role and text."""

    messages: list[dict[str, Any]]  # Each message's other keys, such as `tool_calls`.
    tools: list[Any]
    documents: list[Any]
    continues: bool  # The last message is an assistant's turn that the model goes on with.


# A word's index, or a span of characters.
Target = int | tuple[int, int]


class Record(NamedTuple):
    """One sentence of a corpus. With an `error` it is stored as failed."""

    text: str
    source: str | None = None
    line: int | None = None
    record: int = 0
    field: str | None = None
    external_id: str | None = None
    meta: str | None = None  # JSON
    error: str | None = None
    second: int | None = None  # In a pair: where the second sentence starts, after a line break.
    target: Target | None = None
    words: tuple[Word, ...] | None = None  # Given by a treebank; None if the text is to be split.
    label: str | None = None  # As typed: what to explain, and what to compare it with.
    versus: str | None = None
    evidence: str | None = None  # Gold evidence words, for `evaluate`. Never stored.
    answer: str | None = None
    turns: tuple[Turn, ...] | None = None
    chat: str | None = None  # `ChatExtras`, as JSON.
    given_meta: str | None = None  # `meta` without any fields that attnflow added; "" for none.
    ranges: tuple[Span, ...] | None = None  # For --spans: the --prompt's fields, or named ranges.
    context: str | None = None  # JSON: the system prompt and tools that stood beside a chat.
    images: tuple[Picture, ...] = ()  # In the order in which the text names them.

    def numbered(self, number: int) -> "Record":
        """`_replace(record=number)`, three times as fast."""
        return tuple.__new__(Record, (*self[:3], number, *self[4:]))

    @property
    def fingerprint(self) -> bytes:
        """A hash that identifies the sentence when a run resumes. It ignores file and line."""
        meta = self.meta if self.given_meta is None else self.given_meta or None
        content: list[Any] = [self.text, self.field, self.external_id, meta, bool(self.error)]
        content += [self.second, self.target, self.words]
        content += [self.label, self.versus] if self.label or self.versus else []
        content += [{"answer": self.answer, "turns": self.turns}] * bool(self.answer or self.turns)
        content += [self.chat] if self.chat else []
        content += [{"ranges": self.ranges}] * bool(self.ranges)
        if self.images:
            content.append([each.digest for each in self.images])
        return blake2b(_as_json(content).encode(), digest_size=8).digest()


class Answer(NamedTuple):
    """What follows a prompt. Spans and words refer to the answer's own text."""

    text: str
    ids: Sequence[int]
    tokens: list[str]
    spans: list[tuple[int, int] | None]
    words: Sequence[Word]
    word_indices: list[int | None]
    truncated: bool | None = None  # Whether `--generate N` cut it off. None for one that is given.


class Tokenized(NamedTuple):
    """A text with any template around it, and then any answer."""

    encoding: Encoding
    tokens: list[str]
    spans: list[tuple[int, int] | None]  # in characters; None for a token that the tokenizer adds
    words: Sequence[Word]
    word_indices: list[int | None]  # for each token
    truncated: bool
    error: str | None
    objective: Objective = Objective()
    roles: Sequence[str] = ()  # for each token, in a chat
    answer: Answer | None = None
    text_spans: Sequence[Span] = ()  # Under --spans. Each token's is in `encoding`.
    n_unread_tokens: int | None = 0  # How many were cut off. None if a run did not store that.
    images: Sequence[Picture] = ()
    cells: Cells = NO_CELLS
