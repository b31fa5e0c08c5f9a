"""CLIP and SigLIP. The score is the cosine similarity of an image's embedding and a text's.

The text's embedding counts as a constant, so the whole score is traced to the image.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnflow.attention.explaining.scorer import InputRow, PredictionScorer
from attnflow.attention.images.patches import PatchModel
from attnflow.core.network.predictors import predictors
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Choice, Objective, Prediction
from attnflow.core.text.records import Encoding


class MatchingModel(PatchModel):
    def trial_sentence(self) -> tuple[Encoding, Objective]:
        ids = self._tokenizer("a photo")["input_ids"]
        return super().trial_sentence()[0], Objective(Choice("a photo", tuple(ids)))

    def scorer_for(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> PredictionScorer:
        assert objective.label
        text = self._embed(objective.label)
        direction = text - self._embed(objective.versus) if objective.versus else text
        row = InputRow(encoding, predictors(encoding, settings), np.zeros(len(encoding), np.bool_))
        return _MatchingScorer(row, objective, text, direction)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _embed(self, text: Choice) -> Tensor:
        ids = torch.tensor([text.ids], device=self.device)
        found = self.network.get_text_features(input_ids=ids).pooler_output[0]
        return nn.functional.normalize(found.float(), dim=0)

    def _call(self, **inputs: Any) -> Any:
        """The image's side alone, with its embedding of length 1 in the place of logits."""
        found = self.stack(**inputs)
        if pooling := getattr(self.stack, "head", None):
            embedding = _pooled(pooling, found.last_hidden_state)
        else:
            embedding = self.network.visual_projection(found.pooler_output)
        found["logits"] = embedding.float() / embedding.float().norm(dim=-1, keepdim=True)
        return found


def _pooled(head: Any, states: Tensor) -> Tensor:
    """SigLIP's attention pooling, in single operations, so that it can be linearised."""
    attention = head.attention
    parts = zip(
        (head.probe, states, states),
        attention.in_proj_weight.chunk(3),
        attention.in_proj_bias.chunk(3),
        strict=True,
    )
    query, keys, values = (
        nn.functional.linear(*part).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)  # type: ignore[no-untyped-call]
        for part in parts
    )
    weights = (query @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1)
    pooled: Tensor = attention.out_proj((weights @ values).flatten(1))
    return pooled.add(head.mlp(head.layernorm(pooled)))


class _MatchingScorer(PredictionScorer):
    def __init__(
        self, row: InputRow, objective: Objective, text: Tensor, direction: Tensor
    ) -> None:
        self.sentence, self.rows, self.objective = row, [row], objective
        self._text, self._direction, self._is_answer = text, direction, False

    def score(self, outputs: Sequence[Tensor]) -> Tensor:
        """The similarity with the label, less that with any `versus`."""
        return (outputs[0][0] * self._direction.to(outputs[0])).sum()

    def confidence(self, outputs: Sequence[Tensor]) -> Tensor:
        return self.score(outputs)

    def describe(self, outputs: Sequence[Tensor]) -> Prediction:
        score, (label, versus) = float(self.score(outputs)), self.objective[:2]
        assert label
        similarity = float(outputs[0][0].detach() @ self._text.to(outputs[0]))
        return Prediction(f"{similarity:.6g}", None, label.name, versus and versus.name, score)
