"""`attnflow show`."""

import json
from typing import Any

import click

import attnflow
from attnflow.cli import flow_options, options
from attnflow.errors import SettingsError


@click.command()
@click.argument("text")
@click.option(
    "--head",
    type=int,
    metavar="N",
    help="Show this head alone.  [default: all, and the first in detail]",
)
@options.as_json
@flow_options.flows
@options.device
def show(text: str, head: int | None, as_json: bool, **chosen: Any) -> None:
    """One sentence, now: raw attention beside flow."""
    from rich.console import Console

    from attnflow.figures.terminal import render

    if head is not None:
        if chosen["heads"] is not None:
            raise SettingsError("Give --head or --heads, not both.")
        chosen["heads"] = head
    analysis = attnflow.analyze(text, **chosen)
    if as_json:
        click.echo(json.dumps(analysis.to_dict()))
        return
    console = Console(highlight=False)
    for part in render(analysis, 0, console.width):
        console.print(part)
