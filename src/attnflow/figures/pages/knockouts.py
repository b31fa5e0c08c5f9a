"""What a run's knockouts found, over all its sentences or in one."""

from collections.abc import Iterator, Sequence

from attnflow.core.network.removal import CHOSEN_HEADS
from attnflow.db.read.explained import describe_score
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
    "The effect is the fall in {} after ablating the edges with most flow (route), the minimum "
    "cut, or each of the strongest heads or spans in turn. The control ablates as many edges, or "
    "another head or span, at random; a span's control may be of any length."
)


def knockout_sections(visit: Visit, sentence: int | None = None) -> Iterator[Section]:
    database, run = visit.database, visit.run
    if sentence is None:
        if kinds := [*stored_means(database, run)]:
            yield means_section(kinds, _score(visit))
        return
    found = fetch(
        database,
        "SELECT what, layer, head, span, n_edges, n_control_edges, effect, control FROM knockouts\n"
        f"WHERE run = {literal(run.name)} AND sentence = {sentence} AND n_edges > 0\n"
        "ORDER BY what, rank",
    )
    if found.rows:
        note = _MEANING.format(_score(visit))
        yield Section("knockouts", "Knockouts", note, found.columns, found.rows, sql=found.sql)


def _score(visit: Visit) -> str:
    if visit.run.settings.needs_task_head:
        return f"the explained score ({describe_score(visit.database, visit.run)})"
    return "the score of the model's own prediction"


def means_section(kinds: Sequence[KnockoutMeans], score: str = "the explained score") -> Section:
    rows, marks, notes = (
        [],
        [],
        [_MEANING.format(score), "The difference has a 95% interval over sentences."],
    )
    for kind in kinds:
        every = kind.to_list()
        listed = every if kind.what == CHOSEN_HEADS else every[: 1 + _LISTED_HEADS]
        for row in listed:
            name, interval = removed_in(row), row["difference_interval"]
            numbers = (row[each] for each in ("sentences", "n_edges", "n_control_edges", *MEASURES))
            rows.append([name, *numbers, *(interval or (None, None))])
            marks.append(Mark(name, row["difference"], interval))
        said = kind.notes
        if rarer := len(every) - len(listed):
            said.append(f"Not listed: {count(rarer, 'head')} that fewer sentences had at the top.")
        notes += [f"{kind.what.capitalize()}: {note}" for note in said]
    columns = ["removed", "sentences", "edges", "control_edges", *MEASURES, "low", "high"]
    picture = Dots(marks, "effect less control", colour=None)
    return Section(
        "knockouts", "Knockouts", " ".join(notes), columns, rows, picture=picture, folded=False
    )
