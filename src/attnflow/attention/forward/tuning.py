"""Lasting changes to a model that attnflow has loaded. Its attention, outputs and gradients stay
the same. A model that the caller lent is left as it is.
"""

from functools import partial

import torch

from attnflow.attention.forward.model import Model
from attnflow.attention.speedups.onednn import pack_linear_layers
from attnflow.attention.speedups.unused import drop_unused_layers
from attnflow.core.halt import check_halt


def make_cancellable(model: Model) -> None:
    """Let a cancelled job stop at any layer, on the way forward or back."""
    for module in model.stack.modules():
        if isinstance(module, torch.nn.ModuleList):
            for layer in module:
                layer.register_forward_pre_hook(_heed_halt)


def speed_up(model: Model) -> None:
    attend = partial(model.attend_in_trial, [model.inputs.made_up()])
    with model.in_trial():
        drop_unused_layers(model.stack, attend)
        if model.device.type == "cpu" and model.dtype == torch.float32:
            pack_linear_layers(model.stack, attend)
        model.probe()


def _heed_halt(layer: torch.nn.Module, inputs: tuple[object, ...]) -> None:
    check_halt()
    if inputs and isinstance(inputs[0], torch.Tensor) and inputs[0].requires_grad:
        inputs[0].register_hook(check_halt)  # type: ignore[no-untyped-call]
