"""Serving the explorer."""

import logging
import os
from collections.abc import Callable, Iterable
from threading import Thread

import pyarrow
from waitress.server import create_server

from attnflow.db.backends.address import Address
from attnflow.db.database import Database
from attnflow.explorer.app import make_app
from attnflow.explorer.guard import own_names
from attnflow.explorer.subjects import MODEL
from attnflow.flow.warmup import warm_up
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.listening import check_listening, page_url

LOGIN_VARIABLES = ("ATTNFLOW_EXPLORE_LOGIN", "ATTNFLOW_FLOWER_LOGIN")


def explore(
    db: Address = None,
    *,
    port: int = 5556,
    address: str = "127.0.0.1",
    allow_host: str | Iterable[str] = (),
    device: str = "auto",
    on_ready: Callable[[str], None] = lambda url: print(f"Explorer: {url}", flush=True),
) -> None:
    """Serve the database's pages until Ctrl-C. It writes nothing."""
    variable = next(filter(os.environ.get, LOGIN_VARIABLES), LOGIN_VARIABLES[0])
    login = os.environ.get(variable) or None
    check_listening("The explorer", address, port, login, variable)
    hosts = own_names(address) | {*([allow_host] if isinstance(allow_host, str) else allow_host)}
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    with Database(db) as database:
        app = make_app(database.open(), device, hosts, login)
        server = create_server(app, host=address or "0.0.0.0", port=port, threads=8)
        Thread(target=_warm_up, daemon=True).start()
        on_ready(page_url(address, port))
        try:
            server.run()
        finally:
            server.close()


def _warm_up() -> None:
    """Load SciPy, Arrow and the kernels now, or each would add a second to the first page."""
    Estimate.of([0, 1])
    pyarrow.array([0])
    with MODEL:
        warm_up()
