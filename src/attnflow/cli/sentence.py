"""`attnflow show`."""

import json
from typing import TYPE_CHECKING, Any

import click

import attnflow
from attnflow.cli import options
from attnflow.cli.help import Command
from attnflow.core.options.declaring import flags_of
from attnflow.core.options.values import DEFAULT_MODEL
from attnflow.errors import SettingsError
from attnflow.figures.plots.design import Design
from attnflow.helpers.atomic import PICTURE_FORMS, form_of
from attnflow.helpers.checks import flag

if TYPE_CHECKING:
    from attnflow.api.analysis import Analysis


@click.command(cls=Command)
@click.argument("text", required=False)
@click.option("--pair", metavar="TEXT", help="The second text, such as a question's context.")
@click.option("--word", metavar="WORD", help="The target: a word, its index, or START:END.")
@click.option("--image", multiple=True, metavar="FILE", help="An image, with or in place of TEXT.")
@click.option("--run", metavar="RUN", help="In place of TEXT: a stored run, with --sentence.")
@click.option("--sentence", type=int, metavar="N", help="The stored sentence's index, from 0.")
@click.option(
    "--head",
    type=int,
    metavar="N",
    help="The chain of heads to show in detail.  [default: the first]",
)
@click.option("--plot", metavar="FILE", help="Also draw it, to a .png, .svg or .pdf.")
@options.declared(Design)
@options.as_json
@options.flows
@options.device
@options.db
def show(head: int | None, plot: str | None, as_json: bool, **chosen: Any) -> None:
    """Show one sentence's attention and flow, or explain its prediction."""
    from rich.console import Console

    from attnflow.figures.terminal.sentence import render

    if plot is not None:
        form_of(plot, PICTURE_FORMS)
    design = {name: chosen.pop(name) for name in flags_of(Design)}
    if Design.of(**design) != Design() and plot is None:
        raise SettingsError("--panels, --layers, --size and --title shape a --plot FILE; give one.")
    analysis = _analyse(**chosen)
    index = analysis.index_of(head)
    if plot is not None:
        analysis.plot(plot, head, **design)
    if as_json:
        printed = analysis.to_dict()
        click.echo(
            json.dumps(printed if head is None else printed | {"heads": [printed["heads"][index]]})
        )
        return
    console = Console(highlight=False)
    if chosen["run"] is not None:
        from attnflow.api.run import describe_experiments

        stored = attnflow.load(chosen["run"], chosen["db"])
        click.echo(describe_experiments(stored, chosen["sentence"]), nl=False)
    for part in render(analysis, index, console.width, analysis.provenance.task):
        console.print(part)


def _analyse(
    text: str | None,
    run: str | None,
    sentence: int | None,
    db: str | None,
    device: str,
    **settings: Any,
) -> "Analysis":
    is_given = text is not None or settings["image"]
    if is_given and run is None and sentence is None:
        model = settings.pop("model")
        return attnflow.analyze(
            text, DEFAULT_MODEL if model is None else model, device=device, **settings
        )
    if is_given or run is None or sentence is None:
        raise SettingsError("Give a TEXT or an --image, or --run RUN with --sentence N.")
    for name, value in settings.items():
        if value not in (None, ()):
            raise SettingsError(f"A stored run has its own settings; leave out {flag(name)}.")
    return attnflow.load(run, db).analyze(sentence, device=device)
