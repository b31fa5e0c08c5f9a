"""Linearising a model, so that its backward pass splits the explained score exactly.

Attention weights, each norm's deviation, gates and each activation's ratio `f(x) / x` are treated
as constants, and a product of two live factors gives half of its gradient to each. The outputs stay
the same, but are now linear in the embeddings and the biases, so `value * gradient` is a tensor's
part of the score. The rules apply to operations, not model families; `check` detects a missed one.

This is layer-wise relevance propagation, after CP-LRP (Ali et al. 2022) and AttnLRP (Achtibat et
al. 2024).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS

from attnflow.errors import SentenceError

# Hooked as modules, since some take several operations. A sigmoid is a gate, not an activation.
_ACTIVATION_LAYERS: tuple[Any, ...] = tuple(
    {kind[0] if isinstance(kind, tuple) else kind for kind in ACT2CLS.values()} - {nn.Sigmoid}
)
_ACTIVATIONS = {"gelu", "silu", "tanh", "mish", "elu", "clamp", "clip"}
_DETACHED = {"rsqrt", "sqrt", "pow", "square", "var", "std", "norm", "sigmoid", "softplus", "exp"}
_PRODUCTS = {"mul", "rmul", "imul", "matmul", "bmm", "einsum"}
_QUOTIENTS = {"div", "truediv", "itruediv"}
_SUMS = {"add": 1, "radd": 1, "iadd": 1, "sub": -1, "isub": -1}
_BIAS_AT = {"linear": 2, "addmm": 0, "conv1d": 2, "packed_linear": 2}


class Linearised(TorchFunctionMode):
    """A "live" tensor depends on `anchor` or the embeddings. Differentiate by both."""

    def __init__(self, is_attention: Callable[[Tensor], bool], device: torch.device) -> None:
        super().__init__()
        self._is_attention = is_attention
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        self._bias_parts: list[Tensor] = []

    def check(self, scores: Tensor, tokens: Tensor, dtype: torch.dtype) -> None:
        """After a backward pass, the relevance of tokens and biases must add up to the scores."""
        parts = torch.cat([each.flatten().cpu().double() for each in (tokens, *self._bias_parts)])
        scores = scores.cpu().double()
        self.forget_biases()
        allowed = max(1e-4, 4 * torch.finfo(dtype).eps) * (parts.abs().sum() + scores.abs().sum())
        if not abs(parts.sum() - scores.sum()) <= allowed:
            raise SentenceError(
                f"the parts of its score add up to {parts.sum():.4g}, not {scores.sum():.4g}"
            )

    def forget_biases(self) -> None:
        """Call this after a backward pass that is not checked."""
        self._bias_parts.clear()

    @contextmanager
    def running(self, network: nn.Module) -> Iterator[None]:
        thread, inputs = get_ident(), []

        def before(module: nn.Module, arguments: Any) -> Any:
            if get_ident() == thread:
                inputs.append(arguments[0])
                return (arguments[0].detach(), *arguments[1:])
            return None

        def after(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            return _by_ratio(inputs.pop(), output) if get_ident() == thread else output

        with ExitStack() as stack:
            for module in network.modules():
                if isinstance(module, _ACTIVATION_LAYERS):
                    stack.enter_context(module.register_forward_pre_hook(before))
                    stack.enter_context(module.register_forward_hook(after))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        args = list(args)
        live = [each for each in args if _is_live(each)]
        if not live:
            return func(*args, **kwargs)
        if all(hasattr(each, "is_attention") for each in live):  # Casts, slices, masks.
            return _mark_attention(func(*args, **kwargs))
        return self._apply(name, func, args, kwargs, live)

    def _apply(self, name: str, func: Any, args: list[Any], kwargs: Any, live: list[Tensor]) -> Any:
        def detached() -> Any:
            return func(*(each.detach() if _is_live(each) else each for each in args), **kwargs)

        if name == "softmax":
            weights = detached()
            if not self._is_attention(weights):  # Such as a mixture-of-experts router's.
                return weights
            return _mark_attention(_stop_gradient(weights, self.anchor))
        if name in _DETACHED:
            return detached()
        if name in _ACTIVATIONS and func.__name__.endswith("_"):  # In place, as OLMo's clip_qkv.
            before = args[0].clone()
            after = func(before.detach().clone(), *args[1:], **kwargs)
            return args[0].copy_(_by_ratio(before, after))
        if name in _ACTIVATIONS:
            return _by_ratio(args[0], detached())
        if name in ("layer_norm", "rms_norm"):
            return self._norm(name == "layer_norm", detached(), *args, **kwargs)
        if name in _QUOTIENTS and _is_live(args[1]):
            args[1] = args[1].detach()
        if name == "linalg_solve_triangular":  # Mixes tokens in Qwen3.5's gated delta rule.
            args[0] = args[0].detach()
        has_attention = any(hasattr(x, "is_attention") for x in live)
        if name in _PRODUCTS and len(live) > 1 and not has_attention:
            args = [_scaled(x, x.detach(), 1 / len(live)) if _is_live(x) else x for x in args]
        constant = None
        if name in _SUMS and len(live) == 1:
            constant = args[1] * _SUMS[name] if _is_live(args[0]) else args[0]
        elif name in _BIAS_AT:
            constant = args[_BIAS_AT[name]] if len(args) > _BIAS_AT[name] else kwargs.get("bias")
            if name == "conv1d" and constant is not None:
                constant = constant[:, None]
        return self._track_bias(func(*args, **kwargs), constant)

    def _norm(
        self,
        centred: bool,
        output: Tensor,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        given = dict(zip(("bias", "eps") if centred else ("eps",), more, strict=False)) | named
        eps = given.get("eps") or (1e-5 if centred else torch.finfo(input.dtype).eps)
        axes = tuple(range(-len(normalized_shape), 0))
        if centred:
            input = input - input.mean(axes, keepdim=True)
        scale = (input.detach().float().square().mean(axes, keepdim=True) + eps).rsqrt()
        slope = (scale if weight is None else scale * weight).to(input.dtype)
        return self._track_bias(_scaled(input, output, slope), given.get("bias"))

    def _track_bias(self, output: Any, constant: Any) -> Any:
        if constant is not None and _is_live(output):
            output.register_hook(partial(self._record_bias, constant))
        return output

    def _record_bias(self, constant: Any, slope: Tensor) -> None:
        shape = getattr(constant, "shape", ())
        self._bias_parts.append((slope.float().sum_to_size(shape) * constant).sum())


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _mark_attention(value: Any) -> Any:
    if isinstance(value, Tensor):
        value.is_attention = True  # type: ignore[attr-defined]
    return value


def _by_ratio(input: Tensor, output: Tensor) -> Any:
    if not input.requires_grad:
        return output
    return _scaled(input, output, (output / input.detach()).nan_to_num_(0, 0, 0))


class _Scaled(torch.autograd.Function):
    """Returns `output`, with the gradient of `input * slope`."""

    @staticmethod
    def forward(context: Any, input: Tensor, output: Tensor, slope: Tensor | float) -> Tensor:
        context.save_for_backward(torch.as_tensor(slope))  # So that checkpointing can free it.
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * context.saved_tensors[0], None, None


class _GradientStop(torch.autograd.Function):
    """Attention that gets a gradient, and passes none on."""

    @staticmethod
    def forward(context: Any, weights: Tensor, anchor: Tensor) -> Tensor:
        return weights.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


_scaled: Any = _Scaled.apply
_stop_gradient: Any = _GradientStop.apply
