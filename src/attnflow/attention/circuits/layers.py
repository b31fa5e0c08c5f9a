"""The modules through which each layer of a decoder reads and writes the residual stream.

They are found by their names. Whether the model really works that way is checked by running it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.errors import ModelError


class Projection(NamedTuple):
    """The part of a linear layer that gives the heads their queries, keys or values."""

    weight: Tensor  # (group of heads, residual width, head's width)
    bias: Tensor  # (group of heads, 1, head's width)

    def of_each_head(self, inputs: Tensor) -> Tensor:
        """From each head's own input (row, head, position, width) to (row, position, head, ...)."""
        n_rows, n_heads, length, width = inputs.shape
        grouped = inputs.transpose(0, 1).reshape(len(self.weight), -1, width)
        found = torch.baddbmm(self.bias, grouped, self.weight)
        return found.view(n_heads, n_rows, length, -1).permute(1, 2, 0, 3)


class Layer:
    def __init__(self, block: nn.Module, config: Any, like: Tensor) -> None:
        self.attention_norm = _child(block, "ln_1", "input_layernorm")
        self.attention = _child(block, "attn", "self_attn", "attention")
        self.output = _child(self.attention, "c_proj", "o_proj", "dense")
        self.mlp_norm = _child(block, "ln_2", "post_attention_layernorm")
        self.mlp = _child(block, "mlp")
        # Pythia's MLP runs beside its layer's heads, and does not read them.
        self.is_parallel = bool(getattr(config, "use_parallel_residual", False))
        self.n_heads, width = config.num_attention_heads, config.hidden_size
        self._head_width = getattr(config, "head_dim", None) or width // self.n_heads
        self._is_interleaved = hasattr(self.attention, "query_key_value")
        if hasattr(self.attention, "q_proj"):
            self.linears = [_child(self.attention, f"{port}_proj") for port in "qkv"]
        else:
            self.linears = [_child(self.attention, "c_attn", "qkv_proj", "query_key_value")]
        like = like.to(next(block.parameters(), like).device)  # A packed layer may have none.
        self._projections = self._find_projections(width, like)
        written, _ = _matrix_of(self.output, self.n_heads * self._head_width, like)
        self._written = written.view(self.n_heads, self._head_width, width)

    def project(self, residuals: Tensor) -> list[Tensor]:
        """The output of each of `linears`, if each receiver reads a residual stream of its own.

        `residuals` is (row, receiver, position, width), with the queries, keys and values in turn.
        """
        by_port = self.attention_norm.forward(residuals).chunk(3, 1)
        found = [each.of_each_head(x) for each, x in zip(self._projections, by_port, strict=True)]
        if len(self.linears) == 1:
            found = [torch.cat(found, -1 if self._is_interleaved else -2)]
        return [each.flatten(2) for each in found]

    def written_by_heads(self, values: Tensor) -> Tensor:
        """What each head adds to the residual stream, as (row, head, position, width), without the
        bias that they share. `values` is the input of `output`.
        """
        by_head = values.unflatten(-1, (self.n_heads, -1))  # type: ignore[no-untyped-call]
        return torch.einsum("rphv,hvw->rhpw", by_head, self._written)

    @contextmanager
    def ungrouped(self) -> Iterator[None]:
        """With grouped queries, give each head keys and values of its own."""
        wanted = {"num_key_value_groups": 1, "num_key_value_heads": self.n_heads}
        attributes = vars(self.attention)
        before = {name: attributes[name] for name in wanted if name in attributes}
        attributes.update({name: wanted[name] for name in before})
        try:
            yield
        finally:
            attributes.update(before)

    def _find_projections(self, width: int, like: Tensor) -> list[Projection]:
        weights, biases = zip(
            *(_matrix_of(each, width, like) for each in self.linears), strict=True
        )
        return [*map(Projection, self._by_port(weights), self._by_port(biases))]

    def _by_port(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """From (input, output) for each of `linears` to (group, input, output) for each port."""
        by_head = [x.view(len(x), -1, self._head_width).transpose(0, 1) for x in matrices]
        if len(by_head) == 3:
            return by_head
        (fused,) = by_head
        if self._is_interleaved:
            return [fused[port::3] for port in range(3)]
        return [fused[: self.n_heads], *fused[self.n_heads :].chunk(2)]


def require_decoder(info: ModelInfo, name: str) -> None:
    if not info.causal or info.hybrid or info.encoder_layers:
        raise unsupported(name, "it is not a decoder with attention in every layer")


def unsupported(name: str, cause: str) -> ModelError:
    return ModelError(
        f"The edges of {name} cannot be patched: {cause}. Circuits work on GPT-2, Pythia, and "
        "decoders built like Llama; for this model, use `attnflow patch`."
    )


def find_layers(
    stack: Any, dtype: torch.dtype, device: torch.device
) -> tuple[list[Layer], nn.Module]:
    """The layers, and the normalisation before the logits. Raises `ModelError` with the cause."""
    like = torch.empty(0, dtype=dtype, device=device)
    layers = [Layer(block, stack.config, like) for block in _child(stack, "h", "layers").children()]
    return layers, _child(stack, "ln_f", "norm", "final_layer_norm")


def _child(module: nn.Module, *names: str) -> nn.Module:
    for name in names:
        if isinstance(found := getattr(module, name, None), nn.Module):
            return found
    raise ModelError(f"its {type(module).__name__} has no module {' or '.join(names)}")


@torch.inference_mode(False)
@torch.no_grad()
def _matrix_of(linear: Any, n_inputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer's weights (input, output) and bias (1, output). Those of a layer that is
    packed, or has an adapter, are read from its outputs.
    """
    bias = linear(like.new_zeros(1, n_inputs))
    if type(linear) is nn.Linear:
        return linear.weight.T, bias
    return linear(torch.eye(n_inputs, dtype=like.dtype, device=like.device)) - bias, bias
