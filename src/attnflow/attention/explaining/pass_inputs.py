"""The rows of one pass, and how they map to its sentences.

A token that a long word adds counts as the position that predicts the word: what it reads, that
position reads. As a key it is no part of the text, and has no edges.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.question import Question


class PassInputs:
    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        self._rows = [row for question in questions for row in question.rows]
        self.encodings = [row.encoding for row in self._rows]
        self.width = max(map(len, self.encodings))
        self._length = max(len(question.sentence.encoding) for question in questions)
        self.sentences = np.repeat(range(len(questions)), [len(q.rows) for q in questions])
        self.predicting = torch.from_numpy(self._padded([row.predicting for row in self._rows]))
        # For each row's position: whether it is the sentence's own, and the sentence's position.
        self.own = torch.from_numpy(self._padded([~row.added for row in self._rows]))
        self.places = self.own.cumsum(-1) - 1
        self._plain = not any(row.added.any() for row in self._rows)

    def by_sentence(self, outputs: Sequence[Tensor]) -> list[list[Tensor]]:
        each = iter(outputs)
        return [list(islice(each, len(question.rows))) for question in self.questions]

    def fold_nodes(self, values: Tensor) -> Tensor:
        """From (row, position, ...) to (sentence, position, ...), by adding up."""
        if self._plain:
            return values
        index = torch.from_numpy(self.sentences)[:, None] * self._length + self.places
        folded = values.new_zeros((len(self.questions) * self._length, *values.shape[2:]))
        folded.index_add_(0, index.flatten().to(values.device), values.flatten(0, 1))
        return folded.view(-1, self._length, *values.shape[2:])

    def fold_edges(self, weights: Tensor) -> Tensor:
        """From (row, head, query, key) to (sentence, head, query, key)."""
        if self._plain:
            return weights
        keys = (~self.own).byte().argsort(stable=True)[:, None, None, : self._length]
        own = weights * self.own[:, None, None].to(weights.device)
        own = own.take_along_dim(keys.to(weights.device), -1)
        folded, sizes = (
            self.fold_nodes(x.transpose(1, 2)).transpose(1, 2) for x in (own, own.abs())
        )
        # A label and a versus that begin with the same token cancel there. What is left is rounding
        # error, which --drop would scale up to a whole row.
        return folded.masked_fill(folded.abs() < 1e-4 * sizes, 0)

    def _padded(self, flags: Sequence[Any]) -> Any:
        return np.stack([np.pad(each, (0, self.width - len(each))) for each in flags])
