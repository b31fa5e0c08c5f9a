"""Cancelling work from another thread, through one flag that models and kernels poll."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")


class Halted(BaseException):
    """Not an `Exception`, so that no handler records it as a sentence's failure."""


class Halt:
    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)

    def set(self) -> None:
        self.flag[0] = 1

    def check(self) -> None:
        if self.flag[0]:
            raise Halted

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work`, which raises `Halted` soon after another thread calls `set`."""
        self.check()
        token = _current.set(self)
        try:
            return work(*arguments)
        finally:
            _current.reset(token)


_NEVER = Halt()
_current = ContextVar("halt", default=_NEVER)


def check_halt(*ignored: object) -> None:
    _current.get().check()


def run_kernel(kernel: Callable[..., None], *arguments: Any, slow: bool) -> None:
    """Call a kernel, with the halt flag as its last argument. Python cannot handle Ctrl-C inside a
    kernel, so a `slow` one runs in its own thread, unless a `Halt` is active already.
    """
    halt = _current.get()
    if slow and halt is _NEVER:
        own = Halt()
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(kernel, *arguments, own.flag).result()
            finally:
                own.set()
    else:
        kernel(*arguments, halt.flag)
        halt.check()
