"""Redis, which carries messages and perhaps tensors, and may lose any of them."""

import json
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, OutOfMemoryError
from redis.retry import Retry

from attnflow.core import timers
from attnflow.db.queue.patrol import Message
from attnflow.db.queue.presence import KINDS
from attnflow.errors import BrokerError, BrokerUnavailableError, first_line
from attnflow.helpers.urls import has_stray_password, redact
from attnflow.workers.cluster import own_redis

if TYPE_CHECKING:
    from celery import Celery

DEFAULT_BROKER = "redis://127.0.0.1:6379/0"
TASKS = {"gpu": "attnflow.attention", "cpu": "attnflow.max_flow"}
_TIMEOUTS: dict[str, Any] = {
    "socket_timeout": 10,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
}
_READ_BYTES = 1 << 19  # In redis-py's own small reads, a tensor would take hundreds.
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_WORKER_KEYS = "attnflow:workers"


def queue_name(kind: str, database: str | None = None) -> str:
    """The queue that all workers of a kind share, or the one for a single database's."""
    return f"attnflow.{kind}.{database[:8]}" if database else f"attnflow.{kind}"


class Broker:
    """The constructor checks the address, and does not connect."""

    def __init__(self, url: str | None = None, option: str = "--broker") -> None:
        self._option = option
        named = url or os.environ.get("ATTNFLOW_BROKER")
        self.address, self.is_default = named or _default_address(), not named
        self.label = redact(self.address)
        self._url, self._tls = _parse(self.address, option)
        self.own_password = own_redis.OwnPassword.for_url(self._url)
        # One more try replaces a connection that Redis has dropped.
        self.redis = redis.Redis.from_url(
            self._url,
            credential_provider=self.own_password,
            retry=Retry(NoBackoff(), 1),
            socket_read_size=_READ_BYTES,
            **_TIMEOUTS,
            **self._tls,
        )

    @cached_property
    def app(self) -> "Celery":
        from celery import Celery

        app = Celery("attnflow", amqp="attnflow.workers.cluster.amqp:Amqp", set_as_current=False)
        app.conf.update(
            # Unlike broker_url, these are not overridden by another project's CELERY_BROKER_URL.
            broker_read_url=self._url,
            broker_write_url=self._url,
            broker_use_ssl=self._tls or None,
            # Leases replace acknowledgements, which a full Redis could not record.
            broker_transport_options={**_TIMEOUTS, "ack_emulation": False},
            accept_content=["json"],
            task_serializer="json",
            task_ignore_result=True,
            task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        )
        return app

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        """Raise the errors of Redis and Celery as attnflow's own, with advice."""
        from kombu.exceptions import OperationalError

        try:
            yield
        except (redis.RedisError, OperationalError, OSError) as error:
            by_up = " (`attnflow up` does)" * (self._option == "--broker")
            full = any(isinstance(e, OutOfMemoryError) for e in (error, error.__cause__))
            advice = f"Start it{by_up}, or check the address and password in {self._option}"
            if self.own_password and isinstance(error, AuthenticationError):
                advice = (
                    "It is not the Redis of your own `attnflow up`; start that, or give its "
                    f"password in {self._option}"
                )
            advice = "Raise its maxmemory, or lower --tensor-budget" if full else advice
            kind = BrokerError if isinstance(error, AuthenticationError) else BrokerUnavailableError
            raise kind(
                f"Cannot use Redis at {self.label}: {first_line(error)}. {advice}."
            ) from error

    def check(self) -> None:
        with self.own_errors():
            self.redis.ping()
        if self.info("cluster").get("cluster_enabled"):
            raise BrokerError(
                f"Redis at {self.label} is in cluster mode, where Celery cannot read its queues; "
                "give --broker a Redis that stands alone."
            )

    def info(self, section: str) -> dict[str, Any]:
        """A section of Redis's INFO, or nothing if that command is forbidden."""
        with self.own_errors(), suppress(redis.ResponseError):
            return self.redis.info(section)
        return {}

    def send(self, database: str, messages: list[Message], *, private: bool = False) -> None:
        if not messages:
            return
        with self.own_errors(), self.app.producer_or_acquire() as producer:
            for message in messages:
                kind = "gpu" if message.head is None else "cpu"
                shown = {k: v for k, v in message._asdict().items() if v is not None and k != "job"}
                self.app.send_task(
                    TASKS[kind],
                    kwargs={"database": database, **message._asdict()},
                    kwargsrepr=repr(shown),
                    queue=queue_name(kind, database if private else None),
                    headers={"attnflow_job": f"{database}:{message.job}"},
                    producer=producer,
                )

    def queue_lengths(self, database: str) -> dict[str, int]:
        """The waiting messages for each kind of worker, perhaps including other databases'."""
        with self.own_errors():
            lengths: Any = {
                kind: [self.redis.llen(queue_name(kind, each)) for each in (None, database)]
                for kind in KINDS
            }
        return {kind: sum(each) for kind, each in lengths.items()}

    def queued_jobs(self, database: str) -> set[int]:
        """The database's jobs whose messages lie in a queue."""
        with self.own_errors():
            pipeline = self.redis.pipeline()
            for kind in KINDS:
                pipeline.lrange(queue_name(kind), 0, -1)
                pipeline.lrange(queue_name(kind, database), 0, -1)
            envelopes = [envelope for queue in pipeline.execute() for envelope in queue]
        mark = re.compile(rb'"%b:(\d+)"' % database.encode())
        return {int(match[1]) for match in map(mark.search, envelopes) if match}

    def register(self, worker: str, kind: str, database: str, label: str) -> None:
        """Record which database a worker serves, so that `status` can point out a mismatch."""
        with self.own_errors():
            entry = json.dumps([worker, kind, database, label])
            self.redis.set(f"{_WORKER_KEYS}:{kind}:{worker}", entry, ex=timers.LEASE)

    def is_registered(self, worker: str, kind: str) -> bool:
        with self.own_errors():
            return bool(self.redis.exists(f"{_WORKER_KEYS}:{kind}:{worker}"))

    def explain_absence(
        self, database: str, kinds: list[str], *, quietly: bool = False
    ) -> list[str]:
        """Why a database may have no workers of these kinds, as far as Redis can tell."""
        try:
            with self.own_errors():
                keys = sorted(self.redis.scan_iter(f"{_WORKER_KEYS}:*", count=1000))
                entries: Any = self.redis.mget(keys) if keys else []
        except BrokerError as error:
            return [] if quietly else [str(error)]
        return [
            f"{worker} uses another database ({label}); restart it with this --db."
            for worker, kind, uuid, label in map(json.loads, filter(None, entries))
            if kind in kinds and uuid != database
        ]


def _default_address() -> str:
    """This user's `up` takes another port if the usual one is someone else's."""
    own = [f"redis://{r.host}:{r.port}/0" for r in own_redis.running() if r.is_default]
    return own[0] if own else DEFAULT_BROKER


def _parse(address: str, option: str) -> tuple[str, dict[str, Any]]:
    """The URL without its query, and the TLS options. Certificates are checked by default."""
    try:
        parts = urlsplit(address)
        valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        valid = valid and re.fullmatch(r"(/\d*)?", parts.path) and not has_stray_password(address)
    except ValueError:
        valid = False
    if not valid:
        raise BrokerError(
            f"{option} is not a valid URL. Write redis://:password@host:6379/0, or rediss:// for "
            "TLS, and percent-encode any of @ / ? # , in the password."
        )
    options: dict[str, Any] = dict(parse_qsl(parts.query))
    checking = options.get("ssl_cert_reqs", "required").upper().removeprefix("CERT_")
    unknown = options.keys() - set(_TLS_OPTIONS if parts.scheme == "rediss" else ())
    if unknown or checking not in ("REQUIRED", "NONE"):
        raise BrokerError(f"Only a rediss:// {option} takes options: {', '.join(_TLS_OPTIONS)}.")
    if parts.scheme == "rediss":
        options |= {
            "ssl_cert_reqs": ssl.VerifyMode[f"CERT_{checking}"],
            "ssl_check_hostname": checking == "REQUIRED",
        }
    return parts._replace(query="").geturl(), options
