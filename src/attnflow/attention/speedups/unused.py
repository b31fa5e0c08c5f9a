"""Skipping the layers after the last attention, which are a seventh of DistilBERT's work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from attnflow.core.arrays import Floats

# Not those of every subclass: the routers of Llama 4 and Phi-MoE are linear layers that do more.
_LINEAR = (nn.Linear.forward, Conv1D.forward)
_attention_only = ContextVar("attention_only", default=False)


@contextmanager
def attention_only() -> Iterator[None]:
    token = _attention_only.set(True)
    try:
        yield
    finally:
        _attention_only.reset(token)


class _Unused(nn.Module):
    """A skipped layer. It returns NaN, so any attention that depends on it fails visibly."""

    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.layer, self.width = layer, width

    @property
    def weight(self) -> Any:  # T5 asks for its type.
        return self.layer.weight

    def forward(self, inputs: torch.Tensor) -> Any:
        if _attention_only.get():
            return inputs.new_full((*inputs.shape[:-1], self.width), torch.nan)
        return self.layer(inputs)


def drop_unused_layers(network: nn.Module, attend: Callable[[], Floats]) -> None:
    """Make `attention_only` skip the last linear layers, as far as `attend` is unchanged."""
    called: list[tuple[str, int]] = []

    def note(name: str, layer: nn.Module, inputs: Any, outputs: torch.Tensor) -> None:
        called.append((name, outputs.shape[-1]))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if type(layer).forward in _LINEAR:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        expected = attend()
    for name, width in reversed(called):
        layer = network.get_submodule(name)
        network.set_submodule(name, _Unused(layer, width))
        with suppress(Exception):
            if np.array_equal(attend(), expected):
                continue
        network.set_submodule(name, layer)
        return
