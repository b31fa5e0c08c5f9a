"""Finding out whether a model's attention is causal, by running it up to its first softmax.

The model's class does not tell: XLNet is listed with the decoders, and Gemma may be either.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnflow.attention.devices import may_fail

_TOKENS = 5


class _FoundAttention(Exception):
    """Stops the forward pass, and carries the first attention matrix."""


class _FirstAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        attends = getattr(func, "__name__", "") == "softmax" and result.ndim > 2
        if attends and result.shape[-2] == _TOKENS <= result.shape[-1]:
            raise _FoundAttention(result[..., :_TOKENS])
        return result


def is_causal(stack: Any) -> bool | None:
    """None if no attention softmax was seen."""
    embeddings = stack.get_input_embeddings().weight
    ids = torch.full((1, _TOKENS), len(embeddings) // 2, device=embeddings.device)
    with may_fail():  # `Model.probe` will report anything that is wrong with the model.
        try:
            with torch.inference_mode(), _FirstAttention():
                stack(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        except _FoundAttention as seen:
            return not seen.args[0].triu(1).any()
    return None


def fill_with_zeros(network: Any) -> None:
    """Let a network on the meta device run, with weights that take no memory."""
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    network.initialize_weights()  # This sets only the buffers, such as a causal mask.
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            zeros = torch.zeros((), dtype=weight.dtype, device="cpu").expand(weight.shape)
            setattr(module, name, torch.nn.Parameter(zeros, requires_grad=False))
