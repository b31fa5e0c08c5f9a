"""`attnflow patch`."""

import json
import sys
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.evaluate import left_out, report_pending
from attnflow.cli.exits import Exit
from attnflow.cli.help import Command
from attnflow.cli.summary import resumable
from attnflow.figures.terminal.status import describe
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

_LISTED = {"head": 15, "mlp": 3}


@click.command(cls=Command)
@click.argument("run")
@click.option(
    "--counterfactual-field",
    required=True,
    metavar="NAME",
    help="The field of the run's corpus with each sentence's other text, of as many tokens.",
)
@click.option(
    "--steps",
    type=int,
    default=1,
    metavar="N",
    help="Average the gradient over N points between the two texts.  [default: 1]",
)
@click.option(
    "--exact", type=int, default=0, metavar="K", help="Patch each sentence's K largest for real."
)
@options.experiment
@options.as_json
@options.device
@options.servers
def patch(run: str, as_json: bool, db: str | None, broker: str | None, **chosen: Any) -> Exit:
    """Find the heads and MLPs that cause a prediction, by activation patching.

    For each, it stores the fall in the explained score when its output is replaced by its output
    on the counterfactual. The same command resumes.
    """
    with resumable():
        found = (tested := attnflow.load(run, db, broker)).patch(progress=True, **chosen)
    rows = found.to_list()
    if as_json:
        click.echo(json.dumps(rows))
    if found.pending:
        report_pending(describe(tested.status()), replace=chosen["replace"])
        return left_out(found.failures)
    if not as_json:
        _print_leading(rows, exact=bool(chosen["exact"]))
    for note in found.notes:
        click.echo(note, err=True)
    return left_out(found.failures)


def _print_leading(rows: list[dict[str, Any]], *, exact: bool) -> None:
    from attnflow.api.patch import name_of

    cells = []
    for part, most in _LISTED.items():
        for row in [row for row in rows if row["part"] == part][:most]:
            more = [str(Estimate.in_row(row, "exact")), row["exact_sentences"]] * exact
            cells.append([name_of(row), str(Estimate.in_row(row, "estimate")), *more])
    write_table(sys.stdout, ["part", "estimate", *["exact", "in sentences"] * exact], iter(cells))
    click.echo(
        f"Mean falls in the explained score over {count(rows[0]['sentences'], 'sentence')}, with "
        f"95% confidence intervals: the {len(cells)} largest heads and MLPs of {len(rows)}. All "
        "are in the views patches and token_patches.",
        err=True,
    )
