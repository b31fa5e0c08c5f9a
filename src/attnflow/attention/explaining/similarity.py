"""An embedding model's score for a pair: the cosine similarity of the two texts' embeddings.

Each text goes through the model alone, so their network has no edge between them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.scorer import InputRow, PredictionScorer
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Encoding


def pool(states: Tensor, pooling: str | None) -> Tensor:
    """From one text's (token, width) to (1, width)."""
    if pooling == "mean":
        return states.mean(0, keepdim=True)
    return states[:1] if pooling == "cls" else states[-1:]


class SimilarityScorer(PredictionScorer):
    """The second text's tokens have the segment 1."""

    def __init__(self, encoding: Encoding, linearised: bool) -> None:
        self._linearised, self._is_answer, self.objective = linearised, False, Objective()
        self.sentence, alone = _row(encoding, 0), encoding.copy()
        second, alone["segment"] = int(encoding["segment"].argmax()), 0
        self.rows = [_row(alone[:second], 0), _row(alone[second:], second)]

    def score(self, outputs: Sequence[Tensor]) -> Tensor:
        """For relevance the norms are constants, and each text gets half of the product."""
        if not self._linearised:
            return torch.cosine_similarity(outputs[0], outputs[1]).sum()
        first, second = (each / each.detach().norm() for each in outputs)
        return ((first * second.detach() + first.detach() * second) / 2).sum()  # type: ignore[no-any-return]

    def confidence(self, outputs: Sequence[Tensor]) -> Tensor:
        return self.score(outputs)

    def describe(self, outputs: Sequence[Tensor]) -> Prediction:
        score = float(self.score(outputs))
        return Prediction(f"{score:.6g}", None, "similarity", None, score)


def _row(encoding: Encoding, offset: int) -> InputRow:
    everywhere = np.ones(len(encoding), np.bool_)
    return InputRow(encoding, everywhere, ~everywhere, offset)
