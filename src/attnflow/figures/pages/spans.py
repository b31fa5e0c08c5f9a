"""Which spans a run's texts draw on."""

from collections.abc import Iterator

from attnflow.db.read.one_sentence import locate_measure
from attnflow.db.read.query import fetch
from attnflow.db.runs import Scope
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import Visit, node_measures
from attnflow.figures.svg.elements import FLOW

_SENTENCES, _ROWS = 500, 30


def span_sections(visit: Visit) -> Iterator[Section]:
    run = visit.run
    if not (run.settings.spans and (measures := node_measures(run.settings))):
        return
    measure = visit.choice("span_measure", measures)
    view, value, which = locate_measure("span", measure)
    # The template and the answer have no text, and a user's own span may have their names.
    found = fetch(
        visit.database,
        f"SELECT name, field, item, count(DISTINCT sentence) AS texts, avg({value}) AS mean\n"
        f"FROM {view} WHERE run = {literal(run.name)} AND {which} AND sentence < {_SENTENCES}\n"
        f"GROUP BY name, field, item, text IS NULL ORDER BY mean DESC, name LIMIT {_ROWS}",
        Scope(run, range(_SENTENCES)),
    )
    note = (
        f"The mean {measures[measure]} of one span, by its name and its field of the --prompt: the "
        f"{_ROWS} largest, over all networks and the first {_SENTENCES} texts at most. There are "
        "no intervals; in brackets is the number of texts that have such a span."
    )
    controls = [Control("span_measure", "Measure", measure, measures)]
    lists = {field for _, field, item, *_ in found.rows if item}
    marks = [
        Mark(f"{f'{field} {item}' if field in lists else field or name} ({n:,})", mean)
        for name, field, item, n, mean in found.rows
    ]
    colour = None if measure == run.settings.signed_score else FLOW
    yield Section(
        "spans",
        "Spans",
        note,
        found.columns,
        found.rows,
        picture=Dots(marks, f"mean {measures[measure]}", True, colour) if marks else None,
        sql=found.sql,
        controls=controls,
        wide=False,
    )
