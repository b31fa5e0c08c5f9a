"""The models that a GPU worker keeps loaded."""

import logging
import os
from typing import TYPE_CHECKING

from attnflow.attention.hub import Pin
from attnflow.core.settings import Settings
from attnflow.errors import NoRoomError

if TYPE_CHECKING:
    from attnflow.attention.loading import Checkpoint
    from attnflow.attention.model import Model

log = logging.getLogger(__name__)

# Runs take turns, so a worker that kept one model would reload for every batch.
_KEPT = 3


def device_name() -> str:
    return os.environ.get("ATTNFLOW_DEVICE") or "auto"


class Checkpoints:
    def __init__(self) -> None:
        self._loaded: dict[Pin, Checkpoint] = {}  # The last used comes last.

    def holds(self, settings: Settings) -> bool:
        return Pin.of(settings) in self._loaded

    def model_for(self, settings: Settings) -> "Model":
        try:
            return self._checkpoint(Pin.of(settings)).for_weights(settings)
        except NoRoomError:
            if not self._loaded.keys() - {Pin.of(settings)}:
                raise
        self.make_room(settings)
        return self.model_for(settings)

    def make_room(self, settings: Settings) -> bool:
        """Unload every model but these settings'. Returns whether there were any."""
        return self._unload([pin for pin in self._loaded if pin != Pin.of(settings)])

    def _checkpoint(self, pin: Pin) -> "Checkpoint":
        from attnflow.attention.loading import Checkpoint

        if pin not in self._loaded:
            self._unload(list(self._loaded)[: 1 - _KEPT])
            self._loaded[pin] = Checkpoint(pin, device_name())
            log.info("Loaded %s on %s.", pin.model, self._loaded[pin].device)
        self._loaded[pin] = self._loaded.pop(pin)
        return self._loaded[pin]

    def _unload(self, pins: list[Pin]) -> bool:
        from attnflow.attention.devices import release_memory

        for pin in pins:
            device = self._loaded.pop(pin).device
            release_memory(device)
        return bool(pins)
