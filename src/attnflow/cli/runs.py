"""The commands that watch and steer a run: `status`, `wait`, `cancel`, `retry` and `delete`."""

import json
import sys
import time

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.cli.summary import summarise, waiting
from attnflow.figures.terminal.status import describe
from attnflow.helpers.text import count

_WATCH_SECONDS = 1.0


@click.command()
@click.argument("run", required=False)
@click.option("--watch", is_flag=True, help="Keep it up to date, until nothing is left to do.")
@options.as_json
@options.servers
def status(run: str | None, watch: bool, as_json: bool, db: str | None, broker: str | None) -> None:
    """Show the progress, failures and obstacles of a run, or of all runs."""
    last = None
    while True:
        runs = attnflow.list_runs(db, broker) if run is None else [attnflow.load(run, db, broker)]
        statuses = [each.status() for each in runs]
        objects = [each.to_dict() for each in statuses]
        text = (
            json.dumps(objects if run is None else objects[0])
            if as_json
            else "\n".join(map(describe, statuses))
        )
        if text != last:
            if watch and not as_json:
                click.clear()
            click.echo(text or "No runs yet.")
        last = text
        going = any(part.state != "cancelled" for each in statuses for part in each.unfinished)
        if not watch or (statuses and not going):
            return
        time.sleep(_WATCH_SECONDS)


@click.command()
@click.argument("run")
@options.timeout
@options.servers
def wait(run: str, timeout: float | None, db: str | None, broker: str | None) -> Exit:
    """Wait until a run and its submitted knockouts, patches and circuits are done."""
    awaited = attnflow.load(run, db, broker)
    with waiting():
        awaited.wait(timeout, progress=True)
    return summarise(awaited, db)


@click.command()
@click.argument("run")
@options.servers
def cancel(run: str, db: str | None, broker: str | None) -> None:
    """Stop a run and its experiments. What is done stays; `retry` resumes."""
    stopped = attnflow.load(run, db, broker)
    stopped.cancel()
    click.echo(describe(stopped.status()), err=True)


@click.command()
@click.argument("run")
@options.tensor_budget
@options.servers
def retry(run: str, tensor_budget: str | None, db: str | None, broker: str | None) -> None:
    """Try a run's failed sentences again, and resume it if it was cancelled."""
    resumed = attnflow.load(run, db, broker)
    if retried := resumed.retry(tensor_budget):
        click.echo(f"Trying {count(retried, 'failed sentence')} again.", err=True)
    after = resumed.status()
    click.echo(describe(after), err=True)
    if after.failed:
        click.echo(
            "Those still listed are faults in the corpus, which a retry cannot mend.", err=True
        )


@click.command()
@click.argument("run")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even in a terminal.")
@options.servers
def delete(run: str, yes: bool, db: str | None, broker: str | None) -> Exit:
    """Remove a run and all its results."""
    doomed = attnflow.load(run, db, broker)
    size = count(doomed.status().total, "sentence")
    if (
        not yes
        and sys.stdin.isatty()
        and not click.confirm(f"Delete {run} and its {size}?", err=True)
    ):
        return Exit.FAILED
    doomed.delete()
    click.echo(f"Deleted {run} and its {size}.", err=True)
    return Exit.DONE
