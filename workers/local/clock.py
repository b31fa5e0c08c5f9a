"""Which stage holds a local run back, judged by what the model's thread spends its time on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from attnflow.core.stages import Stage
from attnflow.flow.compiling import working_time

# If the model must wait for a later stage at all, that stage is the slowest. So a wait of a fifth
# of the time outweighs the rest.
BACKED_UP = 4


class Clock:
    def __init__(self) -> None:
        self._lock, self._since = Lock(), working_time()
        self._doing, self._seconds = (Stage.READING, 1), Counter[Stage]()

    @contextmanager
    def charging(self, stage: Stage, weight: int = 1) -> Iterator[None]:
        before = self._switch((stage, weight))
        try:
            yield
        finally:
            self._switch(before)

    def take_limit(self) -> Stage:
        """The stage that was charged most since the last call. Any thread may ask."""
        self._switch(None)
        with self._lock:
            ((stage, _),) = self._seconds.most_common(1)
            self._seconds.clear()
        return stage

    def _switch(self, doing: tuple[Stage, int] | None) -> tuple[Stage, int]:
        with self._lock:
            (stage, weight), now = self._doing, working_time()
            self._seconds[stage] += weight * (now - self._since)  # type: ignore[assignment]
            self._doing, self._since = doing or self._doing, now
        return stage, weight
