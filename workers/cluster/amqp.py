"""Celery's connections to Redis. It has no setting for a password that must be looked up."""

from typing import Any

import kombu
from celery.app.amqp import AMQP

from attnflow.workers.cluster.own_redis import OwnPassword


class _Connection(kombu.Connection):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.credential_provider = OwnPassword.for_url(self.as_uri(include_password=True))

    def info(self) -> dict[str, Any]:
        """A worker sends this to Flower, as JSON."""
        return {**super().info(), "credential_provider": None}


class Amqp(AMQP):  # type: ignore[misc]
    Connection = _Connection
