"""Attention that never holds a T x T matrix, through transformers' attention interface.

The weights are computed for a block of queries at a time. In the backward pass they count as
constants, as relevance needs: the output `O` is then linear in the values `V`, and an edge's
relevance is `A[i, j] * (dO[i] . V[j])`. So the weights are computed again there, and never saved.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from attnflow.attention.checkpoints.hub import loading
from attnflow.core.halt import check_halt

_NAME = "attnflow_blockwise"
# The most weights in a block. On a CPU they should stay in its cache.
_CPU_WEIGHTS, _GPU_WEIGHTS = 1 << 22, 1 << 26
_NEGLIGIBLE = 1e-15  # A smaller weight's products may be denormal numbers, which are very slow.

# Takes a layer's number, float32 (text, head, query, key), and the position of the first query.
# The keys that no query of the block may see can be missing from the end.
OnBlock = Callable[[int, Tensor, int], None]


class Blockwise:
    """The attention of one forward pass, and of any backward passes through it."""

    def __init__(self, on_weights: OnBlock | None = None) -> None:
        """`on_weights` sees each block of attention weights, and may change it in place."""
        self._on_weights = on_weights
        self.on_relevance: OnBlock | None = None
        self._layers: dict[nn.Module, int] = {}
        self._outputs: dict[int, Tensor] = {}  # Kept, so that a layer is cheap to run again.

    @contextmanager
    def installed(self, stack: Any) -> Iterator[None]:
        """A model that does not use the interface keeps its own attention, and reports nothing."""
        before, modules = stack.config._attn_implementation, [*stack.modules()]
        _IN_USE.update(dict.fromkeys(modules, self))
        try:
            with loading(stack.name_or_path):
                stack.set_attn_implementation(_NAME)
            yield
        finally:
            stack.set_attn_implementation(before)
            for module in modules:
                del _IN_USE[module]
            self._outputs.clear()

    def attend(self, module: nn.Module, weights: "_Weights", value: Tensor) -> Tensor:
        layer = self._layers.setdefault(module, len(self._layers))
        if not value.requires_grad:
            return self._output(layer, weights, value)
        if layer not in self._outputs:
            self._outputs[layer] = self._output(layer, weights, value.detach())
        return _HeldFixed.apply(value, self._outputs[layer], weights, self, layer)  # type: ignore[no-untyped-call,no-any-return]

    def _output(self, layer: int, weights: "_Weights", value: Tensor) -> Tensor:
        if not self._on_weights and weights.can_fuse:
            return weights.fused(value)
        parts, wide = [], value.float()
        for start, block in weights.blocks():
            if self._on_weights:
                self._on_weights(layer, block, start)
            parts.append(_grouped_product(block, wide[:, :, : block.shape[-1]]))
        return torch.cat(parts, 2).to(value.dtype)


_IN_USE: dict[nn.Module, Blockwise] = {}


class _Mask:
    """transformers' description of a mask, from which any rows can be made."""

    def __init__(self, **described: Any) -> None:
        self._described = described

    @cached_property
    def plain(self) -> str | None:
        """ "causal" or "open" for a square mask with no padding and no window."""
        given = self._described
        present = given.get("attention_mask")
        if given["q_length"] != given["kv_length"] or not (present is None or present.all()):
            return None
        kinds = {
            masking_utils.causal_mask_function: "causal",
            masking_utils.bidirectional_mask_function: "open",
        }
        return kinds.get(given["mask_function"])

    def rows(self, start: int, count: int) -> Any:
        """(text, 1, query, key): whether each of these queries may see each key."""
        place = {"q_length": count, "q_offset": self._described.get("q_offset", 0) + start}
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        given: dict[str, Any] = self._described | place | always
        return masking_utils.sdpa_mask(**given)


class _Weights(NamedTuple):
    """All that decides one layer's attention weights."""

    query: Tensor  # (text, head, query, width)
    key: Tensor  # Under grouped-query attention it has fewer heads.
    mask: _Mask
    scale: float
    softcap: float | None
    sinks: Tensor | None  # A learned logit for each head, beside its keys' logits.

    @property
    def can_fuse(self) -> bool:
        return bool(self.mask.plain) and self.softcap is None and self.sinks is None

    def fused(self, value: Tensor) -> Tensor:
        # With grouped heads, CUDA would fall back to a whole matrix in float32.
        repeats = self.query.shape[1] // self.key.shape[1]
        key, value = (each.repeat_interleave(repeats, 1) for each in (self.key, value))
        causal = self.mask.plain == "causal"
        return nn.functional.scaled_dot_product_attention(
            self.query, key, value, is_causal=causal, scale=self.scale
        )

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        keys, (n_texts, n_heads, n_queries, _) = self.key.float().contiguous(), self.query.shape
        most = _CPU_WEIGHTS if keys.device.type == "cpu" else _GPU_WEIGHTS
        step = min(max(most // (n_texts * n_heads * keys.shape[2]), 16), 256)
        for start in range(0, n_queries, step):
            check_halt()
            queries = self.query[:, :, start : start + step].float() * self.scale
            seen = keys[:, :, : start + step] if self.mask.plain == "causal" else keys
            yield start, self._softmax(_grouped_product(queries, seen.mT), start)

    def _softmax(self, logits: Tensor, start: int) -> Tensor:
        if self.softcap:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        count, least = logits.shape[2], torch.finfo(logits.dtype).min
        if self.mask.plain == "causal":
            later = logits.new_ones((count, count), dtype=torch.bool).triu_(1)
            logits[..., start:].masked_fill_(later, least)
        elif not self.mask.plain:
            logits.masked_fill_(~self.mask.rows(start, count).to(logits.device), least)
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:3], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1].contiguous()


class _HeldFixed(torch.autograd.Function):
    """Returns `output`, with the gradient that it has when the attention weights are constants."""

    @staticmethod
    def forward(
        context: Any, value: Tensor, output: Tensor, weights: _Weights, owner: Blockwise, layer: int
    ) -> Tensor:
        context.save_for_backward(weights.query, weights.key, value)
        context.others, context.owner, context.layer = weights[2:], owner, layer
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        query, key, value = context.saved_tensors
        values = value.float().contiguous()
        to_values = torch.zeros_like(values)
        for start, block in _Weights(query, key, *context.others).blocks():
            n_queries, n_keys = torch.threshold_(block, _NEGLIGIBLE, 0).shape[2:]
            to_output = gradients[0][:, :, start : start + n_queries].float().contiguous()
            to_values[:, :, :n_keys] += _grouped(block, values).mT @ _grouped(to_output, values)
            relevance = _grouped_product(to_output, values[:, :, :n_keys].mT).mul_(block)
            context.owner.on_relevance(context.layer, relevance, start)
        return to_values.to(value.dtype), None, None, None, None


def _grouped(by_head: Tensor, shared: Tensor) -> Tensor:
    """Stack the rows of the heads that share one head of `shared`."""
    return by_head.reshape(*shared.shape[:2], -1, by_head.shape[-1])


def _grouped_product(by_head: Tensor, shared: Tensor) -> Tensor:
    return (_grouped(by_head, shared) @ shared).view(*by_head.shape[:3], -1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    others = attention_mask, scale, given.get("softcap"), given.get("s_aux")
    output = _IN_USE[module].attend(module, _Weights(query.detach(), key.detach(), *others), value)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _Mask)
