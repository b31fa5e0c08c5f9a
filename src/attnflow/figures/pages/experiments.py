"""A run's circuits, patches and knockouts together, which lead a page and `show --run`."""

import io

from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.figures.pages.causes import patch_sections
from attnflow.figures.pages.circuits import circuit_sections
from attnflow.figures.pages.knockouts import knockout_sections
from attnflow.figures.pages.sections import Section, cell
from attnflow.figures.pages.visit import SavedVisit, Visit
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.text import printable


def experiment_sections(visit: Visit, sentence: int | None = None) -> list[Section]:
    """Of a run's sentences on average, or of one."""
    kinds = circuit_sections, patch_sections, knockout_sections
    return [section for sections in kinds for section in sections(visit, sentence)]


def as_text(database: Database, run: RunSpec, sentence: int) -> str:
    out = io.StringIO()
    for section in experiment_sections(SavedVisit(database, run), sentence):
        if section.name in ("circuits", "patches", "knockouts") and section.rows:
            named = zip(section.columns, zip(*section.rows, strict=True), strict=True)
            filled = {name: each for name, each in named if {*each} != {None} and name != "n"}
            print(printable(f"{section.title}. {section.note}"), file=out)
            rows = ([*map(cell, row)] for row in zip(*filled.values(), strict=True))
            write_table(out, [*filled], rows)
            print(file=out)
    return out.getvalue()
