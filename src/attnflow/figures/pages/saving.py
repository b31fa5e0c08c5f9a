"""Saving a page as HTML, or one of its sections as a figure or as CSV."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TextIO

from attnflow.errors import SettingsError
from attnflow.figures.charts.chart import Chart
from attnflow.figures.charts.maps import Maps
from attnflow.figures.pages.sections import Origin, Page, Section, render
from attnflow.figures.plots.design import inches
from attnflow.figures.terminal.tables import write_csv
from attnflow.helpers.atomic import PICTURE_FORMS, Place, form_of

log = logging.getLogger(__name__)

_PAGE_FORMS = ("html", "htm")

Size = str | tuple[float, float] | None


@dataclass(frozen=True)
class Saving:
    """What to save of a page, checked before any work."""

    form: str
    section: str | None
    size: tuple[float, float] | None

    @classmethod
    def checked(cls, path: Place, section: str | None, size: Size) -> Self:
        form = form_of(path, (*_PAGE_FORMS, *PICTURE_FORMS, "csv"))
        if size is not None and form not in PICTURE_FORMS:
            raise SettingsError("--size is for a --section that is saved as .pdf, .svg or .png.")
        return cls(form, section, None if size is None else inches("size", size))

    def write(self, page: Page, path: Path) -> None:
        if self.section is not None or self.form not in _PAGE_FORMS:
            page = page._replace(sections=[replace(self._find(page), minor=False)])
            for caution in page.cautions:
                log.warning("%s", caution)
        if self.form in _PAGE_FORMS:
            scripted = any(each.sortable or each.html for each in page.sections)
            path.write_text(render("saved.html", page=page, scripted=scripted), encoding="utf-8")
        elif self.form == "csv":
            # Without a byte order mark, Excel reads a CSV as Windows-1252.
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                write_table(file, page, page.sections[0])
        else:
            from attnflow.figures.plots.for_paper import saved_chart

            (section,) = page.sections
            assert isinstance(section.picture, Chart)
            chart, caption = section.picture, "\n".join(facts_of(page, section))
            if isinstance(chart, Maps):  # Alone, it need not share its neighbours' scale.
                chart = replace(chart, reach=0)
            path.write_bytes(saved_chart(chart, self.form, self.size, caption))

    def _find(self, page: Page) -> Section:
        """A name may leave out its ending, as `layers` does for the first of `layers-…`."""
        typed = _spelt(str(self.section))
        alike = [each for each in page.sections if _spelt(each.name) == typed]
        alike += [each for each in page.sections if _spelt(each.name).startswith(f"{typed}-")]
        fitting = [each.name for each in page.sections if self._fits(each)]
        choose = f"As .{self.form}, the sections are: {', '.join(fitting) or 'none'}."
        if self.section is None:
            raise SettingsError(f"A .{self.form} file holds one --section; name it. {choose}")
        if not alike:
            raise SettingsError(f"There is no section {self.section!r}. {choose}")
        if not self._fits(found := alike[0]):
            why = "is a table, so save it as .csv" if found.rows else "has no numbers here"
            raise SettingsError(f"The section {found.name} {why}. {choose}")
        return found

    def _fits(self, section: Section) -> bool:
        if self.form in PICTURE_FORMS:
            return isinstance(section.picture, Chart)
        return self.form in _PAGE_FORMS or bool(section.rows)


def write_table(file: TextIO, page: Page, section: Section, address: str = "") -> None:
    """Every row of a section. Further columns give its runs, what was chosen and any cautions."""
    about: dict[str, object] = {}
    for origin in _origins(page, section):
        ending = f"_{origin.side}" * bool(origin.side)
        about |= {f"run{ending}": origin.run, f"sentence{ending}": origin.sentence}
    about |= {"choices": section.choices, "cautions": " ".join(page.cautions), "page": address}
    with section.table() as (columns, rows):
        about = {k: v for k, v in about.items() if v not in (None, "") and k not in columns}
        write_csv(file, [*columns, *about], ([*row, *about.values()] for row in rows))


def facts_of(page: Page, section: Section) -> list[str]:
    """A caption: what a section shows, and how its runs were made."""
    facts = [f"{page.title}: {section.title}. {section.choices}".rstrip(), section.note]
    facts += page.cautions
    for origin in _origins(page, section):
        sentence = "" if origin.sentence is None else f", sentence {origin.sentence}"
        facts += [f"Run {origin.side.upper()}".rstrip() + f": {origin.run}{sentence}"]
        facts += origin.facts
    return [*filter(None, facts)]


def for_notebook(page: Page) -> str:
    return str(render("notebook.html", page=page))


def _origins(page: Page, section: Section) -> Sequence[Origin]:
    return section.origins or page.origins


def _spelt(name: str) -> str:
    return name.strip().lower().replace("_", "-")
