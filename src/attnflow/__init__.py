"""Attention flows of every head, for a whole corpus, in SQL."""

from contextlib import suppress as _suppress

from attnflow import errors as errors

# The public names are the imports in `__init__.pyi`, and each is made at its first use.
# `attnflow.gpu_check` needs none of them, and must start with only the model's libraries.
with _suppress(ModuleNotFoundError):
    from lazy_loader import attach_stub as _attach_stub

    __getattr__, __dir__, __all__ = _attach_stub(__name__, __file__)
