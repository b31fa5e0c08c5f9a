"""Linear layers on oneDNN, in float32: on AMD processors, far faster than PyTorch's own."""

import os
import platform
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, wrap_torch_function
from transformers.pytorch_utils import Conv1D

from attnflow.core.arrays import Floats

# By default oneDNN and PyTorch cache kernels for 1,024 shapes (500 MB), and nearly every pass has
# new shapes. Both read these variables at their first use.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "32")

# If a larger share of a gradient's rows is non-zero, skipping the rest saves less than it costs.
_WORTH_SKIPPING = 0.95


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out once, in the order that oneDNN reads them."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous())
        self.bias = None if bias is None else bias.detach().clone()

    @cached_property
    def transposed(self) -> "_PackedLinear":
        """Packed weights have no autograd. The transposed layer computes the input gradient."""
        return _PackedLinear(self.weight.to_dense().T, None)

    def forward(self, inputs: torch.Tensor) -> Any:
        if inputs.requires_grad and torch.is_grad_enabled():
            return packed_linear(inputs, self, self.bias)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


@wrap_torch_function(lambda inputs, layer, bias: (inputs,))
def packed_linear(inputs: torch.Tensor, layer: _PackedLinear, bias: torch.Tensor | None) -> Any:
    """Wrapped so that a `TorchFunctionMode` sees this call and its bias, as with `linear`."""
    # With more axes, oneDNN would give a view, which a model could then not change in place.
    rows = _DifferentiableLinear.apply(inputs.reshape(-1, inputs.shape[-1]), layer)  # type: ignore[no-untyped-call]
    return rows.view(*inputs.shape[:-1], rows.shape[-1])


class _DifferentiableLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: _PackedLinear) -> Any:
        context.layer = layer
        return layer.forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient, transposed = gradients[0].contiguous(), context.layer.transposed
        n_rows, (start, stop) = gradient.shape[0], _nonzero_rows(gradient.numpy())
        if stop - start > _WORTH_SKIPPING * n_rows:
            return transposed.forward(gradient), None
        found = transposed.forward(gradient[start:stop])
        return nn.functional.pad(found, (0, 0, start, n_rows - stop)), None


def _nonzero_rows(gradient: Floats) -> tuple[int, int]:
    """A range of rows outside which all are zero. In a decoder, the tokens after the predicting one
    have no gradient, and in the last layer neither have those before it.
    """
    (rows,) = gradient[:, 0].nonzero()  # A guess from one column, so as not to read them all.
    start, stop = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 1)
    return (0, len(gradient)) if gradient[:start].any() or gradient[stop:].any() else (start, stop)


class _OtherUses(TorchFunctionMode):
    """Records the parameters that are used outside a linear layer's product, as in Mamba."""

    def __init__(self) -> None:
        self.weights: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and func not in (nn.functional.linear, torch.addmm):
            self.weights |= {id(each) for each in args if isinstance(each, nn.Parameter)}
        return result


def pack_linear_layers(network: nn.Module, run: Callable[[], object]) -> None:
    """Swap a CPU network's linear layers in place, where this build of PyTorch can."""
    if not is_available():
        return
    with (other_uses := _OtherUses()):
        run()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D) and id(child.weight) not in other_uses.weights:
                layer: Any = child  # GPT-2's Conv1D is a linear layer, stored transposed.
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                setattr(parent, name, _PackedLinear(weight, layer.bias))


def is_available() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
