"""ALTI (Ferrando, Gállego and Costa-jussà 2022), a competitor in `evaluate`.

An attention block's output is split into a vector for each key. An edge's weight is what the output
would lose without that vector, in the L1 norm. Hooks find the blocks during a forward pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import PredictionScorer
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
    norm: Any = None  # The first normalisation layer after the projection.
    norm_input: Tensor | None = None


def alti(model: GradientModel, scorer: PredictionScorer) -> Floats:
    """(query, input): the product of the layers' matrices. It does not depend on the label."""
    if model.info.encoder_layers:
        raise SentenceError(_UNKNOWN)
    plain = PredictionScorer(model.task, *scorer.sentence[:2], Objective(), scorer.token_texts)
    with torch.inference_mode():
        return model.run_or_diagnose(lambda: _rollout(model, PassInputs([plain])))


def _rollout(model: GradientModel, rows: PassInputs) -> Floats:
    with ExitStack() as stack:
        recorder = _BlockRecorder(model, rows)
        for module in model.network.modules():
            if hasattr(module, "weight") or "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(recorder.before))
                stack.enter_context(module.register_forward_hook(recorder.after))
        stack.enter_context(recorder)
        states = model.trace(rows, layers=True).states
    if model.info.hybrid or len(recorder.blocks) != len(states) - 1:
        raise SentenceError(_UNKNOWN)
    post_norm = any(each is states[-2] for each in recorder.projected)
    product = torch.eye(rows.width, dtype=torch.float64)
    for block, state in zip(recorder.blocks, states, strict=False):
        weights = torch.cat(list(_contributions(block, state[0].float(), post_norm))).double()
        weights += torch.diag(weights.sum(-1) == 0)
        product = (weights / weights.sum(-1, keepdim=True)) @ product
    return product.numpy()


def _contributions(block: _Block, state: Tensor, post_norm: bool) -> Iterator[Tensor]:
    """Yield the edge weights (query, key), for a chunk of queries at a time."""
    if block.values is None or block.output is None or block.norm_input is None:
        raise SentenceError(_UNKNOWN)
    attention, output = block.attention.float(), block.output.float()
    feeds_norm = partial(_close, block.norm_input.float(), block=block)
    n_heads, length, _ = block.values.shape
    by_head = torch.einsum("hg,hkw->hkgw", torch.eye(n_heads).to(block.values), block.values)
    bias = block.projection(by_head.new_zeros(1, by_head[0, 0].numel())).float()
    by_key = block.projection(by_head.flatten(2).contiguous()).float() - bias
    norms_output = feeds_norm(output)
    adds_up = _close(torch.einsum("hqk,hkd->qd", attention, by_key) + bias, output, block)
    joins = norms_output or feeds_norm(state + output) or feeds_norm(state)
    if not (adds_up and joins):
        raise SentenceError(_UNKNOWN)
    result = block.norm(block.norm_input).float() if norms_output or post_norm else state + output
    step = max(1, _NUMBERS_AT_ONCE // by_key[0].numel())
    for queries in torch.arange(length).split(step):  # type: ignore[no-untyped-call]
        parts = torch.einsum("hqk,hkd->qkd", attention[:, queries], by_key)
        whole = result[queries]
        if norms_output:
            parts, whole = _apply_norm(block, queries, parts), whole + state[queries]
        parts[range(len(queries)), queries] += state[queries]
        if post_norm and not norms_output:
            parts = _apply_norm(block, queries, parts)
        left = (whole[:, None] - parts).abs().sum(-1)
        yield (whole.abs().sum(-1, keepdim=True) - left).relu().cpu()


def _apply_norm(block: _Block, queries: Tensor, parts: Tensor) -> Tensor:
    """Apply the block's norm to `parts`, with the whole input's deviation and no bias."""
    assert block.norm_input is not None
    norm, whole = block.norm, block.norm_input[queries, None].float()
    if isinstance(norm, nn.LayerNorm):
        parts, whole = (each - each.mean(-1, keepdim=True) for each in (parts, whole))
        gain = norm.weight
    else:
        gain = norm(torch.ones_like(block.norm_input[:1]))
    return parts * gain * (whole.square().mean(-1, keepdim=True) + 1e-12).rsqrt()


def _close(found: Tensor, expected: Tensor, block: _Block) -> bool:
    allowed = max(1e-3, 4 * torch.finfo(block.attention.dtype).eps)
    same_shape = found.shape == expected.shape
    return same_shape and bool((found - expected).norm() <= allowed * expected.norm())


class _BlockRecorder(TorchFunctionMode):
    """Records each block: softmax, product with the values, output projection, and norm."""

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
                block.norm, block.norm_input = module, inputs[0][0].clone()

    def after(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if self.blocks and (block := self.blocks[-1]).projection is module:
            block.output = output[0].clone()
