"""Calling a function at intervals, in the background."""

import logging
from collections.abc import Callable
from threading import Event, Thread
from typing import Self

from attnflow.core import timers
from attnflow.errors import AttnflowError

log = logging.getLogger(__name__)


class Heartbeat:
    """Calls `beat` on a thread of its own until it is stopped. An error costs only that beat."""

    def __init__(self, beat: Callable[[], object], seconds: float = timers.BEAT) -> None:
        self._beat, self._seconds = beat, seconds
        self._stopped = Event()
        self._thread = Thread(target=self._loop, name="attnflow-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> Self:
        self._thread.start()
        return self

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(timeout=1)

    def _loop(self) -> None:
        complaint = None
        while not self._stopped.wait(self._seconds):
            try:
                self._beat()
                complaint = None
            except Exception as error:
                if str(error) != complaint:
                    log.warning("%s", error, exc_info=not isinstance(error, AttnflowError))
                complaint = str(error)
