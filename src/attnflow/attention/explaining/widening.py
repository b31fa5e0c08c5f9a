"""Running a 16-bit model in float32, one operation at a time, with no second copy of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NARROW = (torch.bfloat16, torch.float16)


@contextmanager
def widened() -> Iterator[None]:
    with _Widening(), torch.autograd.graph.saved_tensors_hooks(_keep, _restore):
        yield


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(_wide, args), **{name: _wide(v) for name, v in (kwargs or {}).items()})


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        wide: Any = value.float()
        wide.narrow_source = value
        return wide
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _keep(saved: Tensor) -> Any:
    """Save the 16-bit weight and the view's geometry for backward, not the float32 copy."""
    source = getattr(saved if saved._base is None else saved._base, "narrow_source", None)
    if source is None:
        return saved.detach()
    return source, saved.shape, saved.stride(), saved.storage_offset()


def _restore(kept: Any) -> Any:
    return kept if isinstance(kept, Tensor) else kept[0].float().as_strided(*kept[1:])
