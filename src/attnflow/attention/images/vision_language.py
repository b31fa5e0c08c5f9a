"""Running a vision-language model on prompts with images.

In the network an image is one node, whose edges are the sums of its cells'. Each cell's own score
is taken here, as the blocks of attention go by. So no matrix of all cells by all cells is held.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo, attention_stack
from attnflow.attention.explaining.backward import Backward, Trace
from attnflow.attention.explaining.folding import Folder
from attnflow.attention.explaining.model import GradientModel, explanation_of
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import InputRow, PredictionScorer
from attnflow.attention.forward.blockwise import Blockwise, OnBlock
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.model import Explanation
from attnflow.attention.images.processor import Processor
from attnflow.attention.images.prompt_inputs import PromptInputs
from attnflow.core.arrays import Floats
from attnflow.core.images.cells import CellMap
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding
from attnflow.errors import ModelError

_LEAST_STEPS = 5  # With fewer, a cell that one or two words look at would count as read by most.


class VisionLanguageModel(GradientModel):
    inputs: PromptInputs

    def __init__(self, network: Any, info: ModelInfo, name: str, processor: Processor) -> None:
        inputs = PromptInputs(attention_stack(network), info, processor)
        super().__init__(network, info, name, processor.tokenizer, inputs)
        self._maps: list[Floats] = []  # Of the prompt under way: each step's, and then the whole's.
        self._has_word_steps = False

    def check_weighting(self, settings: Settings) -> None:
        super().check_weighting(settings)
        with self.in_trial():
            if not self._blocks.agrees(settings.weighting.conserved, self._weigh_a_trial):
                raise ModelError(
                    f"{self.name} computes attention in a way of its own, so its images cannot be "
                    "read in blocks; choose another --model."
                )

    def in_blocks(
        self, settings: Settings, on_weights: OnBlock | None = None, *, possible: bool = True
    ) -> AbstractContextManager[Blockwise | None]:
        """Always, except in the trial that checks the blocks against whole matrices."""
        if self._blocks.agrees(settings.weighting.conserved, self._weigh_a_trial):
            return self._blocks.switched_on(on_weights)
        return nullcontext()

    def generate(self, prompts: Sequence[Encoding], settings: Settings) -> list[Answer]:
        answers = []
        for prompt in prompts:
            nowhere = np.zeros(len(prompt), np.bool_)
            long = [self.inputs.unroll(InputRow(prompt, nowhere, nowhere)).encoding]
            self.run_or_diagnose(partial(self.inputs.of, long))  # It runs the image encoder.
            with self.inputs.embedding(long):
                answers += super().generate(long, settings)
        return answers

    def scorer_for(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> PredictionScorer:
        scorer = super().scorer_for(encoding, objective, settings)
        scorer.rows = [*map(self.inputs.unroll, scorer.rows)]
        return scorer

    def trace(
        self,
        rows: PassInputs,
        edit: Callable[[Tensor], Tensor] = Tensor.clone,
        *,
        layers: bool = False,
    ) -> Trace:
        with self.inputs.embedding(rows.encodings):
            return super().trace(rows, edit, layers=layers)

    def needs_own_pass(self, encoding: Encoding) -> bool:
        return True

    def _prepare(self, rows: PassInputs, settings: Settings) -> Backward:
        cells = np.flatnonzero(rows.encodings[0]["image"])

        def keep(relevance: Tensor) -> None:
            self._maps.append(relevance.detach().sum(0).cpu()[cells].double().numpy())

        self._maps, self._has_word_steps = [], settings.nodes == "tokens"
        return super()._prepare(rows, settings)._replace(on_positions=keep)

    def _explain(self, backward: Backward, collector: Collector) -> list[Explanation | None]:
        (found,) = super()._explain(backward, collector)
        if not (found and self._maps and len(self._maps[0])):
            return [found]
        *steps, whole = self._maps
        if not (steps and self._has_word_steps):
            return [found._replace(cell_map=CellMap("saliency", whole))]
        weights = _specificity(by_token := np.array(steps))
        return [found._replace(cell_map=CellMap("saliency", whole * weights, by_token * weights))]

    def _plain_attention(
        self, settings: Settings, rows: PassInputs, collector: Collector
    ) -> Explanation | None:
        """A step's map is the attention of the position that predicts it, over all heads."""
        folder, cells = Folder(rows, collector.add, averaging=True), rows.encodings[0]["image"]
        attended = torch.zeros((int(rows.predicting.sum()), rows.width))
        steps = rows.predicting[0].cumsum(0) - 1

        def take(layer: int, weights: Tensor, start: int) -> None:
            folder.add(layer, weights, start)
            queries = slice(start, start + weights.shape[2])
            chosen = rows.predicting[0, queries]
            attended[steps[queries][chosen], : weights.shape[3]] += weights[0].mean(0).cpu()[chosen]

        with self.in_blocks(settings, take), torch.no_grad():
            outputs = self.trace(rows).outputs[0]
        if not settings.answers:
            return None
        found, means = (
            explanation_of(rows.scorers[0], outputs, None),
            attended.double().numpy()[:, cells] / self.info.n_layers,
        )
        return found._replace(
            cell_map=CellMap("mean-attention", means.mean(0), means) if cells.any() else None
        )


def _specificity(steps: Floats) -> Floats:
    """A weight for each cell, from its relevance (step, cell): 1 if most steps ignore it.

    Some cells matter to every word, whatever they show. They would hide where each word looks.
    """
    totals = abs(steps).sum(1, keepdims=True)
    usual = np.median(abs(steps) / np.where(totals, totals, 1), 0)
    if len(steps) < _LEAST_STEPS or not usual.any():
        return np.ones_like(usual)
    return np.asarray(1 / (1 + usual / usual.mean()))
