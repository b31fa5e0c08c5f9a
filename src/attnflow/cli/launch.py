"""The commands that take a corpus: `run` and `submit`."""

from pathlib import Path
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.cli.help import Command
from attnflow.cli.summary import resumable, summarise, waiting
from attnflow.figures.terminal.preview import describe_preview
from attnflow.figures.terminal.status import describe


@click.command(cls=Command)
@click.argument("paths", nargs=-1, required=True, metavar="FILE...")
@options.db
@options.device
@options.flows
@options.corpus
def run(paths: tuple[str, ...], db: str | None, dry_run: bool, **chosen: Any) -> Exit:
    """Compute the flows of a corpus on this machine, with no server.

    The same command again resumes its run, and redoes nothing. Prints the run's name.

    \b
    attnflow run reviews.csv --model gpt2 --preset explain --name reviews
    """
    if dry_run:
        return _rehearse(paths, db, chosen)
    with resumable():
        finished = attnflow.run(list(map(Path, paths)), db, progress=True, **chosen)
    click.echo(finished.name)
    return summarise(finished, db)


@click.command(cls=Command)
@click.argument("paths", nargs=-1, required=True, metavar="FILE...")
@click.option("--wait", is_flag=True, help="Return when the run is done, not when it is stored.")
@options.timeout
@options.servers
@options.tensor_store
@options.flows
@options.corpus
def submit(
    paths: tuple[str, ...],
    wait: bool,
    timeout: float | None,
    db: str | None,
    dry_run: bool,
    **chosen: Any,
) -> Exit:
    """Send a corpus to the cluster.

    Once it is stored, the run needs this process no more. Prints the run's name.
    """
    if dry_run:
        return _rehearse(paths, db, chosen)
    with resumable():
        submitted = attnflow.submit(list(map(Path, paths)), db, progress=True, **chosen)
    click.echo(submitted.name)
    if wait or timeout is not None:
        with waiting():
            submitted.wait(timeout, progress=True)
        return summarise(submitted, db)
    status = submitted.status()
    click.echo(describe(status), err=True)
    return Exit.SOME_FAILED if status.failed else Exit.DONE


def _rehearse(paths: tuple[str, ...], db: str | None, chosen: dict[str, Any]) -> Exit:
    idle = ("device", "broker", "tensor_store")
    wanted = {name: value for name, value in chosen.items() if name not in idle}
    click.echo(
        describe_preview(attnflow.preview(list(map(Path, paths)), db, progress=True, **wanted))
    )
    return Exit.DONE
