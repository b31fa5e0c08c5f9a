"""A clock that stands still while Numba compiles or loads a kernel, on any thread.

That happens once, so it says nothing of which stage limits a run.
"""

import time
from threading import Lock

from numba.core import event


class _Pauses(event.Listener):  # type: ignore[misc]
    def __init__(self) -> None:
        self._lock, self._under_way, self._since, self._seconds = Lock(), 0, 0.0, 0.0

    def on_start(self, compilation: object) -> None:
        with self._lock:
            if not self._under_way:
                self._since = time.monotonic()
            self._under_way += 1

    def on_end(self, compilation: object) -> None:
        with self._lock:
            if self._under_way == 1:
                self._seconds += time.monotonic() - self._since
            self._under_way = max(self._under_way - 1, 0)  # One may have begun before the import.

    def now(self) -> float:
        with self._lock:
            return (self._since if self._under_way else time.monotonic()) - self._seconds


event.register("numba:compiler_lock", _pauses := _Pauses())
working_time = _pauses.now
