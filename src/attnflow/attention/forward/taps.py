"""Hooks that take each layer's attention at once. transformers would keep all to the end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import nn

# The modules that compute attention, each with the index of the attention among its outputs.
Taps = dict[nn.Module, int]


def find_taps(stack: nn.Module, attend: Callable[[], Sequence[torch.Tensor]]) -> Taps:
    """Find the module that first outputs each of `attend`'s tensors; empty if one has none."""
    makers: dict[int, tuple[nn.Module, int, Any]] = {}  # Holds each part, so no id is reused.

    def note(module: nn.Module, inputs: Any, outputs: Any) -> None:
        for place, part in enumerate(outputs if type(outputs) is tuple else ()):
            makers.setdefault(id(part), (module, place, part))

    with ExitStack() as hooks:
        for module in stack.modules():
            hooks.enter_context(module.register_forward_hook(note))
        found = [makers.get(id(layer)) for layer in attend()]
    return {maker[0]: maker[1] for maker in found if maker} if all(found) else {}


@contextmanager
def tapping(taps: Taps, take: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Pass this thread's attention to `take`. The model gets a NaN view that uses no memory."""
    thread = get_ident()

    def divert(module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if get_ident() != thread:
            return outputs
        parts, attention = list(outputs), outputs[taps[module]]
        take(attention)
        parts[taps[module]] = attention.new_full((), torch.nan).expand(attention.shape)
        return tuple(parts)

    with ExitStack() as hooks:
        for module in taps:  # Ahead of transformers' own hook, which keeps what it sees.
            hooks.enter_context(module.register_forward_hook(divert, prepend=True))
        yield
