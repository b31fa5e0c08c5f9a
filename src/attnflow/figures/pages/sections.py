"""A page is a list of sections: tables, each with any picture and the code that gives it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, Self

import jinja2
from markupsafe import Markup

from attnflow.core.options.wording import model_name
from attnflow.db.database import Database
from attnflow.db.provenance import read_provenance
from attnflow.db.runs import RunSpec
from attnflow.figures.charts.chart import Chart
from attnflow.figures.charts.maps import Maps, share_scale
from attnflow.figures.svg import lettering
from attnflow.helpers.text import printable

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]
_LONGEST_CELL = 600


class Control(NamedTuple):
    """A field of a form. With `choices`, which map values to their labels, it is a menu."""

    name: str
    label: str
    value: object = None
    choices: Mapping[Any, str] | None = None
    kind: str = "text"  # or textarea, range, number, search; or adding: a menu that adds a value
    hint: str = ""
    flag: str = ""  # The command line's option that does the same, which an error may name.

    @property
    def has_no_choice(self) -> bool:
        return self.choices is not None and len(self.choices) < 2


class Verbatim(str):
    """A cell that is shown whole, with its own spaces and line breaks."""


class Caution(str):
    """A page's line without which its numbers would mislead. A download repeats it."""


class Origin(NamedTuple):
    """A run that a section shows. A download names it."""

    run: str
    facts: Sequence[str]  # Its model and provenance.
    sentence: int | None = None
    side: str = ""  # What tells it from the section's other runs: "a" or "b", or its place.

    @classmethod
    def of(
        cls, database: Database, run: RunSpec, sentence: int | None = None, side: str = ""
    ) -> Self:
        made = database.transact(read_provenance, run.id, write=False)
        facts = [f"{name}: {value}" for name, value in made.facts()]
        if not run.refusal:
            facts.insert(0, f"{model_name(run.settings)}, revision {run.settings.revision}")
        return cls(run.name, facts, sentence, side)


@dataclass
class Section:
    name: str
    title: str
    note: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    links: Sequence[Mapping[str, str]] = ()  # For each row: addresses, by column.
    empty: str = ""  # Shown if there are no rows.
    picture: Chart | Markup | None = None
    html: Markup | None = None  # Shown in the picture's place, which is then only for download.
    folded: bool | None = None  # Whether its table is hidden at first. By default, under a picture.
    sql: str | None = None
    python: str | None = None
    everything: Callable[[], AbstractContextManager[Table]] | None = None  # If `rows` are a part.
    controls: Sequence[Control] = ()
    button: str = "Show"
    starts_anew: bool = False  # Submitting its form drops the page's other choices.
    actions: Sequence[tuple[str, str]] = ()  # Links, each a text and an address.
    error: str = ""
    live: bool = False  # The explorer reloads it while a run is going.
    wide: bool = True
    minor: bool = False  # It is folded away, with its neighbours that are minor too.
    sortable: bool = False  # In a saved page, the reader can filter and sort its table.
    formats: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # By column.
    chosen: Mapping[str, str] = field(default_factory=dict)  # What it depends on, besides its form.
    origins: Sequence[Origin] = ()  # If they are not the page's.
    images: Sequence[Markup] = ()  # For each row: small images, in a column before the others.

    @property
    def shown_rows(self) -> list[list[Any]]:
        formats = [self.formats.get(name, lambda value: value) for name in self.columns]
        return [[shown(x) for shown, x in zip(formats, row, strict=False)] for row in self.rows]

    @property
    def choices(self) -> str:
        """All that was chosen for it, defaults included."""
        filled = (each for each in self.controls if each.label and each.value not in (None, ""))
        of_form = {each.label: (each.choices or {}).get(each.value, each.value) for each in filled}
        return ", ".join(f"{name}: {value}" for name, value in {**self.chosen, **of_form}.items())

    def table(self) -> AbstractContextManager[Table]:
        return self.everything() if self.everything else nullcontext((self.columns, self.rows))

    def svg(self) -> Markup:
        if isinstance(self.picture, Chart):
            from attnflow.figures.charts.recent import recent_svg

            return recent_svg(self.picture)
        cells = [self.columns, *([*map(cell, row)] for row in self.shown_rows)]
        return self.picture or lettering.table(cells, self.title)


def cell(value: Any) -> str:
    """
    >>> cell(0.123456), cell(12345.6), cell(1234), cell(None), cell("a\\nb")
    ('0.1235', '12,346', '1234', '', 'a ⏎ b')
    """
    if isinstance(value, Verbatim):
        return re.sub(r"[^\n\t]+", lambda part: printable(part[0]), value)
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    shown = "" if value is None else printable(str(value)[: _LONGEST_CELL + 1].replace("\n", " ⏎ "))
    return shown if len(shown) <= _LONGEST_CELL else shown[:_LONGEST_CELL] + "…"


class Page(NamedTuple):
    title: str
    sections: Sequence[Section]
    lines: Sequence[str] = ()  # Shown below the title.
    actions: Sequence[tuple[str, str]] = ()  # Links below those.
    origins: Sequence[Origin] = ()
    minor_title: str = "More"  # Of the sections that are folded away.
    minor_lines: Sequence[str] = ()
    state: str = ""  # If given, the explorer renews the page when its run's state is another.

    @property
    def cautions(self) -> list[str]:
        return [line for line in self.lines if isinstance(line, Caution)]

    @property
    def groups(self) -> list[tuple[bool, list[Section]]]:
        """Stretches of sections, each with whether it is minor."""
        return [(minor, [*some]) for minor, some in groupby(self.sections, lambda each: each.minor)]


def on_one_scale(sections: Sequence[Section]) -> Sequence[Section]:
    """Give the maps of these sections one scale."""
    maps = [each.picture for each in sections if isinstance(each.picture, Maps)]
    shared = iter(share_scale(maps))
    for section in sections:
        if isinstance(section.picture, Maps):
            section.picture = next(shared)
    return sections


def describe_meta(meta: str | None) -> str:
    """
    >>> describe_meta('{"label": 1, "tags": ["é", "b"], "by": {"name": "Li"}, "old": null}')
    'label: 1 · tags: é, b · by: (name: Li)'
    """
    return " · ".join(f"{name}: {value}" for name, value in fields_of(meta).items())


def fields_of(meta: str | None) -> dict[str, str]:
    """A sentence's metadata, from JSON to plain words."""

    def plain(value: Any) -> str:
        if isinstance(value, dict):
            return f"({', '.join(f'{name}: {plain(each)}' for name, each in value.items())})"
        if isinstance(value, list):
            return ", ".join(map(plain, value))
        return value if isinstance(value, str) else json.dumps(value)

    given = json.loads(meta or "{}")
    return {name: plain(value) for name, value in given.items() if value is not None}


def render(template: str, package: str = __package__, /, **values: Any) -> Markup:
    """Fill in a template of that package, which may use those of this one. Values are escaped."""
    return Markup(_templates(package).get_template(template).render(values))


@cache
def _templates(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*map(jinja2.PackageLoader, [package, __package__])]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": cell, "plain": printable}
    environment.tests["verbatim"] = lambda value: isinstance(value, Verbatim)
    return environment
