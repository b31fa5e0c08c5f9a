"""Loading each of the tests' tiny models once in a process."""

from contextlib import contextmanager
from functools import lru_cache

import pytest

from attnflow.attention import sources


class SharedModels:
    def __init__(self):
        self._load_once = lru_cache(maxsize=32)(sources.CheckpointKey.load)

    @contextmanager
    def in_use(self):
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in [(sources.CheckpointKey, "load"), (sources, "cached_checkpoint")]:
                patch.setattr(owner, name, self._instead_of(getattr(owner, name)))
            yield

    def _instead_of(self, usual):
        def load(key, device):
            if not key.pin.is_folder:  # A real model from the Hub is too large to keep.
                return usual(key, device)
            key.pin.verify()  # As loading does: the folder's files may have changed.
            return self._load_once(key, device)

        return load
