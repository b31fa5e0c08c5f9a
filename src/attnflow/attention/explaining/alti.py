"""ALTI (Ferrando, Gállego and Costa-jussà 2022), a competitor in `evaluate`.

An attention block's output is split into a vector for each key. An edge weighs what the output
would lose without that vector, in the L1 norm. The blocks are found by watching a pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.question import Question
from attnflow.core.arrays import Floats
from attnflow.core.text.objective import Objective
from attnflow.errors import SentenceError

_NUMBERS_AT_ONCE = 1 << 24
_UNKNOWN = "ALTI does not know the form of this model's attention blocks"


@dataclass
class _Block:
    attention: Tensor  # (head, query, key)
    values: Tensor | None = None  # (head, key, width)
    projection: Any = None
    output: Tensor | None = None  # The projection's.
    norm: Any = None  # The first after it, with its input.
    normed: Tensor | None = None


def alti(model: GradientModel, question: Question) -> Floats:
    """(query, input): the product of the layers' matrices. It does not depend on the label."""
    if model.info.encoder_layers:
        raise SentenceError(_UNKNOWN)
    plain = Question(model.task, *question.sentence[:2], Objective(), question.token_texts)
    with torch.inference_mode():
        return model.guarded(lambda: _rollout(model, PassInputs([plain])))


def _rollout(model: GradientModel, rows: PassInputs) -> Floats:
    with ExitStack() as stack:
        watcher = _Watcher(model, rows)
        for module in model.network.modules():
            if hasattr(module, "weight") or "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(watcher.before))
                stack.enter_context(module.register_forward_hook(watcher.after))
        stack.enter_context(watcher)
        states = model.trace(rows, layers=True).states
    if model.info.hybrid or len(watcher.blocks) != len(states) - 1:
        raise SentenceError(_UNKNOWN)
    norms_last = any(each is states[-2] for each in watcher.projected)
    product = torch.eye(rows.width, dtype=torch.float64)
    for block, state in zip(watcher.blocks, states, strict=False):
        weights = torch.cat(list(_contributions(block, state[0].float(), norms_last))).double()
        weights += torch.diag(weights.sum(-1) == 0)
        product = (weights / weights.sum(-1, keepdim=True)) @ product
    return product.numpy()


def _contributions(block: _Block, state: Tensor, norms_last: bool) -> Iterator[Tensor]:
    """(query, key), for some queries at a time."""
    if block.values is None or block.output is None or block.normed is None:
        raise SentenceError(_UNKNOWN)
    attention, output, normed = (x.float() for x in (block.attention, block.output, block.normed))
    n_heads, length, _ = block.values.shape
    alone = torch.einsum("hg,hkw->hkgw", torch.eye(n_heads).to(block.values), block.values)
    bias = block.projection(alone.new_zeros(1, alone[0, 0].numel())).float()
    written = block.projection(alone.flatten(2).contiguous()).float() - bias
    norms_output = _close(normed, output, block)
    adds_up = _close(torch.einsum("hqk,hkd->qd", attention, written) + bias, output, block)
    joins = norms_output or _close(normed, state + output, block) or _close(normed, state, block)
    if not (adds_up and joins):
        raise SentenceError(_UNKNOWN)
    result = block.norm(block.normed).float() if norms_output or norms_last else state + output
    step = max(1, _NUMBERS_AT_ONCE // written[0].numel())
    for queries in torch.arange(length).split(step):  # type: ignore[no-untyped-call]
        parts = torch.einsum("hqk,hkd->qkd", attention[:, queries], written)
        whole = result[queries]
        if norms_output:
            parts, whole = _through(block, queries, parts), whole + state[queries]
        parts[range(len(queries)), queries] += state[queries]
        if norms_last and not norms_output:
            parts = _through(block, queries, parts)
        left = (whole[:, None] - parts).abs().sum(-1)
        yield (whole.abs().sum(-1, keepdim=True) - left).relu().cpu()


def _through(block: _Block, queries: Tensor, parts: Tensor) -> Tensor:
    """The norm with its deviation held, and no bias."""
    assert block.normed is not None
    norm, whole = block.norm, block.normed[queries, None].float()
    if isinstance(norm, nn.LayerNorm):
        parts, whole = (each - each.mean(-1, keepdim=True) for each in (parts, whole))
        gain = norm.weight
    else:
        gain = norm(torch.ones_like(block.normed[:1]))
    return parts * gain * (whole.square().mean(-1, keepdim=True) + 1e-12).rsqrt()


def _close(found: Tensor, expected: Tensor, block: _Block) -> bool:
    allowed = max(1e-3, 4 * torch.finfo(block.attention.dtype).eps)
    same_shape = found.shape == expected.shape
    return same_shape and bool((found - expected).norm() <= allowed * expected.norm())


class _Watcher(TorchFunctionMode):
    """After each attention come its product with the values, a projection, and a norm."""

    def __init__(self, model: GradientModel, rows: PassInputs) -> None:
        super().__init__()
        self._model, self._rows = model, rows
        self.blocks: list[_Block] = []
        self.projected: list[Tensor] = []  # The inputs of linear layers.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        if name == "softmax" and self._model.is_attention(self._rows, result):
            self.blocks.append(_Block(result))
        elif name in ("matmul", "bmm") and self.blocks and self.blocks[-1].values is None:
            block = self.blocks[-1]
            block.attention, block.values = (each.flatten(0, -3) for each in args)
        return result

    def before(self, module: nn.Module, inputs: Any) -> None:
        is_norm = "Norm" in type(module).__name__
        self.projected += () if is_norm else inputs[:1]
        if self.blocks and (block := self.blocks[-1]).values is not None:
            if block.projection is None:
                block.projection = module
            elif is_norm and block.norm is None:
                block.norm, block.normed = module, inputs[0][0].clone()

    def after(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if self.blocks and (block := self.blocks[-1]).projection is module:
            block.output = output[0].clone()
