"""`attnflow up`: Redis, the workers and Flower on this machine."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from attnflow.db.database import Database
from attnflow.helpers.listening import listens, page_url
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.processes.redis_server import RedisServer
from attnflow.workers.processes.services import (
    LOGIN_VARIABLE,
    SECRET_VARIABLE,
    check_flower,
    flower_path,
    flower_secret,
    store_environment,
)
from attnflow.workers.processes.supervisor import Child, Supervisor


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
    secret = flower_secret(login)
    stores = store_environment(broker, tensor_store)
    with Database(db) as database, ExitStack() as cleanup, Supervisor() as supervisor:
        database.check_writable()
        devices = _devices(device)
        supervisor.stages.append([])
        redis = RedisServer(broker, supervisor.stages[0], cleanup)
        database.create().close()
        servers = {"ATTNFLOW_DB": database.backend.address, "ATTNFLOW_BROKER": redis.broker.address}
        access = {LOGIN_VARIABLE: login} if login else {SECRET_VARIABLE: secret}
        environment = os.environ | servers | stores | access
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
            redis.tend()
            supervisor.tend()
            if not ready and (ready := listens(address, port)):
                on_ready(f"{page_url(address, port)}{flower_path(secret)}/")
            time.sleep(0.2)


def _devices(device: str) -> list[str]:
    """A device for each GPU worker: every GPU, or else one that the worker chooses itself."""
    if device == "cpu":
        return [device]
    from attnflow.attention.devices import available_devices, choose_devices

    if device != "auto":
        return [",".join(map(str, choose_devices(device)))]
    return [name for name in available_devices() if name != "cpu"] or [device]
