"""`attnflow run`."""

from pathlib import Path
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.cli.summary import resumable, summarise


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.db
@options.device
@options.flows
@options.storage
@options.reading
def run(files: tuple[str, ...], db: str | None, **chosen: Any) -> Exit:
    """A corpus on this machine; no server needed.

    The same command again resumes its run, and redoes nothing. Prints the run's name.
    """
    with resumable():
        finished = attnflow.run(list(map(Path, files)), db, progress=True, **chosen)
    click.echo(finished.name)
    return summarise(finished, db)
