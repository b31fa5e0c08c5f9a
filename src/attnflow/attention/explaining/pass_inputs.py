"""The input rows of one forward pass, and how they map back to its sentences.

A label of several tokens adds tokens to a row. As a query, an added token counts towards the
position that predicts the label. As a key it is no part of the text, and has no edges.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.scorer import PredictionScorer


class PassInputs:
    def __init__(self, scorers: Sequence[PredictionScorer]) -> None:
        self.scorers = scorers
        self._rows = [row for scorer in scorers for row in scorer.rows]
        self.encodings = [row.encoding for row in self._rows]
        self.width = max(map(len, self.encodings))
        self.length = max(len(scorer.sentence.encoding) for scorer in scorers)
        self.sentences = np.repeat(range(len(scorers)), [len(scorer.rows) for scorer in scorers])
        self.predicting = torch.from_numpy(self._padded([row.predicting for row in self._rows]))
        # Both (row, position): whether the token is the sentence's, and its position there.
        self.own = torch.from_numpy(self._padded([~row.added for row in self._rows]))
        begins = [
            ~row.added if row.continued is None else ~(row.added | row.continued)
            for row in self._rows
        ]
        self.positions = (
            torch.from_numpy(self._padded(begins)).cumsum(-1)
            - 1
            + torch.tensor([[row.offset] for row in self._rows])
        )
        # Whether each sentence is one row, with one position for each token.
        self.is_plain = not any(
            row.added.any() or row.offset or row.continued is not None for row in self._rows
        )

    def by_sentence(self, outputs: Sequence[Tensor]) -> list[list[Tensor]]:
        each = iter(outputs)
        return [list(islice(each, len(scorer.rows))) for scorer in self.scorers]

    def fold_nodes(self, values: Tensor) -> Tensor:
        """From (row, position, ...) to (sentence, position, ...), by adding up."""
        if self.is_plain:
            return values
        index = torch.from_numpy(self.sentences)[:, None] * self.length + self.positions
        folded = values.new_zeros((len(self.scorers) * self.length, *values.shape[2:]))
        folded.index_add_(0, index.flatten().to(values.device), values.flatten(0, 1))
        return folded.view(-1, self.length, *values.shape[2:])

    def fold_edges(self, weights: Tensor) -> Tensor:
        """From (row, head, query, key) to (sentence, head, query, key)."""
        if self.is_plain:
            return weights
        own = weights * self.own[:, None, None].to(weights.device)
        keys = self.positions[:, None, None].to(weights.device).expand_as(own)
        own = own.new_zeros((*own.shape[:3], self.length)).scatter_add_(-1, keys, own)
        folded, sizes = (
            self.fold_nodes(x.transpose(1, 2)).transpose(1, 2) for x in (own, own.abs())
        )
        # A label and a versus that begin with the same token cancel there. What is left is rounding
        # error, which --drop would scale up to a whole row.
        return folded.masked_fill(folded.abs() < 1e-4 * sizes, 0)

    def _padded(self, flags: Sequence[Any]) -> Any:
        return np.stack([np.pad(each, (0, self.width - len(each))) for each in flags])
