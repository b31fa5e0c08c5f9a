"""`attnflow patch`."""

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
from attnflow.helpers.text import count

if TYPE_CHECKING:
    from attnflow.api.patches import Patches


@click.command(cls=Command)
@click.argument("run")
@options.counterfactual_field
@click.option(
    "--steps",
    type=int,
    default=1,
    metavar="N",
    help="Average the gradient over N points between the two texts.  [default: 1]",
)
@click.option(
    "--exact",
    type=int,
    default=15,
    metavar="K",
    help="Really patch the K heads with the largest mean estimates.  [default: 15]",
)
@click.option("--heads", metavar="9.9,10.7", help="Really patch these heads too.")
@options.experiment
@options.as_json
@options.device
@options.servers
def patch(run: str, as_json: bool, db: str | None, broker: str | None, **chosen: Any) -> Exit:
    """Find the heads and MLPs that cause a prediction, by activation patching.

    For each, it stores the fall in the explained score when its output is replaced by its output
    on the counterfactual. The same command resumes.
    """
    with resumable(replace=chosen["replace"]):
        found = (tested := attnflow.load(run, db, broker)).patch(progress=True, **chosen)
    rows = found.to_list()
    if as_json:
        click.echo(json.dumps(rows))
    if found.pending:
        report_pending(describe(tested.status()), replace=chosen["replace"])
        return left_out(found.failures)
    if not as_json:
        _print_leading(found)
    for note in found.notes:
        click.echo(note, err=True)
    return left_out(found.failures)


def _print_leading(found: "Patches") -> None:
    from attnflow.api.patches import is_exact, leading

    cells = ([name, str(fall)] for name, fall in leading(found))
    write_table(sys.stdout, ["part", "fall"], cells)
    rows = found.to_list()
    heads = [row for row in rows if is_exact(row) and row["part"] == "head"]
    mlps = [row for row in rows if is_exact(row) and row["part"] == "mlp"]
    estimated = [row for row in rows if not is_exact(row)]
    click.echo(
        f"Mean falls in the score over {count(rows[0]['sentences'], 'sentence')}, with any 95% "
        f"intervals. Really patched: {count(len(heads), 'head')}, and {count(len(mlps), 'MLP')}, "
        f"of which the largest are listed. All {len(rows)} parts are in the views patches and "
        "token_patches.",
        err=True,
    )
    if estimated:
        click.echo(
            f"Only estimated: {count(len(estimated), 'head')}. An estimate can miss a head; "
            "--heads patches more, and so does a larger --exact with --replace.",
            err=True,
        )
