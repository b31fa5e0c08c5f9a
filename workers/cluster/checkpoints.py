"""The models that a GPU worker keeps loaded."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from attnflow.attention.sources import CheckpointKey
from attnflow.core.options.settings import Settings
from attnflow.errors import NoRoomError

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model
    from attnflow.attention.loading import Checkpoint

log = logging.getLogger(__name__)

# Runs take turns, so a worker that kept one model would reload for every batch.
_KEPT = 3


def device_name() -> str:
    return os.environ.get("ATTNFLOW_DEVICE") or "auto"


class Checkpoints:
    def __init__(self) -> None:
        self._loaded: dict[CheckpointKey, Checkpoint] = {}  # The most recently used is last.

    def holds(self, settings: Settings) -> bool:
        return CheckpointKey.by(settings) in self._loaded

    def model_for(
        self,
        settings: Settings,
        check: Callable[["Model"], None] | None = None,
        *,
        task_head: bool = False,
    ) -> "Model":
        """If there is no room to load or to `check` the model, the others are unloaded."""
        try:
            return self._checked(settings, check, task_head)
        except NoRoomError:
            if not self._loaded.keys() - {CheckpointKey.by(settings)}:
                raise
        self.make_room(settings)
        return self._checked(settings, check, task_head)

    def make_room(self, settings: Settings) -> bool:
        """Unload every model except the one for these settings. Returns whether any was."""
        return self._unload([key for key in self._loaded if key != CheckpointKey.by(settings)])

    def _checked(
        self, settings: Settings, check: Callable[["Model"], None] | None, task_head: bool
    ) -> "Model":
        model = self._checkpoint(CheckpointKey.by(settings)).for_weights(settings, task_head)
        if check:
            with model.in_trial():
                check(model)
        return model

    def _checkpoint(self, key: CheckpointKey) -> "Checkpoint":
        if key not in self._loaded:
            self._unload(list(self._loaded)[: 1 - _KEPT])
            self._loaded[key] = key.load(device_name())
            log.info("Loaded %s on %s.", key.pin.model, self._loaded[key].device)
        self._loaded[key] = self._loaded.pop(key)
        return self._loaded[key]

    def _unload(self, keys: list[CheckpointKey]) -> bool:
        from attnflow.attention.devices import release_memory

        for key in keys:
            device = self._loaded.pop(key).device
            release_memory(device)
        return bool(keys)
