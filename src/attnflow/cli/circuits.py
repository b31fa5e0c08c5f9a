"""`attnflow circuit`."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.evaluate import left_out, report_pending
from attnflow.cli.exits import Exit
from attnflow.cli.help import Command
from attnflow.cli.summary import resumable
from attnflow.figures.terminal.status import describe
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.text import printable

if TYPE_CHECKING:
    from attnflow.api.circuits import Circuits

_LISTED_EDGES = 15


@click.command(cls=Command)
@click.argument("run")
@options.counterfactual_field
@click.option(
    "--edges",
    metavar="32,65,325",
    help="The circuits' sizes.  [default: 32, 64 and so on, to 512 or past 5% of all edges]",
)
@options.experiment
@options.as_json
@options.device
@options.servers
def circuit(run: str, as_json: bool, db: str | None, broker: str | None, **chosen: Any) -> Exit:
    """Find which heads and MLPs feed which, and measure whether that explains the prediction.

    Half of the sentences find nested circuits. The others measure each one's faithfulness, with
    every other edge patched from the counterfactual. The same command resumes.
    """
    with resumable(replace=chosen["replace"]):
        found = (tested := attnflow.load(run, db, broker)).circuit(progress=True, **chosen)
    if as_json:
        click.echo(json.dumps(found.to_dict()))
    if found.pending:
        report_pending(describe(tested.status()), replace=chosen["replace"])
        return left_out(found.failures)
    if not as_json:
        _print_edges(found)
        _print_sizes(found)
    for note in found.notes:
        click.echo(printable(note), err=True)
    return left_out(found.failures)


def _print_edges(found: "Circuits") -> None:
    edges = found.edges()
    cells = (
        [
            *(row[name] or "" for name in ("sender", "receiver", "port")),
            *("" if row[name] is None else f"{row[name]:6.3f}" for name in ("exact", "score")),
            row["n_edges"],
        ]
        for row in edges[:_LISTED_EDGES]
    )
    write_table(sys.stdout, ["sender", "receiver", "port", "exact", "score", "n_edges"], cells)
    click.echo(
        f"The leading {min(len(edges), _LISTED_EDGES)} of the circuit of {len(edges):,} edges; the "
        "view circuit_edges has all. `exact` is the fall when that edge is really patched out of "
        "the largest circuit. `score` estimates it from a gradient, and can be far too small.\n",
        err=True,
    )


def _print_sizes(found: "Circuits") -> None:
    cells = (
        [
            each.n_edges,
            _number(each.faithfulness),
            " to ".join(map(_number, each.interval)) if each.interval else "-",
            _number(each.miss),
            each.verdict + (", recommended" if each.n_edges == found.recommended else ""),
        ]
        for each in found.sizes
    )
    write_table(sys.stdout, ["edges", "faithfulness", "95% interval", "miss", "verdict"], cells)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:5.2f}"
