"""Running a Celery worker or Flower in this process."""

import logging
import os
import re
from collections.abc import Iterable
from threading import Event

from attnflow.db.database import Database
from attnflow.errors import AttnflowError, SettingsError
from attnflow.helpers.listening import check_listening, own_names, secret_path
from attnflow.workers.cluster.broker import Broker, queue_name
from attnflow.workers.cluster.main_process import await_servers
from attnflow.workers.cluster.tensors import VARIABLE, Tensors

LOGIN_VARIABLE = "ATTNFLOW_FLOWER_LOGIN"
SECRET_VARIABLE = "ATTNFLOW_FLOWER_SECRET"
_HOSTS_VARIABLE = "ATTNFLOW_ALLOW_HOST"


def serve_worker(
    kind: str,
    db: str | None,
    broker: Broker,
    device: str,
    concurrency: int | None,
    name: str | None,
    wait: float,
    tensor_store: str | None = None,
) -> None:
    """Work until stopped. SIGTERM or Ctrl-C gives the jobs in hand some seconds to finish."""
    if kind == "gpu" and device not in ("auto", "cpu"):
        from attnflow.attention.devices import choose_devices

        choose_devices(device)
    os.environ.update(store_environment(broker, tensor_store))
    with Database(db) as database:
        await_servers(database, broker, wait)
    # Addresses go in the environment, which the pool inherits and other users cannot read.
    os.environ.update(
        ATTNFLOW_DB=database.backend.address, ATTNFLOW_BROKER=broker.address, ATTNFLOW_DEVICE=device
    )
    name = name or f"{kind}-{os.getpid()}"
    arguments = ["worker", "--queues", queue_name(kind), "--hostname", f"{name}@%h"]
    arguments += ["--concurrency", str(concurrency)] if concurrency else []
    _run_worker([*arguments, "--without-mingle", "--without-gossip"])


def store_environment(broker: Broker, tensor_store: str | None) -> dict[str, str]:
    """Check a tensor store's address, and return it as an environment variable."""
    Tensors(broker, "", tensor_store)
    return {VARIABLE: tensor_store} if tensor_store else {}


def serve_flower(
    broker: Broker, db: str | None, address: str, port: int, login: str | None, secret: str
) -> None:
    """The caller has already called `check_flower`."""
    from attnflow.workers.processes import flower_server

    os.environ["ATTNFLOW_BROKER"] = broker.address
    if db:
        from attnflow.workers.processes.run_pages import add_to_flower

        add_to_flower(Database(db), broker)
    names = own_names(address) | {*os.environ.get(_HOSTS_VARIABLE, "").split()}
    _log_as_a_service()
    hosts = {name.lower() for name in names}
    flower_server.serve(broker, address, port, hosts, login, flower_path(secret))


def flower_secret(login: str | None) -> str:
    """A login takes its place. `up` chooses it, so that it outlasts a restart of Flower."""
    if login:
        return ""
    secret = os.environ.get(SECRET_VARIABLE) or secret_path().lstrip("/")
    if not re.fullmatch(r"[\w-]{16,}", secret, re.ASCII):
        raise SettingsError(f"{SECRET_VARIABLE} is at least 16 letters, digits, - or _.")
    return secret


def flower_path(secret: str) -> str:
    """Flower's own variable may put it under a path, for a proxy."""
    parts = os.environ.get("FLOWER_URL_PREFIX", "").strip("/"), secret
    return "".join(f"/{part}" for part in parts if part)


def allow_hosts(names: Iterable[str]) -> None:
    """Let Flower answer to these names, in this process or one that it starts."""
    os.environ[_HOSTS_VARIABLE] = " ".join([os.environ.get(_HOSTS_VARIABLE, ""), *names])


def check_flower(address: str, port: int, login: str | None) -> None:
    check_listening("Flower", address, port, login, LOGIN_VARIABLE)


def _run_worker(arguments: list[str]) -> None:
    """Raise an error if the worker fails. Celery also counts Ctrl-C as a failure; we do not."""
    from celery.signals import worker_shutting_down

    signalled = Event()
    worker_shutting_down.connect(lambda **details: signalled.set(), weak=False)
    if _start_celery(arguments) and not signalled.is_set():
        raise AttnflowError(
            "The worker stopped because of the error above; mend that, and start it again."
        )


def _start_celery(arguments: list[str]) -> object:
    """Run a command of Celery's, and return its exit status, which `app.start` would drop."""
    from celery.bin.celery import celery

    from attnflow.workers.celery import app

    _log_as_a_service()
    return celery.main(["--quiet", *arguments], default_map={"app": app}, standalone_mode=False)


def _log_as_a_service() -> None:
    """With times, in Celery's or Flower's format."""
    logger = logging.getLogger("attnflow")
    logger.handlers, logger.propagate = [], True
