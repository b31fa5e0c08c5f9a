"""Attention flows of every head, for a whole corpus, in SQL."""

import lazy_loader

from attnflow import errors as errors

# The names are in `__init__.pyi`. Each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
