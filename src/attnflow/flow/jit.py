"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _fingerprint() -> str:
    """A hash of the files that may be compiled: this one, its importers, and `simd/`."""
    folder = Path(__file__).parent
    sources = ((path, path.read_bytes()) for path in sorted(folder.rglob("*.py")))
    compiled = (code for path, code in sources if b"flow.jit" in code or path.parent.name == "simd")
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:12]


_FINGERPRINT = _fingerprint()
_INNER = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def kernel(function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates nothing.

    Without Numba's runtime, arrays pass between kernels with no reference counting. So a kernel
    must never return an array to an `entry`, which would free it.
    """
    return cast(Function, numba.njit(forceinline=True, **_INNER)(function))


def routine(function: Function) -> Function:
    """A `kernel` that is too large to be copied into each caller."""
    return cast(Function, numba.njit(**_INNER)(function))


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
