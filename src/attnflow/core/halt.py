"""Stopping work that is under way, from another thread. Models and kernels look at one flag."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")


class Halted(BaseException):
    """No `Exception`, so that nothing takes it for a sentence's fault."""


class Halt:
    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)

    def set(self) -> None:
        self.flag[0] = 1

    def check(self) -> None:
        if self.flag[0]:
            raise Halted

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Do work that raises `Halted` soon after `set`."""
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
    """The kernel takes the flag last. Python hears no Ctrl-C from inside one, so one that may be
    `slow`, and that nothing else could halt, gets a thread of its own.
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
