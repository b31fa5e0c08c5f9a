"""What a run's knockouts found, over all its sentences or in one."""

from collections.abc import Iterator, Sequence

from attnflow.core.network.removal import CHOSEN_HEADS
from attnflow.db.read.knocked_out import MEASURES, KnockoutMeans, removed_in, stored_means
from attnflow.db.read.query import fetch
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.pages.sections import Section
from attnflow.figures.pages.visit import Visit
from attnflow.helpers.text import count

_LISTED_HEADS = 10
_MEANING = (
    "The effect is the fall in the explained score after ablating the edges with most flow "
    "(route), the minimum cut, or each head or span in turn. The control ablates as much at random."
)


def knockout_sections(visit: Visit, sentence: int | None = None) -> Iterator[Section]:
    if sentence is None:
        if kinds := [*stored_means(visit.database, visit.run)]:
            yield means_section(kinds)
        return
    found = fetch(
        visit.database,
        "SELECT what, layer, head, span, n_edges, effect, control FROM knockouts\n"
        f"WHERE run = {literal(visit.run.name)} AND sentence = {sentence} AND n_edges > 0\n"
        "ORDER BY what, rank",
    )
    if found.rows:
        yield Section("knockouts", "Knockouts", _MEANING, found.columns, found.rows, sql=found.sql)


def means_section(kinds: Sequence[KnockoutMeans]) -> Section:
    rows, marks, notes = [], [], [_MEANING, "The difference has a 95% interval over sentences."]
    for kind in kinds:
        every = kind.to_list()
        listed = every if kind.what == CHOSEN_HEADS else every[: 1 + _LISTED_HEADS]
        for row in listed:
            name, interval = removed_in(row), row["difference_interval"]
            numbers = (row[each] for each in ("sentences", "n_edges", *MEASURES))
            rows.append([name, *numbers, *(interval or (None, None))])
            marks.append(Mark(name, row["difference"], interval))
        said = kind.notes
        if rarer := len(every) - len(listed):
            said.append(f"Not listed: {count(rarer, 'head')} that fewer sentences had at the top.")
        notes += [f"{kind.what.capitalize()}: {note}" for note in said]
    columns = ["removed", "sentences", "edges", *MEASURES, "low", "high"]
    picture = Dots(marks, "effect less control", colour=None)
    return Section(
        "knockouts", "Knockouts", " ".join(notes), columns, rows, picture=picture, folded=False
    )
