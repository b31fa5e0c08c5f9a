"""`attnflow evaluate`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.exits import Exit
from attnflow.core.settings import Settings
from attnflow.figures.tables import write_table
from attnflow.helpers.text import count, printable
from attnflow.producer.options import Reading


@click.command()
@click.argument("file")
@click.option("--model", required=True, metavar="ID|FOLDER", help="A sequence classifier.")
@click.option("--methods", metavar="A,B", help="The rankings to test.  [default: all]")
@options.as_json
@options.declared(Settings, "revision", "base_model", "base_revision")
@options.declared(Settings, "dtype", "max_tokens", "special_tokens")
@options.declared(Reading, but=["target_field", "target_in"])
@options.device
def evaluate(file: str, as_json: bool, **chosen: Any) -> Exit:
    """How faithful each ranking of tokens is to a classifier.

    Comprehensiveness is the fall in the predicted class's probability when a ranking's top tokens
    are masked: higher is better. Sufficiency is the fall when all the others are: lower is better.
    Correlation is Spearman's, with the falls from masking one token at a time.
    """
    from attnflow.evaluation.masking import MEASURES

    evaluation = attnflow.evaluate(Path(file), progress=True, **chosen)
    rows = evaluation.to_list()
    if as_json:
        click.echo(json.dumps(rows))
    else:
        cells = ([row["method"], *(_cell(row, name) for name in MEASURES)] for row in rows)
        write_table(sys.stdout, ["method", *MEASURES], cells)
        sentences = count(len(evaluation.sentences), "sentence")
        click.echo(f"Means of {sentences}, with 95% confidence intervals.", err=True)
    for index, reason in evaluation.failures.items():
        click.echo(printable(f"Sentence {index} is left out: {reason}."), err=True)
    return Exit.SOME_FAILED if evaluation.failures else Exit.DONE


def _cell(row: dict[str, Any], name: str) -> str:
    mean, interval = row[name], row[f"{name}_interval"]
    if mean is None:
        return "-"
    return f"{mean:6.3f}" + (f" ± {interval[1] - mean:.3f}" if interval else "")
