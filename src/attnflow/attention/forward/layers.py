"""The attention that a model returns: one (text, head, query, key) for each layer, or a refusal."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.core.text.records import Encoding
from attnflow.errors import ModelError


class ExpectedLayers(NamedTuple):
    model: str
    info: ModelInfo

    def within(self, outputs: object, encodings: Sequence[Encoding]) -> list[Tensor]:
        """The attention among a pass's outputs."""
        attentions = getattr(outputs, "attentions", None) or ()
        layers = [layer for layer in attentions if layer is not None]
        if len(layers) != self.info.n_layers:
            self.refuse(f"attention for {len(layers)} of its {self.info.n_layers} layers")
        for layer in layers:
            self.check(layer, encodings)
        return layers

    def check(self, attention: Tensor, encodings: Sequence[Encoding]) -> None:
        longest = max(map(len, encodings))
        if attention.shape != (expected := (len(encodings), self.info.n_heads, longest, longest)):
            self.refuse(f"attention of shape {tuple(attention.shape)}, not {expected}")

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(
            f"{self.model} returns {problem}. Flows need every layer's T x T attention; choose "
            "another --model."
        )


def to_float32(attention: Tensor) -> Tensor:
    """A row that sums to 1 within rounding is scaled to exactly 1, or else rounding errors would
    choose between minimum cuts that tie.
    """
    if attention.dtype == torch.float32:
        return attention
    wide = attention.float()
    sums = wide.sum(-1, keepdim=True)
    return wide.div_(sums.where((sums - 1).abs() <= torch.finfo(attention.dtype).eps, 1))
