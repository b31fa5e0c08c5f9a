"""What passes between the stages: a sentence as read, as tokenized, in a batch, and solved."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from attnflow.core.arrays import Floats
from attnflow.core.objective import Objective, Prediction

# All that the workers need of a token. The database holds these bytes, so this is a format: a new
# field goes at the end, and its 0 must mean what tokens without it meant.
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
    ]
)
Encoding = NDArray[np.void]

# The columns of each stored series. These are formats too: a new one goes at the end. A layer's
# are the names of `HeadFlows`' methods.
LAYER_SERIES = (
    *("cut_share", "flow_entropy", "attention_entropy"),
    *("flow_special_share", "attention_special_share", "attention_total"),
)
LAYER_MEASURES = tuple(name for name in LAYER_SERIES if name != "attention_total")
LAYER_HEAD_SERIES = ("attention", "flow", "cut_share")
NODE_SERIES = ("flow", "attention")
EDGE_SERIES = ("query_position", "key_position", "attention", "flow")
SCORE_SERIES = ("position", "target", "score", "error")
STEP_SERIES = ("step", "position", "score")
ANSWER_WORD_SERIES = ("answer_word_index", "word_index", "score")

UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
# Data sets also annotate their messages, with a language or a rating. No template reads those, and
# they are left out of a fingerprint so that runs of format 2 still resume.
_SHAPES_THE_PROMPT = re.compile(
    r'"(tools|documents|continues|tool_calls|tool_call_id|name|thinking|reasoning\w*)": '
)


def stored_encoding(data: bytes, n_tokens: int) -> Encoding:
    """A token's width tells which fields it was stored with. Those added since are 0."""
    stored = np.frombuffer(data, f"V{len(data) // n_tokens}")
    return stored.astype(f"V{TOKEN.itemsize}", copy=False).view(TOKEN)


def text_fault(text: object) -> str | None:
    """Why this cannot be a sentence, if it cannot."""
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
    words: tuple[Word, ...] | None = None  # A treebank's own.
    label: str | None = None  # As typed: what to explain, and what to compare it with.
    versus: str | None = None
    evidence: str | None = None  # For `evaluate`, which stores nothing: the words that decide.
    answer: str | None = None
    turns: tuple[Turn, ...] | None = None
    chat: str | None = None  # `ChatExtras`, as JSON.
    given_meta: str | None = None  # `meta` as the corpus has it, if names of classes were added.

    @property
    def fingerprint(self) -> bytes:
        """What makes it the same sentence when a run resumes; where it was read from does not."""
        meta = self.given_meta or self.meta
        content: list[Any] = [self.text, self.field, self.external_id, meta, bool(self.error)]
        content += [self.second, self.target, self.words]
        content += [self.label, self.versus] if self.label or self.versus else []
        content += [{"answer": self.answer, "turns": self.turns}] * bool(self.answer or self.turns)
        content += [self.chat] if self.chat and _SHAPES_THE_PROMPT.search(self.chat) else []
        return blake2b(json.dumps(content).encode(), digest_size=8).digest()


class Answer(NamedTuple):
    """What follows a prompt. Its spans and words are of its own text."""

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


@dataclass(frozen=True, eq=False)
class Batch:
    """Sentences of one run, ordered by length and then by index. `Layout` gives their tensors."""

    id: int
    sentences: Sequence[int]
    encodings: Sequence[Encoding]
    objectives: Sequence[Objective] = ()

    def __len__(self) -> int:
        return len(self.sentences)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(encoding) for encoding in self.encodings]

    @cached_property
    def unanswered(self) -> dict[int, Encoding]:
        """The sentences that end in no answer."""
        members = zip(self.sentences, self.encodings, strict=True)
        return {index: encoding for index, encoding in members if not encoding["answer"][-1]}

    @cached_property
    def blocks(self) -> list[tuple[Sequence[int], Encoding]]:
        """The sentences of each length, with their encodings stacked."""
        return [
            (self.sentences[part], _stack(self.encodings[part]))
            for part in same_length(self.encodings)
        ]


def same_length(encodings: Sequence[Encoding]) -> Iterator[slice]:
    """The stretches of equal length in a list ordered by length."""
    start = 0
    for _, group in groupby(map(len, encodings)):
        stop = start + sum(1 for _ in group)
        yield slice(start, stop)
        start = stop


def _stack(encodings: Sequence[Encoding]) -> Encoding:
    # np.stack would compare the fields of every pair of structured types.
    return np.frombuffer(b"".join(map(np.ndarray.tobytes, encodings)), TOKEN).reshape(
        len(encodings), -1
    )


Predictions = dict[int, Prediction]  # by sentence


@dataclass
class Explained:
    """What the attention stage finds in a batch besides its tensors."""

    predictions: Predictions = field(default_factory=dict)
    probabilities: dict[int, Floats] = field(default_factory=dict)  # of each answer's tokens
    answer_scores: list[dict[str, Any]] = field(default_factory=list)


class Attended(NamedTuple):
    tensors: Floats  # a row for each of the run's heads
    explained: Explained


@dataclass
class HeadResults:
    """One head's results for a batch, by column. A series is (columns, length), in float32."""

    head: int
    # Blocks of rows whose series are equally long: an array has an entry for each row.
    profiles: list[dict[str, Any]] = field(default_factory=list)
    edges: list[dict[str, Any]] = field(default_factory=list)
    scores: list[dict[str, Any]] = field(default_factory=list)
    answer_scores: list[dict[str, Any]] = field(default_factory=list)  # row by row
    failures: dict[int, str] = field(default_factory=dict)
