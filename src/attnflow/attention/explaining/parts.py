"""Finding the output of each head and MLP during a forward pass, in a model of any family.

A head's output is the product of its attention weights and its values, which is what the output
projection reads. An MLP is recognised by the name of its module.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.core.options.settings import Settings
from attnflow.errors import ModelError

_MLP = re.compile(
    r"\.(mlp|feed_forward|ffn|block_sparse_moe|DenseReluDense|fc2|ffn_output|\d+\.output\.dense)$"
)


class Site(NamedTuple):
    """One layer's heads, or its MLP."""

    layer: int
    is_mlp: bool
    positions: range  # Not all, on one side of an encoder-decoder.


# Takes an output as (row, head, position, width), where an MLP is one head. Returns what to use.
Edit = Callable[[Site, Tensor], Tensor]


@contextmanager
def editing_parts(model: GradientModel, rows: PassInputs, edit: Edit) -> Iterator[None]:
    """For one forward pass within the block. Raises `ModelError` if it lacked any part."""
    with ExitStack() as hooks:
        parts = _Parts(model, rows, edit)
        for module in _mlps(model.network):
            hooks.enter_context(module.register_forward_hook(parts.after_mlp))
        with parts:
            yield
    info = model.info
    uneven = info.hybrid or info.encoder_layers
    if parts.n_layers != info.n_layers or not (
        parts.n_mlps == info.n_layers or (uneven and parts.n_mlps)
    ):
        raise ModelError(
            f"{model.name} cannot be patched: of its {info.n_layers} layers, the heads' outputs "
            f"were found in {parts.n_layers}, and an MLP in {parts.n_mlps}. Choose another --model."
        )


@torch.inference_mode()
def check_parts(model: GradientModel) -> None:
    """Raise `ModelError` unless a short input shows all the parts."""
    settings = Settings(model.name, weights="gradient", predictor=model.task.predictor)
    tokens, objective = model.trial_sentence()
    rows = PassInputs([model.scorer_for(tokens, objective, settings)])
    with editing_parts(model, rows, lambda site, output: output):
        model.trace(rows)


def _mlps(network: nn.Module) -> list[nn.Module]:
    found: dict[str, nn.Module] = {}
    for name, module in network.named_modules():
        if _MLP.search(name) and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    # ALBERT's `ffn` is only the first half.
    return [module for name, module in found.items() if f"{name}_output" not in found]


class _Parts(TorchFunctionMode):
    def __init__(self, model: GradientModel, rows: PassInputs, edit: Edit) -> None:
        super().__init__()
        self._model, self._rows, self._edit = model, rows, edit
        self._queries = [queries for queries, _ in model.layer_spans(rows)]
        self.n_layers = self.n_mlps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        from_weights = args and hasattr(args[0], "holds_attention") and isinstance(result, Tensor)
        if from_weights and name in ("matmul", "bmm"):
            self.n_layers += 1
            return self._at(self.n_layers - 1, False, result)
        if from_weights or (name == "softmax" and self._model.is_attention(self._rows, result)):
            result.holds_attention = True  # It stays so through casts, dropout and slices.
        return result

    def after_mlp(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """An MLP has the number of the attention before it. In a hybrid, every layer counts."""
        layer = self.n_mlps if self._model.info.hybrid else self.n_layers - 1
        self.n_mlps += 1
        if isinstance(output, tuple):  # With a router's logits.
            return self._at(layer, True, output[0]), *output[1:]
        return self._at(layer, True, output)

    def _at(self, layer: int, is_mlp: bool, output: Tensor) -> Tensor:
        positions = self._queries[min(layer, len(self._queries) - 1)]
        n_heads = 1 if is_mlp else self._model.info.n_heads
        shaped = output.reshape(len(self._rows.encodings), n_heads, len(positions), -1)
        return self._edit(Site(layer, is_mlp, positions), shaped).reshape(output.shape)
