"""A batch of sentences, and the results that each stage of the pipeline gives for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import TOKEN, Encoding

# The columns of each stored series. They are a storage format, so a new column goes at the end.
# `LAYER_SERIES` are also the names of `HeadFlows`' methods.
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
PATCH_SERIES = ("layer", "head", "estimate", "exact")  # An MLP has no head.
TOKEN_PATCH_SERIES = (*PATCH_SERIES, "position")
ANSWER_SPAN_SERIES = ("answer_span", "span", "score")


@dataclass(frozen=True, eq=False)
class Batch:
    """Sentences of one run, ordered by length and then by index. `Layout` gives their tensors."""

    id: int
    sentences: Sequence[int]
    encodings: Sequence[Encoding]
    objectives: Sequence[Objective] = ()

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, some: slice) -> "Batch":
        return Batch(self.id, self.sentences[some], self.encodings[some], self.objectives[some])

    @cached_property
    def unanswered(self) -> dict[int, Encoding]:
        """The sentences that have no answer appended, by index."""
        members = zip(self.sentences, self.encodings, strict=True)
        return {index: encoding for index, encoding in members if not encoding["answer"][-1]}


def same_length(encodings: Sequence[Encoding]) -> Iterator[slice]:
    """A slice for each group of equally long encodings, in a list ordered by length."""
    start = 0
    for _, group in groupby(map(len, encodings)):
        stop = start + len([*group])
        yield slice(start, stop)
        start = stop


def stack_encodings(encodings: Sequence[Encoding]) -> Encoding:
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


class ModelOutput:
    """What any kind of job gets from the model for a batch."""

    def __init__(
        self, results: Any, tensors: Floats | Arriving | None = None, again: bool = False
    ) -> None:
        self.results = results  # Passed to the `write` method of the kind of job.
        # A row for each of the batch's CPU jobs, if it has any.
        self.tensors = Arriving.of(tensors) if isinstance(tensors, np.ndarray) else tensors
        self.again = again  # The results change the batch, which then goes through the model again.


@dataclass
class HeadResults:
    """One head's results for a batch, by column. A series is (columns, length), in float32."""

    head: int
    # Each dict maps column names to arrays, for a group of rows whose series are equally long.
    profiles: list[dict[str, Any]] = field(default_factory=list)
    edges: list[dict[str, Any]] = field(default_factory=list)
    scores: list[dict[str, Any]] = field(default_factory=list)
    answer_scores: list[dict[str, Any]] = field(default_factory=list)  # row by row
    failures: dict[int, str] = field(default_factory=dict)
    span_edges: list[dict[str, Any]] = field(default_factory=list)
    span_scores: list[dict[str, Any]] = field(default_factory=list)
