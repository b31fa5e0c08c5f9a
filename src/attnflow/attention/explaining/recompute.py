"""Activation checkpointing: keep only each layer's input, and run it again for its gradient."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

# Gives the context in which a layer first ran.
Rules = Callable[[nn.Module], AbstractContextManager[Any]]


@contextmanager
def checkpointing(stack: nn.Module, rules: Rules) -> Iterator[None]:
    """For a forward pass within the block. transformers' own would need training mode."""
    with ExitStack() as undo:
        for layer in stack.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                if "forward" in vars(layer):  # accelerate's, which moves inputs between devices
                    undo.callback(setattr, layer, "forward", layer.forward)
                else:
                    undo.callback(delattr, layer, "forward")
                layer.forward = partial(
                    _run, layer.forward, _ReusableContext(partial(rules, layer))
                )
        yield


class _ReusableContext(ExitStack[Any]):
    """A context that can be entered once for each backward pass."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        return self.enter_context(self._make())


def _run(forward: Any, again: _ReusableContext, /, *given: Any, **named: Any) -> Any:
    return checkpoint(
        partial(forward, **named),
        *given,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), again),
    )
