"""The tensors that a model takes, from some inputs' tokens. This is the interface, and text."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.core.text.records import TOKEN, Encoding


class Inputs(Protocol):
    pads: bool  # Whether inputs of different lengths can be put into one pass.

    def of(self, encodings: Sequence[Encoding]) -> dict[str, Any]:
        """The model's keywords."""

    def made_up(self, length: int = 7) -> Encoding:
        """An input to try the model on, of that length if it has a choice."""


class TextInputs:
    pads = True

    def __init__(self, stack: PreTrainedModel, info: ModelInfo) -> None:
        self._info = info
        table = stack.get_input_embeddings()
        assert isinstance(table.weight, Tensor)
        self._device, self._n_ids = table.weight.device, len(table.weight)
        self._padding_id = getattr(table, "padding_idx", None) or 0
        self._has_segments = getattr(stack.config, "type_vocab_size", 0) > 1

    def of(self, encodings: Sequence[Encoding]) -> dict[str, Tensor]:
        """The model's keywords, each (text, token) and padded on the right."""
        lengths = np.array([len(encoding) for encoding in encodings])
        present = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(present.shape, TOKEN)
        tokens["id"] = self._padding_id
        tokens[present] = np.frombuffer(b"".join(map(np.ndarray.tobytes, encodings)), TOKEN)
        # On a GPU, an index out of range would break the device for every later sentence.
        if tokens["id"].max() >= self._n_ids:
            raise IndexError("the tokenizer knows tokens that the model does not")
        inputs = {"input_ids": tokens["id"], "attention_mask": present}
        if self._has_segments and tokens["segment"].any():
            inputs["token_type_ids"] = tokens["segment"]
        on_cuda = self._device.type == "cuda"
        return {
            name: torch.from_numpy(value.astype(np.int64)).to(self._device, non_blocking=on_cuda)
            for name, value in inputs.items()
        }

    def of_prompts(self, prompts: Sequence[Encoding]) -> dict[str, Tensor]:
        """The keywords of `generate`. A decoder's prompts are padded on the left."""
        if self._info.encoder_layers:
            source = self.of([prompt[~prompt["decoded"]] for prompt in prompts])
            opening = self.of([prompt[prompt["decoded"]] for prompt in prompts])
            return source | {"decoder_input_ids": opening["input_ids"]}
        backwards = self.of([prompt[::-1] for prompt in prompts])
        return {name: backwards[name].flip(1) for name in ("input_ids", "attention_mask")}

    def made_up(self, length: int = 7) -> Encoding:
        """A text to try the model on. It is shorter if the model's positions demand that."""
        limits = (length, self._info.positions, self._info.rope_switch)
        tokens = np.zeros(min(filter(None, limits)), TOKEN)
        tokens["id"] = np.linspace(0.3, 0.7, len(tokens)) * self._n_ids
        if self._info.encoder_layers:
            tokens["decoded"][2:] = True
        return tokens
