"""The conditions that a model runs under, and who is to blame when it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from attnflow.attention.devices import (
    blaming_devices,
    full_precision,
    is_broken,
    is_out_of_memory,
    outputs_left_in_place,
    release_memory,
    selected,
)
from attnflow.errors import AttnflowError, DeviceError, SentenceError, first_line

Result = TypeVar("Result")
# A network's attention is switched for some passes, so only one thread at a time may run it.
_LOCKS: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()


class Guard:
    def __init__(
        self, network: nn.Module, stack: nn.Module, device: torch.device, name: str
    ) -> None:
        """`device` is that of the inputs. The layers of `stack` may be on others too."""
        self._network, self._device, self._name = network, device, name
        self._devices = {weight.device for weight in stack.parameters() if not weight.is_meta}
        self._lock = _LOCKS.setdefault(stack, RLock())

    @contextmanager
    def in_trial(self) -> Iterator[None]:
        with blaming_devices(self._name, self._devices), self._running():
            yield

    def run(
        self, work: Callable[[], Result], shrink: Callable[[], bool], probe: Callable[[], object]
    ) -> Result:
        """If memory runs out, `work` is tried again for as long as `shrink` makes it smaller. A
        failure is the sentences' fault only if the device works, and `probe` raises nothing.
        """
        while True:
            try:
                with self._running():
                    return work()
            except Exception as error:
                no_memory, reason = is_out_of_memory(error), self._describe(error)
            # Outside `except`, the traceback no longer keeps the tensors alive.
            release_memory(self._device)
            if any(map(is_broken, self._devices)):
                raise DeviceError(f"{self._device} no longer works in this process: {reason}.")
            if no_memory and shrink():
                continue
            with self.in_trial():
                probe()
            raise SentenceError(reason) from (MemoryError() if no_memory else None)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            self._lock,
            selected(self._device),
            full_precision(self._device),
            outputs_left_in_place(self._network),
        ):
            yield

    def _describe(self, error: Exception) -> str:
        if is_out_of_memory(error):
            return f"{self._device} ran out of memory"
        if isinstance(error, AttnflowError):
            return first_line(error)
        return f"the model raised {type(error).__name__}: {first_line(error)}"
