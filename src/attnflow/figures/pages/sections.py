"""A page is a list of sections: tables, each with any picture and the code that gives it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from attnflow.figures.charts.chart import Chart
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

    @property
    def has_no_choice(self) -> bool:
        return self.choices is not None and len(self.choices) < 2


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
    folded: bool = True  # With a picture, the table is hidden until it is opened.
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

    def table(self) -> AbstractContextManager[Table]:
        return self.everything() if self.everything else nullcontext((self.columns, self.rows))

    def svg(self) -> Markup:
        if isinstance(self.picture, Chart):
            from attnflow.figures.charts.recent import recent_svg

            return recent_svg(self.picture)
        cells = [self.columns, *([*map(cell, row)] for row in self.rows)]
        return self.picture or lettering.table(cells, self.title)


def cell(value: Any) -> str:
    """
    >>> cell(0.123456), cell(12345.6), cell(1234), cell(None), cell("a\\nb")
    ('0.1235', '12,346', '1234', '', 'a ⏎ b')
    """
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    shown = "" if value is None else printable(str(value)[: _LONGEST_CELL + 1].replace("\n", " ⏎ "))
    return shown if len(shown) <= _LONGEST_CELL else shown[:_LONGEST_CELL] + "…"


class Page(NamedTuple):
    title: str
    sections: Sequence[Section]
    lines: Sequence[str] = ()  # Shown below the title.
    actions: Sequence[tuple[str, str]] = ()  # Links below those.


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
    return environment
