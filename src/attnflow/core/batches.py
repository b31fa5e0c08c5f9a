"""A batch of sentences, and what the model gives for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import TOKEN, Encoding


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


class ModelOutput:
    """What any kind of job gets from the model for a batch."""

    def __init__(
        self, results: Any, tensors: Floats | Arriving | None = None, again: bool = False
    ) -> None:
        self.results = results  # Passed to the `write` method of the kind of job.
        # A row for each of the batch's CPU jobs, if it has any.
        self.tensors = Arriving.of(tensors) if isinstance(tensors, np.ndarray) else tensors
        self.again = again  # The results change the batch, which then goes through the model again.
