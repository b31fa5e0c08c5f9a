"""A model's task head: asking it for only the logits that are needed, and reading them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from attnflow.attention.checkpoints.embedders import Embedder
from attnflow.attention.checkpoints.task import EXTRACTIVE_QA, SIMILARITY, TAGGER, Task
from attnflow.attention.devices import in_float64
from attnflow.attention.explaining.centring import CentredHead
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.similarity import embed


class Head:
    def __init__(self, network: Any, task: Task, embedder: Embedder | None) -> None:
        self._network, self._task = network, task
        # An encoder-decoder may have been saved as an embedder, and is still asked for answers.
        self.embedder = embedder if task.kind == SIMILARITY else None
        self.centred: CentredHead | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def centre(self, trial_logits: Callable[[], Tensor]) -> None:
        """From now on, take gradients through a centred output matrix, if the model allows it."""
        self.centred = CentredHead.of(self._network.get_output_embeddings(), trial_logits)

    @contextmanager
    def only_logits(self, predicting: Tensor) -> Iterator[list[Tensor]]:
        """Compute a language model's logits only where (row, token) is `predicting`: at every
        position, they would cost more than the layers.

        Afterwards the yielded list holds the hidden states there, or nothing for another head.
        """
        chosen: list[Tensor] = []

        def select(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            chosen[:] = [inputs[0][predicting][None]]
            return (*chosen, *inputs[1:])

        with ExitStack() as stack:
            if self._task.predicts_tokens and (matrix := self._network.get_output_embeddings()):
                stack.enter_context(matrix.register_forward_pre_hook(select))
            if self.centred and torch.is_grad_enabled():
                stack.enter_context(self.centred.in_use())
            yield chosen

    @contextmanager
    def taking_batches(self) -> Iterator[None]:
        """A decoder's classifier refuses any batch, even unpadded, without a `pad_token_id`."""
        config = getattr(self._network.config, "text_config", self._network.config)
        padding = getattr(config, "pad_token_id", None)
        config.pad_token_id = -1 if padding is None else padding
        try:
            yield
        finally:
            config.pad_token_id = padding

    def by_row(self, found: ModelOutput, rows: PassInputs, narrowed: bool) -> Sequence[Tensor]:
        """Each row's logits (prediction, class), in float64 for an exact softmax. They are
        `narrowed` if `only_logits` has chosen them already.
        """
        if self.embedder:  # In the place of logits, each text's embedding.
            texts = zip(in_float64(found["last_hidden_state"]), rows.encodings, strict=True)
            return [embed(states[: len(row)], row, self.embedder) for states, row in texts]
        if self._task.kind == EXTRACTIVE_QA:
            ends = in_float64(torch.stack([found["start_logits"], found["end_logits"]], 1))
            return [each[:, : len(row)] for each, row in zip(ends, rows.encodings, strict=True)]
        if self._task.pooled:
            return in_float64(found["logits"])[:, None].unbind()
        assert self._task.predicts_tokens or self._task.kind == TAGGER
        logits: Tensor = found["logits"][0] if narrowed else found["logits"][rows.predicting]
        if rows.encodings[0]["answer"].any():  # An answer's logits would fill memory in float64.
            return logits.float().view(len(rows.encodings), -1, logits.shape[-1]).unbind()
        return torch.split(in_float64(logits), rows.predicting.sum(-1).tolist())
