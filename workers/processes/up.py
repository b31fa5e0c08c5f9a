"""`attnflow up`: Redis, the workers and Flower on this machine."""

import logging
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import unquote, urlsplit

from attnflow.db.database import Database
from attnflow.errors import BrokerError
from attnflow.helpers.listening import is_loopback, page_url
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.processes.services import (
    LOGIN_VARIABLE,
    check_flower,
    store_environment,
)
from attnflow.workers.processes.supervisor import Child, Supervisor

log = logging.getLogger(__name__)


def serve_all(
    db: str | None,
    broker: Broker,
    *,
    device: str,
    concurrency: int | None,
    address: str,
    port: int,
    login: str | None,
    on_ready: Callable[[str], None],
    tensor_store: str | None = None,
) -> NoReturn:
    """Run until interrupted. `on_ready` is given Flower's address, once it answers there."""
    check_flower(address, port, login)
    stores = store_environment(broker, tensor_store)
    with Database(db) as database, Supervisor() as supervisor:
        database.check_writable()
        devices = _devices(device)
        _ensure_redis(broker, supervisor)
        database.create().close()
        servers = {"ATTNFLOW_DB": database.backend.address, "ATTNFLOW_BROKER": broker.address}
        environment = os.environ | servers | stores | ({LOGIN_VARIABLE: login} if login else {})
        commands = {
            f"The GPU worker on {each}": f"worker gpu --device {each} --name gpu-{n}-{os.getpid()}"
            for n, each in enumerate(devices)
        }
        processes = f"--concurrency {concurrency}" if concurrency else ""
        commands["The CPU worker"] = f"worker cpu --name cpu-{os.getpid()} {processes}"
        commands["Flower"] = f"monitor --quiet --address={address} --port {port}"
        supervisor.stages.append(children := [])
        for name, arguments in commands.items():
            command = [sys.executable, "-m", "attnflow", *arguments.split()]
            children.append(Child(name, command, environment))
        ready = False
        while True:
            supervisor.tend()
            if not ready and (ready := _listens(address, port)):
                on_ready(page_url(address, port))
            time.sleep(0.2)


def _devices(device: str) -> list[str]:
    """A device for each GPU worker: every GPU, or else one that the worker chooses itself."""
    if device == "cpu":
        return [device]
    from attnflow.attention.devices import available_devices, choose_devices

    if device != "auto":
        return [",".join(map(str, choose_devices(device)))]
    return [name for name in available_devices() if name != "cpu"] or [device]


def _ensure_redis(broker: Broker, supervisor: Supervisor) -> None:
    parts = urlsplit(broker.address)
    host, port = parts.hostname or "", parts.port or 6379
    if parts.scheme != "redis" or not is_loopback(host) or _listens(host, port):
        broker.check()
        return
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise BrokerError(
            f"Nothing answers at {broker.label}, and redis-server is not installed; install it "
            "with apt, conda or brew, or point --broker at a Redis."
        )
    # On standard input, to keep the password out of the list of processes.
    password = "".join(f"\\x{byte:02x}" for byte in unquote(parts.password or "").encode())
    settings = f"""
        bind {host.replace("localhost", "127.0.0.1")}
        port {port}
        save ""
        logfile {os.devnull}
        dbfilename attnflow-{os.getpid()}-unused.rdb
        requirepass "{password}"
    """
    redis = Child("Redis", [program, "-"], os.environ, settings)
    supervisor.stages.append([redis])
    while redis.process.poll() is None and not _listens(host, port):
        time.sleep(0.05)
    broker.check()
    log.info("Started Redis at %s.", broker.label)


def _listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True
