"""The Redis of `attnflow up`. All users of a machine share loopback, so it needs a password."""

import logging
import os
import secrets
import shutil
import socket
import time
from contextlib import ExitStack, suppress
from urllib.parse import unquote, urlsplit

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from attnflow.core import timers
from attnflow.errors import BrokerError
from attnflow.helpers.listening import is_loopback, listens
from attnflow.workers.cluster import own_redis
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.processes.supervisor import Child

log = logging.getLogger(__name__)


class RedisServer:
    """Starts a Redis, or joins one that is remote or takes this user's password."""

    def __init__(self, broker: Broker, children: list[Child], cleanup: ExitStack) -> None:
        """A Redis that it starts is added to `children`. `self.broker` may be on another port."""
        self.broker, self._children, self._cleanup = broker, children, cleanup
        parts = urlsplit(broker.address)
        self._host, self._port = own_redis.numeric(parts.hostname or ""), parts.port or 6379
        self._password, self._is_default = unquote(parts.password or ""), broker.is_default
        self._may_start = parts.scheme == "redis" and is_loopback(self._host)
        self._seen_at = time.monotonic()
        ours = any((self._host, self._port) == each[:2] for each in own_redis.running())
        if self._may_start and not listens(self._host, self._port):
            self._start()
        elif self._is_default and not ours:
            log.info("Port %d belongs to another program, so Redis gets another.", self._port)
            with socket.create_server((self._host, 0)) as free:
                self._port = free.getsockname()[1]
            self.broker = Broker(f"redis://{self._host}:{self._port}/0")
            self._start()
        else:
            self._join()

    def tend(self) -> None:
        """Call this often. It raises if our Redis has died, and something else has its port."""
        if not self._may_start or time.monotonic() < self._seen_at + 1:
            return
        if self._children:
            self._seen_at = time.monotonic()
            if self._children[0].process.poll() is not None and listens(self._host, self._port):
                raise self._port_taken()
        elif listens(self._host, self._port):
            self._seen_at = time.monotonic()
            self._refuse_if_open()
        elif time.monotonic() > self._seen_at + timers.GRACE:  # Time for its owner to restart it.
            log.warning("The Redis at %s has gone.", self.broker.label)
            self._start()

    def _join(self) -> None:
        if self._may_start:
            self._refuse_if_open()
        self.broker.check()
        log.info("Using the Redis that runs at %s.", self.broker.label)

    def _refuse_if_open(self) -> None:
        with suppress(RedisError), self._client(None) as anonymous:
            anonymous.ping()
            raise BrokerError(
                f"The Redis at {self.broker.label} has no password, so any user of this machine "
                "can read and change its tensors. Leave out --broker and ATTNFLOW_BROKER, or name "
                "a free port, and `up` starts its own. Or give that Redis a password."
            )

    def _start(self) -> None:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise BrokerError(
                f"Cannot start a Redis at {self.broker.label}: redis-server is not installed. "
                "Install it with apt, conda or brew, or point --broker at a Redis with a password."
            )
        if not (password := self._password):
            password = secrets.token_hex(24)
            own = own_redis.OwnRedis(self._host, self._port, password, self._is_default)
            self._cleanup.enter_context(own_redis.published(own))
        # On standard input, to keep the password out of the list of processes.
        escaped = "".join(f"\\x{byte:02x}" for byte in password.encode())
        mark = f"attnflow-{secrets.token_hex(8)}-unused.rdb"
        settings = f"""
            bind {self._host}
            port {self._port}
            save ""
            logfile {os.devnull}
            dbfilename {mark}
            requirepass "{escaped}"
        """
        self._children.append(redis := Child("Redis", [program, "-"], os.environ, settings))
        while redis.process.poll() is None and not listens(self._host, self._port):
            time.sleep(0.05)
        if not listens(self._host, self._port):
            raise BrokerError(
                f"{program} exited with status {redis.process.returncode} at its start. Mend it, "
                "or point --broker at a Redis."
            )
        # Another server may have taken the port first, and one with no password accepts any.
        with suppress(RedisError), self._client(password) as client:
            if client.config_get("dbfilename") == {"dbfilename": mark}:
                log.info("Started Redis at %s.", self.broker.label)
                return
        raise self._port_taken()

    def _client(self, password: str | None) -> Redis:
        once = Retry(NoBackoff(), 0)
        return Redis(self._host, self._port, password=password, socket_timeout=5, retry=once)

    def _port_taken(self) -> BrokerError:
        return BrokerError(
            f"Another program has taken the port of Redis at {self.broker.label}; give the "
            "command again."
        )
