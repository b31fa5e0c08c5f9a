"""A run's images with their maps, and what its sinks amount to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from markupsafe import Markup

from attnflow.core.images.cells import NO_CELLS
from attnflow.db.images import read_cells, read_pictures
from attnflow.db.read.query import fetch
from attnflow.db.read.random_sample import Drawn
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.images.markup import Exhibit, gallery, thumbnails
from attnflow.figures.images.overlay import (
    PLAIN_KEY,
    SINK_KEY,
    UNSEEN_KEY,
    ImageMap,
    usual_method,
)
from attnflow.figures.pages.sections import Section
from attnflow.figures.pages.visit import Visit
from attnflow.figures.svg.elements import CUT
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

_IN_AN_OVERVIEW, _IN_A_REPORT, _SINK_SENTENCES = 12, 40, 200
_IN_A_TABLE = 96  # In pixels.


def image_sections(visit: Visit, drawn: Drawn) -> Iterator[Section]:
    if not visit.run.settings.images:
        return
    sample = drawn.first(_IN_A_REPORT if visit.saved else _IN_AN_OVERVIEW)
    section = gallery_section(
        visit, {n: visit.of_run("sentence", sentence=n) for n in sample.indices}
    )
    section.note += f" {drawn.describe(sample)}"
    yield section
    if visit.run.settings.of_patches:
        yield _sinks(visit, drawn)


def gallery_section(visit: Visit, addresses: Mapping[int, str]) -> Section:
    """Of these finished sentences, in their order."""
    database, run = visit.database, visit.run
    scope, method = Scope(run, [*addresses]), usual_method(run.settings)
    these = f"run = {literal(run.name)} AND sentence IN ({', '.join(map(str, addresses))})"
    scores = defaultdict(list)
    for index, name, _, score in fetch(
        database,
        f"SELECT sentence, method, cell, avg(score) FROM image_scores WHERE {these} "
        f"AND method IN ({literal(method)}, 'sink') GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
        scope,
    ).rows:
        scores[index, name].append(score)
    columns = "sentence, text, coalesce(answer, explained) AS explained, answer_truncated"
    found = fetch(database, f"SELECT {columns} FROM sentences WHERE {these} ORDER BY 1", scope)
    exhibits = []
    explained = {
        n: f"{said} [cut off]" if is_cut else said or "" for n, _, said, is_cut in found.rows
    }
    with database.read() as connection:
        for index, address in addresses.items():
            shown = ImageMap(
                read_pictures(connection, run.id, [index]),
                read_cells(connection, run.id, index),
                np.array(own, float) if (own := scores[index, method]) else None,
                run.settings.weighting.explains,
                np.flatnonzero(scores[index, "sink"]).tolist(),
            )
            names = [Path(each.path).name for each in shown.pictures if each.path]
            name = f"{index}: {', '.join(names)}" if names else str(index)
            exhibits.append(Exhibit(shown, name, explained[index], address))
    note, html = " ".join(_gallery_key(run, exhibits)), gallery(exhibits)
    return Section("images", "Images", note, found.columns, found.rows, html=html, folded=True)


def small_images(visit: Visit, sentences: Sequence[int]) -> dict[int, Markup]:
    """Each sentence's images with no map, for a row of a table."""
    with visit.database.read() as connection:
        found = {n: read_pictures(connection, visit.run.id, [n]) for n in sentences}
    return {n: thumbnails(ImageMap(own, NO_CELLS), _IN_A_TABLE) for n, own in found.items()}


def _gallery_key(run: RunSpec, exhibits: Sequence[Exhibit]) -> Iterator[str]:
    settings = run.settings
    maps = [each.shown for each in exhibits if each.shown.scores is not None]
    if not maps:
        return
    mean = ", as the mean of the chains" if run.heads[1:] and settings.of_patches else ""
    yield f"Shaded by {usual_method(settings)}{mean}, each on its own scale."
    if not settings.weighting.explains:
        yield PLAIN_KEY
    else:
        captioned = any(each.explained for each in exhibits)
        output = "what is written below the image" if captioned else "the output"
        yield f"Orange speaks for {output}{'' if settings.of_patches else ', and blue against'}."
    if any(shown.sinks for shown in maps):
        yield SINK_KEY
    if any(shown.is_cropped for shown in maps):
        yield UNSEEN_KEY


def _sinks(visit: Visit, drawn: Drawn) -> Section:
    run, sample = visit.run, drawn.first(_SINK_SENTENCES)
    found = fetch(
        visit.database,
        f"""SELECT avg(sink), sum(sink * cut) / count(DISTINCT head) FROM (
    SELECT sentence, head, max(CASE method WHEN 'sink' THEN score END) AS sink,
        max(CASE method WHEN 'cut-share' THEN score END) AS cut
    FROM image_scores WHERE run = {literal(run.name)} AND method IN ('sink', 'cut-share')
    AND sentence IN ({", ".join(map(str, sample.indices))}) GROUP BY sentence, head, cell
) cells GROUP BY sentence""",
        Scope(run, sample.indices),
    )
    names, values = ("the patches", "the minimum cut"), np.array(found.rows, float).T
    note = "A sink is a patch whose hidden state grows to over three times the median's length."
    images = count(sample.size, "image")
    if not values.any():
        return Section("sinks", "Sinks", note, empty=f"No patch is a sink in {images}.", wide=False)
    marks = [Mark(name, *Estimate.of(each)) for name, each in zip(names, values, strict=True)]
    note += (
        " If the minimum cut finds them, their share of the cut is far above their share of the "
        f"patches. Means over {images}."
    )
    return Section(
        "sinks",
        "Sinks",
        note,
        ["of", "share", "low", "high"],
        [[each.label, each.value, *(each.interval or (None, None))] for each in marks],
        picture=Dots(marks, "the sinks' share", True, CUT),
        wide=False,
    )
