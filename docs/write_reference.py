"""Write the commands and options into reference.md, from the definitions that `--help` uses."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path

import click

import attnflow
from attnflow.cli import cli
from attnflow.cli.help import COMMANDS, heading_of
from attnflow.core.options.declaring import flags_of
from attnflow.core.options.settings import Settings
from attnflow.producer.options import Reading, Storing

PAGE = Path(__file__).with_name("reference.md")
GENERATED = re.compile(r"(<!-- From here.*?-->\n).*?(<!-- End)", re.DOTALL)
DEFAULT_IN_HELP = re.compile(r"\s*\[default: (.*)\]$")
FLAG_OR_PATH = re.compile(r"(?<![`\w])--[a-z-]+|\S*\[\*\]\S*[^\s.,]")
COMMON = "Common options"

DECLARED = (Settings, Reading, Storing)
KEYWORDS = {"preset", *(name for options in DECLARED for name in flags_of(options))}
DEFAULTS = {each.name: each.default for options in DECLARED for each in fields(options)}
IN_PYTHON: dict[str, list[Callable[..., object]]] = {
    "show": [attnflow.analyze, attnflow.Analysis.plot],
    "run": [attnflow.run],
    "submit": [attnflow.submit],
    "explore": [attnflow.explore],
    "compare": [attnflow.compare],
    "evaluate": [attnflow.evaluate],
    "report": [attnflow.Run.report],
    "export": [attnflow.Run.export],
    "knockout": [attnflow.Run.knockout],
    "patch": [attnflow.Run.patch],
    "circuit": [attnflow.Run.circuit],
    "status": [attnflow.Run.status],
    "wait": [attnflow.Run.wait],
    "cancel": [attnflow.Run.cancel],
    "retry": [attnflow.Run.retry],
    "delete": [attnflow.Run.delete],
}


@dataclass
class Entry:
    """One option, and the commands that take it with the same meaning."""

    option: click.Option
    commands: list[str]

    @property
    def flag(self) -> str:
        return f"`{self.option.opts[0]}`"

    @property
    def group(self) -> str | None:
        """The shared table that lists it, or None if it is one command's own."""
        if len(self.commands) == 1:
            return None
        heading = heading_of(self.option) if "run" in self.commands else None  # As in its --help.
        return heading or COMMON

    def row(self) -> list[str]:
        meaning = DEFAULT_IN_HELP.sub("", self.option.help or "")
        return [self.usage(), self.keyword(), with_code(meaning), with_code(self.default())]

    def usage(self) -> str:
        option = self.option
        usage = ", ".join(option.opts + option.secondary_opts)
        if not option.is_flag:
            usage += " " + option.make_metavar(click.Context(cli))
        return f"`{usage}` or `{option.envvar}`" if option.envvar else f"`{usage}`"

    def keyword(self) -> str:
        name = self.option.name
        for command in self.commands:
            for function in IN_PYTHON.get(command, []):
                parameters = inspect.signature(function).parameters
                if name in parameters or ("options" in parameters and name in KEYWORDS):
                    return f"`{name}`"
        return ""

    def default(self) -> str:
        option = self.option
        if described := DEFAULT_IN_HELP.search(option.help or ""):
            return described[1]
        # The flag of a dataclass's field is None until given, and the field has the default.
        value = DEFAULTS.get(option.name or "") if option.default is None else option.default
        if option.is_flag:
            return "on" if value is True else ""
        return str(value) if isinstance(value, str | int | float) else ""


def with_code(text: str) -> str:
    return FLAG_OR_PATH.sub(r"`\g<0>`", text)


def all_entries() -> list[Entry]:
    entries: dict[tuple[str, str | None], Entry] = {}
    for name in command_names():
        for option in cli.commands[name].params:
            if isinstance(option, click.Option):
                key = (option.opts[0], option.help)
                entries.setdefault(key, Entry(option, [])).commands.append(name)
    return list(entries.values())


def command_names() -> list[str]:
    return [name for names in COMMANDS.values() for name in names.split()]


def table(entries: Iterable[Entry]) -> str:
    rows = [["Option", "Keyword", "Meaning", "Default"], *(entry.row() for entry in entries)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join(lines)


def shared_options_taken(name: str, groups: dict[str, list[Entry]]) -> list[str]:
    """A link to each group that the command takes most of, and its flags in the other groups."""
    taken = []
    for heading, entries in groups.items():
        flags = [entry.flag for entry in entries if name in entry.commands]
        lacking = [entry.flag for entry in entries if name not in entry.commands]
        link = f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})"
        if not lacking:
            taken.append(link)
        elif len(lacking) == 1:
            taken.append(f"{link} (without {lacking[0]})")
        else:
            taken += flags
    return taken


def public_name(function: Callable[..., object]) -> str:
    return function.__qualname__.replace("Interventions.", "Run.")


def describe(name: str, entries: list[Entry], groups: dict[str, list[Entry]]) -> list[str]:
    command = cli.commands[name]
    _, *arguments = command.collect_usage_pieces(click.Context(command))
    summary = inspect.cleandoc(command.help or "").split("\n\n")[0]
    text = f"`{' '.join(['attnflow', name, *arguments])}`: {with_code(summary)}"
    if functions := IN_PYTHON.get(name):
        text += f" In Python: {' and '.join(f'`{public_name(each)}`' for each in functions)}."
    text += f"\nShared options: {', '.join(shared_options_taken(name, groups))}."
    own = [entry for entry in entries if entry.commands == [name]]
    return [f"### {name}", text, *([table(own)] if own else [])]


def current_page() -> str:
    entries = all_entries()
    groups = defaultdict(list)
    for entry in entries:
        if entry.group:
            groups[entry.group].append(entry)
    blocks = ["## Commands"]
    for name in command_names():
        blocks += describe(name, entries, groups)
    blocks.append("## Shared options")
    for heading, shared in groups.items():
        blocks += [f"### {heading}", table(shared)]
    generated = "\n" + "\n\n".join(blocks) + "\n\n"
    page = PAGE.read_text(encoding="utf-8")
    return GENERATED.sub(lambda marks: marks[1] + generated + marks[2], page)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
