"""Keeping child processes running, and leaving none behind."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from celery.platforms import set_pdeathsig

from attnflow.workers.cluster.main_process import STOP_SECONDS

log = logging.getLogger(__name__)

_GRACE_SECONDS = STOP_SECONDS + 1
_LONGEST_PAUSE_SECONDS = 15


class Child:
    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], feed: str = ""
    ) -> None:
        self.name, self._command, self._environment, self._feed = name, command, environment, feed
        self._pause = 0.5
        self._restart_at: float | None = None
        self._start()

    def tend(self) -> None:
        """Restart the process if it has died, with a longer delay each time that it dies soon."""
        now = time.monotonic()
        if self._restart_at is None and self.process.poll() is not None:
            self.kill()
            steady = now - self._started_at > 2 * _LONGEST_PAUSE_SECONDS
            self._pause = 1 if steady else min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._restart_at = now + self._pause
            log.warning(
                "%s exited with status %d; restarting it.", self.name, self.process.returncode
            )
        elif self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            self._start()

    def kill(self) -> None:
        """End the process and all its descendants."""
        if self._restart_at is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        # In a session of its own, Ctrl-C reaches the supervisor alone, which stops things in order.
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=2,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: set_pdeathsig("SIGKILL"),
        )
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as feed:
            feed.write(self._feed)


class Supervisor:
    """Children stop in stages, the last stage first: workers need Redis to finish their jobs."""

    def __init__(self) -> None:
        self.stages: list[list[Child]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for stage in reversed(self.stages):
                _stop(stage)
        finally:  # A second Ctrl-C comes straight here.
            for stage in self.stages:
                for child in stage:
                    child.kill()

    def tend(self) -> None:
        for stage in self.stages:
            for child in stage:
                child.tend()


def _stop(children: Sequence[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(deadline - time.monotonic(), 0))
