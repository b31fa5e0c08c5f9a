"""The commands that test explanations on the model: `evaluate` and `knockout`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.cli.help import Command
from attnflow.cli.summary import resumable
from attnflow.core.network.removal import KNOCKOUTS
from attnflow.core.options.options import PREDICTION_OPTIONS
from attnflow.core.options.settings import Settings
from attnflow.figures.terminal.status import describe
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.checks import one_of
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count, printable
from attnflow.producer.options import Reading

_LISTED_HEADS = 10


@click.command(cls=Command)
@click.argument("run")
@click.option(
    "--what",
    default="route",
    metavar="|".join(KNOCKOUTS),
    help="The edges with most flow, the minimum cut, or the top real heads or spans in turn.  "
    "[default: route]",
)
@click.option(
    "--top",
    type=int,
    metavar="N",
    help="Edges of a route, heads or spans. A cut goes whole.  [default: {route}, {heads} or "
    "{spans}]".format(**KNOCKOUTS),
)
@click.option(
    "--heads", metavar="9.9,10.7", help="Test each of these real heads in every sentence."
)
@options.experiment
@options.as_json
@options.device
@options.servers
def knockout(run: str, as_json: bool, db: str | None, broker: str | None, **chosen: Any) -> Exit:
    """Test a run's findings: ablate attention edges or heads, and store the effect.

    The effect is the fall in the explained score. The control is the fall when as many other edges
    that lead to the prediction, or another head, are removed at random. The same command resumes.
    """
    from attnflow.db.read.knocked_out import MEASURES, removed_in

    with resumable(replace=chosen["replace"]):
        found = (tested := attnflow.load(run, db, broker)).knockout(progress=True, **chosen)
    rows = found.to_list()
    if as_json:
        click.echo(json.dumps(rows))
    if found.pending:
        report_pending(describe(tested.status()), replace=chosen["replace"])
        return Exit.DONE
    if not as_json:
        listed = len(rows) if chosen["heads"] else 1 + _LISTED_HEADS
        cells = (
            [
                removed_in(row),
                row["sentences"],
                round(row["n_edges"] or 0, 1),
                *(str(Estimate.in_row(row, name)) for name in MEASURES),
            ]
            for row in rows[:listed]
        )
        write_table(sys.stdout, ["removed", "sentences", "edges", *MEASURES], cells)
        if (more := len(rows) - listed) > 0:
            click.echo(f"--json also lists {count(more, 'rarer head')}.", err=True)
        falls = "Falls in the explained score"
        if any(row["sentences"] > 1 for row in rows):
            falls = "Mean falls in the explained score, with 95% confidence intervals"
        click.echo(f"{falls}. Each removal is in the view knockouts.", err=True)
    for note in found.notes:
        click.echo(note, err=True)
    return left_out(found.failures)


@click.command(cls=Command)
@click.argument("file")
@click.option("--model", required=True, metavar="ID|FOLDER", help="A model with a trained head.")
@click.option("--methods", metavar="A,B", help="The rankings to test.  [default: all]")
@click.option("--against", metavar="METHOD", help="Give the paired differences from this one.")
@click.option(
    "--evidence-field",
    metavar="NAME",
    help="The word that decides, or an image's mask, to compare with.",
)
@options.as_json
@options.declared(Settings, *PREDICTION_OPTIONS, "spans")
@options.declared(Reading)
@options.device
def evaluate(file: str, as_json: bool, against: str | None, **chosen: Any) -> Exit:
    """Measure how faithful each ranking of tokens is to a model.

    Comprehensiveness is the fall in the model's confidence when a ranking's top tokens are hidden:
    higher is better. Sufficiency is the fall when all the others are hidden: lower is better.
    Correlation is Spearman's, between the ranking and the falls from hiding one token at a time.

    With --spans, it ranks a prompt's spans, and gives the fall in the answer's log-probability when
    the first one, or the first three, are deleted.
    """
    from attnflow.evaluation.citing import SPAN_RANKINGS
    from attnflow.evaluation.images import IMAGE_RANKINGS
    from attnflow.evaluation.rankings import RANKINGS

    if against is not None:
        one_of(
            "against",
            against,
            SPAN_RANKINGS
            if chosen["spans"] or chosen["spans_field"]
            else {**RANKINGS, **IMAGE_RANKINGS},
        )
        chosen["methods"] = chosen["methods"] and f"{chosen['methods']},{against}"
    evaluation = attnflow.evaluate(Path(file), progress=True, **chosen)
    rows, names = evaluation.to_list(against), evaluation.names
    if as_json:
        click.echo(json.dumps(rows))
    else:
        cells = (
            [row["method"], *(str(Estimate.in_row(row, name)) for name in names), _passes(row)]
            for row in rows
        )
        write_table(sys.stdout, ["method", *names, "passes"], cells)
        click.echo(evaluation.summary(against), err=True)
    return left_out(evaluation.failures)


def _passes(row: dict[str, Any]) -> str:
    back = f" + {row['backward_passes']:.3g} back" if row["backward_passes"] else ""
    return f"{row['passes']:.3g}{back}"


def report_pending(status: str, *, replace: bool) -> None:
    """Say how to get the results of an experiment that the workers have not finished."""
    click.echo(status, err=True)
    again = "without --replace " if replace else ""
    click.echo(f"After `attnflow wait`, the same command {again}prints the results.", err=True)


def left_out(failures: dict[int, str]) -> Exit:
    for index, reason in failures.items():
        click.echo(printable(f"Sentence {index} is left out: {reason}."), err=True)
    return Exit.SOME_FAILED if failures else Exit.DONE
