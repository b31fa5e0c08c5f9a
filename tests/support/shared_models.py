"""Loading each of the tests' tiny models once in a process."""

from contextlib import contextmanager
from functools import lru_cache

import pytest

from attnflow.attention import sources

_load = sources.CheckpointKey.load
_load_latest = sources.cached_checkpoint
_load_once = lru_cache(maxsize=32)(_load)


def _sharing(otherwise):
    def load(key, device):
        if not key.pin.is_folder:  # A real model from the Hub is too large to keep.
            return otherwise(key, device)
        key.pin.verify()  # As loading does: the folder's files may have changed.
        return _load_once(key, device)

    return load


@contextmanager
def sharing_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources.CheckpointKey, "load", _sharing(otherwise=_load))
        patch.setattr(sources, "cached_checkpoint", _sharing(otherwise=_load_latest))
        yield
