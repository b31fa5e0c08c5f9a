"""An embedding model's score for a pair: the similarity of the two texts' embeddings.

Each text goes through the model alone, so their network has no edge between them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.embedders import Embedder
from attnflow.attention.explaining.scorer import InputRow, PredictionScorer
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Encoding
from attnflow.core.text.similarities import SIMILARITIES


def embed(states: Tensor, tokens: Encoding, embedder: Embedder) -> Tensor:
    """Pool one text's (token, width) to (1, width)."""
    states = states[int(tokens["unpooled"].sum()) :]
    if embedder.pooling == "mean":
        return states.mean(0, keepdim=True)
    return states[:1] if embedder.pooling == "cls" else states[-1:]


class SimilarityScorer(PredictionScorer):
    """The second text's tokens have the segment 1."""

    def __init__(self, encoding: Encoding, embedder: Embedder, linearised: bool) -> None:
        self._embedder, self._linearised = embedder, linearised
        self._is_answer, self.objective = False, Objective()
        self.sentence, alone = _row(encoding, 0), encoding.copy()
        second, alone["segment"] = int(encoding["segment"].argmax()), 0
        self.rows = [_row(alone[:second], 0), _row(alone[second:], second)]

    def score(self, outputs: Sequence[Tensor]) -> Tensor:
        """For relevance the norms are constants, and each text gets half of a product."""
        first, second = map(self._compared, outputs)
        if self._embedder.similarity == "euclidean":
            return -torch.dist(first, second)
        if self._embedder.similarity == "manhattan":
            return -(first - second).abs().sum()
        if self._linearised:
            return (first * second.detach() + first.detach() * second).sum() / 2
        return (first * second).sum()

    def confidence(self, outputs: Sequence[Tensor]) -> Tensor:
        return self.score(outputs)

    def describe(self, outputs: Sequence[Tensor]) -> Prediction:
        score, similarity = float(self.score(outputs)), SIMILARITIES[self._embedder.similarity]
        return Prediction(f"{score:.6g}", None, similarity.explained, None, score)

    def _compared(self, embedding: Tensor) -> Tensor:
        """In sentence-transformers' order: normalise, keep the first dimensions, compare."""
        if self._embedder.normalised:
            embedding = self._unit(embedding)
        embedding = embedding[:, : self._embedder.width]
        return self._unit(embedding) if self._embedder.similarity == "cosine" else embedding

    def _unit(self, vector: Tensor) -> Tensor:
        norm: Tensor = (vector.detach() if self._linearised else vector).norm()
        return vector / norm


def _row(encoding: Encoding, offset: int) -> InputRow:
    everywhere = np.ones(len(encoding), np.bool_)
    return InputRow(encoding, everywhere, ~everywhere, offset)
