"""The commands that look through results: `explore` and `compare`."""

import json
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.errors import SettingsError
from attnflow.helpers.text import printable


@click.command()
@options.db
@options.listening("The explorer", 5556, "ATTNFLOW_EXPLORE_LOGIN")
@options.allow_host
@click.option(
    "--url-prefix", default="", metavar="PATH", help="Serve under this path, for a proxy."
)
@options.device
def explore(**chosen: Any) -> None:
    """Browse the database in a web browser, until Ctrl-C. Changes nothing."""
    attnflow.explore(**chosen, block=True)


@click.command()
@click.argument("a")
@click.argument("b", required=False)
@click.argument("later", nargs=-1, metavar="[C]...")
@click.option("--by", metavar="FIELD", help="In place of B: two groups of A, by this field.")
@click.option("--groups", metavar="X,Y", help="Two of its values, if it has more.")
@click.option("--pair-by", metavar="FIELD", help="Sentences that agree in this field are a pair.")
@click.option(
    "--sample", type=int, metavar="N", help="Only N pairs, or N of each group, at random."
)
@click.option("--seed", type=int, default=0, metavar="S", help="For --sample.  [default: 0]")
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="Also write a page or a --section of it, as `report` does.",
)
@options.section
@options.as_json
@options.db
def compare(later: tuple[str, ...], output: str | None, as_json: bool, **chosen: Any) -> None:
    """Compare two runs of one corpus, or two groups within one run.

    Gives B minus A by head, layer and word, with 95% intervals, and the sentences that changed
    most. For a baseline, make B with A's command plus --shuffle-words. Three runs or more,
    such as the checkpoints of a training, give a trend.
    """
    from attnflow.figures.pages.saving import Saving

    part = {name: chosen.pop(name) for name in ("section", "size")}
    if output is not None:
        Saving.checked(output, **part)
    elif any(part.values()):
        raise SettingsError("--section and --size say what -o FILE holds; give one.")
    if later:
        chosen["a"] = [chosen["a"], chosen.pop("b"), *later]
    found = attnflow.compare(progress=True, **chosen)
    click.echo(json.dumps(found.to_dict()) if as_json else found)
    if output is not None:
        found.report(output, **part)
        click.echo(f"Wrote {printable(output)}.", err=True)
