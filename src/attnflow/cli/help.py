"""Grouping `--help` under headings, with what a first run needs on top."""

from collections import defaultdict

import click

from attnflow.core.options.declaring import flags_of
from attnflow.core.options.settings import Settings
from attnflow.producer.options import Reading, Storing

COMMANDS = {
    "Commands to start with": "show run explore sql",
    "Commands for results": "compare report export knockout patch circuit evaluate",
    "Commands for runs": "status wait cancel retry delete",
    "Commands for the cluster": "up submit worker monitor doctor",
}
_FIRST = ("model", "preset", "db", "name")
# An option stands under the first heading that has it, and the command's own ones on top.
_OPTIONS = {
    "The model": "revision base_model base_revision dtype max_tokens special_tokens "
    "start_token source_lang target_lang device",
    "What is explained": "label versus label_ids chat template_option generate answer",
    "Spans": "spans spans_field nodes",
    "The picture": "panels layers size title",
    "What is stored": " ".join(["store top_edges top_scores", *flags_of(Storing)]),
    "The network and its scores": " ".join(flags_of(Settings)),
    "Reading the corpus": " ".join(flags_of(Reading)),
}
_FEW = 12


def heading_of(option: click.Parameter) -> str | None:
    """The heading that an option stands under, or None if it stands on top."""
    if option.name in _FIRST:
        return None
    return next((name for name, some in _OPTIONS.items() if option.name in some.split()), None)


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = defaultdict(list)
        for option in self.get_params(ctx):
            if record := isinstance(option, click.Option) and option.get_help_record(ctx):
                heading = heading_of(option) if len(self.params) > _FEW else None
                listed[heading or "Options"].append(record)
        for heading in filter(listed.get, ["Options", *_OPTIONS]):
            with formatter.section(heading):
                formatter.write_dl(listed[heading])


def format_commands(group: click.Group, formatter: click.HelpFormatter) -> None:
    for heading, names in COMMANDS.items():
        with formatter.section(heading):
            formatter.write_dl(
                [
                    (f"{name:8}", group.commands[name].get_short_help_str(88))
                    for name in names.split()
                ]
            )
