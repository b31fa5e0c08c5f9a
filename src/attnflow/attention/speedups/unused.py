"""Leaving out the work that comes after the last attention: a seventh of DistilBERT's."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from attnflow.core.arrays import Floats


class _Unused(nn.Module):
    """It gives NaN, so if any attention did depend on it, that sentence would fail in the open."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.weight = width, torch.empty(0)  # T5 asks for the weight's type.

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.new_full((*inputs.shape[:-1], self.width), torch.nan)


def drop_unused_layers(network: nn.Module, attend: Callable[[], Floats]) -> None:
    """Replace linear layers, from the last one called, for as long as `attend` gives the same."""
    called: list[tuple[str, int]] = []

    def note(name: str, layer: nn.Module, inputs: Any, outputs: torch.Tensor) -> None:
        called.append((name, outputs.shape[-1]))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | Conv1D):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        expected = attend()
    for name, width in reversed(called):
        layer = network.get_submodule(name)
        network.set_submodule(name, _Unused(width))
        with suppress(Exception):
            if np.array_equal(attend(), expected):
                continue
        network.set_submodule(name, layer)
        return
