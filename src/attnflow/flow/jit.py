"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Any file of this package may hold a kernel, or a constant that one has compiled in.
_SOURCES = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_FINGERPRINT = hashlib.sha256(b"".join(_SOURCES)).hexdigest()[:12]


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call, and that allocates nothing.

    Without Numba's runtime, arrays pass between kernels with no reference counting.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", forceinline=True, **options)(function))


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    # Numba checks a cache against the function's own file alone, and would go on running a stale
    # copy of a kernel from another. The cache's file name comes from this name.
    function.__qualname__ += f"_{_FINGERPRINT}"
    compiled = numba.njit(error_model="numpy", nogil=True)(function)
    # Where neither the install nor the user's cache folder can be written, each process compiles.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)
