"""The commands that keep running: `worker`, `monitor` and `up`; and `doctor`, which checks them."""

import json
import os
import signal
from functools import partial
from typing import Any

import click

from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.core.options.settings import Settings
from attnflow.errors import SettingsError
from attnflow.helpers.listening import page_url
from attnflow.helpers.text import printable

_concurrency = click.option(
    "--concurrency",
    type=click.IntRange(1),
    metavar="N",
    help="Processes.  [default: 4 for every 3 cores; 1 for a GPU]",
)
_flower = options.listening("Flower", 5555, "ATTNFLOW_FLOWER_LOGIN")


@click.command()
@click.argument("kind", type=click.Choice(["gpu", "cpu"]))
@click.option(
    "--name", help="Its name in Flower, before the @.  [default: the kind and process id]"
)
@click.option(
    "--wait",
    type=click.FloatRange(0),
    default=0,
    envvar="ATTNFLOW_WAIT",
    show_envvar=True,
    metavar="SECONDS",
    help="Wait so long for Redis and the database to come up.",
)
@options.device
@_concurrency
@options.servers
@options.tensor_store
def worker(broker: str | None, **chosen: Any) -> None:
    """Start a Celery worker: gpu computes attention, cpu solves flows."""
    from attnflow.workers.cluster.broker import Broker
    from attnflow.workers.processes.services import serve_worker

    serve_worker(broker=Broker(broker), **chosen)


@click.command()
@_flower
@click.option("--quiet", is_flag=True, help="Do not print the address.")
@options.allow_host
@options.servers
def monitor(
    port: int,
    address: str,
    quiet: bool,
    allow_host: tuple[str, ...],
    db: str | None,
    broker: str | None,
) -> None:
    """Start Flower, to watch the workers and tasks; with --db, the runs too."""
    from attnflow.workers.cluster.broker import Broker
    from attnflow.workers.processes import services

    services.check_flower(address, port, login := _login())
    if quiet and not (login or os.environ.get(services.SECRET_VARIABLE)):
        raise SettingsError(
            "With --quiet nobody would learn the secret in Flower's address; set "
            f"{services.SECRET_VARIABLE}, or {services.LOGIN_VARIABLE}=user:password."
        )
    secret = services.flower_secret(login)
    (redis := Broker(broker)).check()
    if not quiet:
        click.echo(f"Flower: {page_url(address, port)}{services.flower_path(secret)}/")
    services.allow_hosts(allow_host)
    services.serve_flower(redis, db, address, port, login, secret)


@click.command()
@options.device
@_concurrency
@_flower
@options.allow_host
@options.servers
@options.tensor_store
def up(db: str | None, broker: str | None, allow_host: tuple[str, ...], **chosen: Any) -> None:
    """Start Redis, the workers and Flower on this machine, until Ctrl-C."""
    from attnflow.workers.cluster.broker import Broker
    from attnflow.workers.processes.services import allow_hosts
    from attnflow.workers.processes.up import serve_all

    allow_hosts(allow_host)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    announce = partial(print, "Flower:", flush=True)
    serve_all(db, Broker(broker), login=_login(), on_ready=announce, **chosen)


@click.command()
@options.declared(Settings, "model")
@options.device
@options.as_json
@options.servers
@options.tensor_store
def doctor(as_json: bool, **chosen: Any) -> Exit:
    """Check the database, broker, workers, device and model, and name each fix."""
    from attnflow.api.doctor import examine

    findings = []
    for finding in examine(**chosen):
        findings.append(finding)
        if not as_json:
            verdict = "ok" if finding.ok else "FAIL"
            click.echo(f"{verdict:4}  {finding.part:11}  {printable(finding.detail)}")
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings]))
    return Exit.DONE if all(finding.ok for finding in findings) else Exit.FAILED


def _login() -> str | None:
    from attnflow.workers.processes.services import LOGIN_VARIABLE

    return os.environ.get(LOGIN_VARIABLE) or None
