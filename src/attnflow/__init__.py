"""Attention flows of every head, for a whole corpus, in SQL."""

import re as _re
from importlib import import_module as _import_module
from pathlib import Path as _Path

from attnflow import errors as errors

# The public names are the imports in `__init__.pyi`, and each is made at its first use. A library
# could do this, but `attnflow.gpu_check` must start where only the model's libraries are installed.
_STUB = _Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_HOMES = {name: home for home, name in _re.findall(r"^from (\S+) import (\w+)", _STUB, _re.M)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
