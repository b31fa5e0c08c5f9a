"""Serving the explorer: until Ctrl-C, or in the background of a notebook."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from html import escape
from threading import Thread
from typing import Any

import pyarrow
from waitress.server import create_server
from waitress.wasyncore import close_all
from werkzeug.exceptions import NotFound
from werkzeug.utils import redirect

from attnflow.db.backends.address import Address
from attnflow.db.database import Database
from attnflow.errors import SettingsError
from attnflow.explorer.app import make_app
from attnflow.explorer.subjects import MODEL
from attnflow.flow.warmup import warm_up
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.listening import (
    NO_SECRET,
    check_listening,
    is_under,
    own_names,
    page_url,
    secret_path,
)

LOGIN_VARIABLES = ("ATTNFLOW_EXPLORE_LOGIN", "ATTNFLOW_FLOWER_LOGIN")
_PORT = 5556


class Explorer:
    """An explorer that is served in the background. A notebook shows it in a frame."""

    def __init__(self, server: Any, sockets: dict[int, Any], url: str, path: str) -> None:
        self._server, self._sockets, self._path = server, sockets, path
        self.port, self.url = int(server.effective_port), url
        self._thread = Thread(target=server.run, daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<attnflow.Explorer at {self.url}>"

    def stop(self) -> None:
        if self._thread.is_alive():
            self._server.trigger.pull_trigger(lambda: close_all(self._sockets))
            self._thread.join(5)
            self._server.task_dispatcher.shutdown()

    def _repr_html_(self) -> str:
        """A remote notebook's browser reaches the port through that notebook's own proxy."""
        url = self.url
        if colab := sys.modules.get("google.colab.output"):
            url = (
                colab.eval_js(f"google.colab.kernel.proxyPort({self.port})").rstrip("/")
                + self._path
            )
        elif hub := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
            url = f"{hub}proxy/{self.port}{self._path}"
        return (
            f'<a href="{escape(url)}" target="_blank">Open the explorer in a tab</a>'
            f'<iframe src="{escape(url)}" title="attnflow" width="100%" height="700"></iframe>'
        )


def explore(
    db: Address = None,
    *,
    port: int | None = None,
    address: str = "127.0.0.1",
    allow_host: str | Iterable[str] = (),
    device: str = "auto",
    on_ready: Callable[[str], None] = lambda url: print(f"Explorer: {url}", flush=True),
    url_prefix: str = "",
    block: bool | None = None,
) -> Explorer | None:
    """Serve the database's pages until Ctrl-C, on port 5556. It writes nothing.

    Its address has a secret path, which keeps the machine's other users out. In a notebook, or with
    `block=False`, it returns an `Explorer` at once, which is on any free port by default.
    """
    block = "ipykernel" not in sys.modules if block is None else block
    port, prefix = _PORT * block if port is None else port, _checked(url_prefix)
    variable = next(filter(os.environ.get, LOGIN_VARIABLES), LOGIN_VARIABLES[0])
    login = os.environ.get(variable) or None
    check_listening("The explorer", address, port, login, variable)
    hosts = own_names(address) | {*([allow_host] if isinstance(allow_host, str) else allow_host)}
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    # Any page may frame a notebook's explorer, and a browser would add the login for it.
    secret, sockets = "" if block and login else secret_path(), dict[int, Any]()
    with Database(db) as database:
        app = make_app(database.open(), device, hosts, login, framed=not block)
        listening: dict[str, Any] = {
            "host": "127.0.0.1" if address == "localhost" else address or "0.0.0.0",
            "port": port,
        }
        server: Any = create_server(_under(prefix, secret, app), sockets, **listening, threads=8)
        Thread(target=_warm_up, daemon=True).start()
        path = f"{prefix}{secret}/" if prefix or secret else ""
        on_ready(url := page_url(address, int(server.effective_port)) + path)
        if not block:
            return Explorer(server, sockets, url, path)
        try:
            server.run()
        finally:
            server.close()
    return None


def _checked(prefix: str) -> str:
    """
    >>> _checked("user/a/flows/"), _checked("/")
    ('/user/a/flows', '')
    """
    parts = [part for part in prefix.split("/") if part]
    if not all(re.fullmatch(r"[\w@~.-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise SettingsError(f"--url-prefix is a path such as /flows; not {prefix!r}.")
    return "".join(f"/{part}" for part in parts)


def _under(prefix: str, secret: str, app: Any) -> Any:
    """Some proxies remove the prefix, and others do not. The pages' links are all relative."""

    def serve(environ: dict[str, Any], start_response: Any) -> Any:
        whole = path = environ["PATH_INFO"]
        if f"{path}/".startswith(f"{prefix}/"):
            path = path[len(prefix) :]
        if not is_under(path, secret):
            return NotFound(NO_SECRET)(environ, start_response)
        if not (path := path[len(secret) :]):
            return redirect(f"./{whole.rpartition('/')[2]}/")(environ, start_response)
        return app(environ | {"SCRIPT_NAME": prefix + secret, "PATH_INFO": path}, start_response)

    return serve


def _warm_up() -> None:
    """Load SciPy, Arrow and the kernels now, or each would add a second to the first page."""
    Estimate.of([0, 1])
    pyarrow.array([0])
    with MODEL:
        warm_up()
