"""One request for a page: the choices in its address, checked, and links to other pages."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import isfinite
from typing import Any
from urllib.parse import urlencode

from attnflow.core.options.settings import Settings
from attnflow.core.options.wording import head_label
from attnflow.core.text.records import UNSTORABLE
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, require_run
from attnflow.errors import SettingsError
from attnflow.figures.pages.sections import Control
from attnflow.figures.real_heads import network_kind

LOADS = "Loads the model, which may take a minute the first time."


def address(page: str, anchor: str = "", /, **parts: Any) -> str:
    """
    >>> address("sentence", "text", run="a b", edge=["1,2", "3,4"], head=None)
    'sentence?run=a+b&edge=1,2&edge=3,4#text'
    """
    given = urlencode({k: v for k, v in parts.items() if v not in (None, "")}, True, safe=",:")
    return f"{page or './'}{given and '?'}{given}{anchor and '#'}{anchor}"


class Visit:
    saved = False

    def __init__(
        self, database: Database, device: str, page: str, parts: Mapping[str, Sequence[str]]
    ) -> None:
        self.database, self.device, self.page = database, device, page
        self.parts = {name: [*filter(None, values)] for name, values in parts.items()}
        if any(UNSTORABLE.search(value) for values in parts.values() for value in values):
            raise SettingsError("The address holds a NUL character; remove it.")

    @cached_property
    def run(self) -> RunSpec:
        return self.run_named("run")

    def run_named(self, part: str) -> RunSpec:
        with self.database.read() as connection:
            return require_run(connection, self.text(part))

    def text(self, name: str, default: str = "") -> str:
        return next(iter(self.parts.get(name, ())), default).replace("\r\n", "\n").strip()

    def choice(self, name: str, choices: Collection[str]) -> str:
        """The first of the `choices` is the default."""
        if (given := self.text(name, next(iter(choices)))) not in choices:
            listed = ", ".join(filter(None, choices))
            raise SettingsError(f"The {name} is one of {listed}; not {given[:40]!r}.")
        return given

    def number(self, name: str, among: Sequence[int]) -> int | None:
        return self.numbers(name, self.text(name), among)[0] if self.text(name) else None

    def decimal(self, name: str) -> float | None:
        if not (typed := self.text(name)):
            return None
        with suppress(ValueError):
            if isfinite(found := float(typed.replace(",", "."))):
                return found
        raise SettingsError(f"The {name.replace('_', ' ')} is a number; not {typed[:40]!r}.")

    def numbers(self, name: str, typed: str, *among: Sequence[int]) -> tuple[int, ...]:
        """Parse comma-separated integers: one from each of the sequences in `among`."""
        try:
            found = tuple(map(int, typed.split(",")))
        except ValueError:
            found = ()
        if len(found) != len(among) or not all(
            n in each for n, each in zip(found, among, strict=True)
        ):
            ranges = ", then ".join(
                f"from {each[0]} to {each[-1]:,}" if each else "none" for each in among
            )
            raise SettingsError(f"The {name.replace('_', ' ')} is {ranges}; not {typed[:40]!r}.")
        return found

    def near(self, anchor: str = "", /, **changes: Any) -> str:
        """This page's address with some of its parameters changed. None removes a parameter."""
        return address(self.page, anchor, **self.parts | {"download": None} | changes)

    def of_run(self, page: str, anchor: str = "", /, **parts: Any) -> str:
        return self.link(page, anchor, run=self.run.name, **parts)

    def sorted_by(self, sort: str, mean: float | None, /, **parts: str) -> str:
        """The list of the run's sentences, which begins with those that give `mean` its sign."""
        order = "asc" if (mean or 0) < 0 else None
        return self.of_run("sentences", sort=sort, order=order, **parts)

    def link(self, page: str, anchor: str = "", /, **parts: Any) -> str:
        return "" if self.saved else address(page, anchor, **parts)

    def shown(self, name: str, choices: Collection[str]) -> dict[str, str]:
        """The choices that get a section, by that section's name: the one chosen, or else all."""
        section = name.replace("_", "-")
        if self.saved:
            return {f"{section}-{each}": each for each in choices}
        return {section: self.choice(name, choices)}


class SavedVisit(Visit):
    """For a page that is saved as a file. It has no server to link to, and no forms."""

    saved = True

    def __init__(self, database: Database, run: RunSpec) -> None:
        super().__init__(database, "cpu", "", {})
        self.run = run


def head_control(run: RunSpec, head: int) -> Control:
    return Control("head", network_kind(run.settings).capitalize(), head, head_choices(run))


def head_choices(run: RunSpec) -> dict[int, str]:
    return {head: head_label(run.settings, head) for head in run.heads}


def word_measures(run: RunSpec) -> dict[str, str]:
    """The measures that the run stores for each word, with labels. The default comes first."""
    return node_measures(run.settings) if run.network.has_tokens else {}


def node_measures(settings: Settings) -> dict[str, str]:
    recommended = [settings.signed_score] if settings.signed_score else settings.scores[:1]
    names = [*recommended, *["flow_share"] * (settings.store != "heads")]
    return {name: name.replace("_", " ") for name in [*names, *settings.scores]}
