"""Linear layers on oneDNN, in float32: on AMD processors, far faster than PyTorch's own."""

import platform

import torch
from torch import nn


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out once, in the order that oneDNN reads them."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous())
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        outputs: torch.Tensor = linear(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def pack_linear_layers(network: nn.Module) -> None:
    """Swap a CPU network's linear layers in place, where this build of PyTorch can."""
    from transformers.pytorch_utils import Conv1D

    if not is_available():
        return
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, _PackedLinear(child.weight, child.bias))
            elif type(child) is Conv1D:  # GPT-2's linear layer, stored transposed.
                setattr(parent, name, _PackedLinear(child.weight.T, child.bias))


def is_available() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
