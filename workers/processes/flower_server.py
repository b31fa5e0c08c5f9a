"""Flower, read-only, with one guard in front of all its addresses."""

import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from flower import command, urls
from flower.app import Flower
from tornado import web
from tornado.httputil import HTTPHeaders, HTTPServerRequest
from tornado.options import options

from attnflow.helpers.listening import NO_SECRET, foreign_request, is_under, logs_in
from attnflow.workers.cluster.broker import Broker

_OPTIONS = {
    "conf": os.devnull,  # Ignore any flowerconfig.py that happens to be in this folder.
    "read_only": True,  # It cannot start, revoke or shut down anything.
    "max_tasks": 20_000,
    "purge_offline_workers": 60,
    "tasks_columns": "name,state,kwargs,result,received",
    "logging": "error",
}


def serve(
    broker: Broker, address: str, port: int, hosts: Collection[str], login: str | None, path: str
) -> None:
    """Until stopped. It serves only under `path`, and with a `login` only those who give it."""
    from attnflow.workers.celery import app

    os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"  # The guard has checked by then.
    chosen = _OPTIONS | {"address": address, "port": port, "url_prefix": path.strip("/")}
    command.apply_env_options()
    command.apply_options("flower", [f"--{name}={value}" for name, value in chosen.items()])
    command.extract_settings()
    command.setup_logging()
    flower = _GuardedFlower(broker, hosts, login, path, capp=app, options=options, **urls.settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    flower.start_http_server()
    try:
        with suppress(KeyboardInterrupt):
            flower.start()
    finally:
        flower.stop()


class _GuardedFlower(Flower):  # type: ignore[misc]
    def __init__(
        self, broker: Broker, hosts: Collection[str], login: str | None, path: str, **more: Any
    ) -> None:
        super().__init__(**more)
        self._broker, self._hosts, self._login, self._path = broker, hosts, login, path
        self.add_transform(_OwnOriginOnly)

    @property
    def broker_uri_with_password(self) -> str:
        """The page of queues connects by itself."""
        parts = urlsplit(self._broker.address)._replace(query="")
        if own := self._broker.own_password and self._broker.own_password.get_credentials():
            parts = parts._replace(netloc=f":{own[0]}@{parts.netloc.rpartition('@')[2]}")
        return str(parts.geturl())

    def find_handler(self, request: HTTPServerRequest, **more: Any) -> Any:
        if answer := self._answer_at_once(request):
            return self.get_handler_delegate(request, _Plain, {"answer": answer})
        request.path += "/" * (request.path == self._path)  # Flower knows no page without it.
        # Tornado logs this when a page fails, and finds the page by `request.path`.
        request.uri = (request.uri or "").removeprefix(self._path)
        return super().find_handler(request, **more)

    def _answer_at_once(self, request: HTTPServerRequest) -> tuple[int, str] | None:
        if request.path == "/healthcheck":
            return 200, "OK"
        if reason := foreign_request("Flower", request.headers, self._hosts):
            return 403, reason
        if not is_under(request.path, self._path):
            return 404, NO_SECRET
        if self._login and not logs_in(request.headers, self._login):
            return 401, "This Flower takes a login."
        return None


class _Plain(web.RequestHandler):
    """Flower's own pages for errors hold links, which would give the secret away."""

    def initialize(self, answer: tuple[int, str]) -> None:
        self._status, self._text = answer

    def check_xsrf_cookie(self) -> None:
        """It changes nothing."""

    def prepare(self) -> None:
        self.set_status(self._status)
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        if self._status == 401:
            self.set_header("WWW-Authenticate", 'Basic realm="attnflow", charset="UTF-8"')
        self.finish(self._text)


class _OwnOriginOnly(web.OutputTransform):
    """Without a login of its own, Flower tells browsers that any site may read its answers."""

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        for name in [name for name in headers if name.startswith("Access-Control-")]:
            del headers[name]
        headers["Referrer-Policy"] = "same-origin"
        return status_code, headers, chunk
