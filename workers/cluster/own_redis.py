"""How a user's other processes find the Redis that their `attnflow up` has started.

While `up` runs, a file that only its user can read holds the address and a random password. So the
password is in no URL, command line or environment, and it is new at every start.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from redis.credentials import CredentialProvider

from attnflow.errors import BrokerError
from attnflow.helpers.listening import is_loopback


class OwnRedis(NamedTuple):
    host: str
    port: int
    password: str
    is_default: bool  # It serves the commands that name no --broker.


class OwnPassword(CredentialProvider):
    """Looks the password up for each connection: a worker may start before `up`, or outlive it."""

    def __init__(self, host: str, port: int) -> None:
        self._place = numeric(host), port

    @classmethod
    def for_url(cls, url: str) -> Self | None:
        """None unless it has no login, and this user's `up` could start a Redis there."""
        parts = urlsplit(url)
        if parts.scheme != "redis" or "@" in parts.netloc or not is_loopback(parts.hostname or ""):
            return None
        return cls(parts.hostname or "", parts.port or 6379)

    def get_credentials(self) -> tuple[str] | tuple[()]:  # type: ignore[override]
        found = [each.password for each in running() if (each.host, each.port) == self._place]
        return (found[0],) if found else ()


def numeric(host: str) -> str:
    return "127.0.0.1" if host == "localhost" else host


def running() -> list[OwnRedis]:
    """This user's, on this machine, the oldest first. A killed `up` leaves a file, but no entry."""
    found = []
    with suppress(OSError):
        for file in _folder().glob("redis-*.json"):
            with suppress(OSError, ValueError, TypeError):
                os.kill(int(file.stem.removeprefix("redis-")), 0)  # Only asks whether it is alive.
                found.append((file.stat().st_mtime, OwnRedis(**json.loads(file.read_bytes()))))
    return [redis for _, redis in sorted(found)]


@contextmanager
def published(redis: OwnRedis) -> Iterator[None]:
    file = _folder() / f"redis-{os.getpid()}.json"
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
            json.dump(redis._asdict(), new)
    except OSError as error:
        raise BrokerError(
            f"Cannot keep Redis's password in {file.parent}: {error.strerror}. Point "
            "XDG_STATE_HOME at a folder of your own, in every terminal."
        ) from error
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def _folder() -> Path:
    """One for each machine, since the nodes of a cluster share a home."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "attnflow", socket.gethostname())
