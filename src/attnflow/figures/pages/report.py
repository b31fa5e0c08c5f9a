"""A run's report: the explorer's overview as one offline file, plus what is too slow to serve."""

from collections.abc import Iterator
from typing import Any

from attnflow.core.options.wording import capacity_name
from attnflow.db.database import Database
from attnflow.db.read.random_sample import Drawn, Sample
from attnflow.db.runs import RunSpec
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Curves
from attnflow.figures.pages.overview import run_page
from attnflow.figures.pages.sections import Page, Section, render
from attnflow.figures.pages.visit import SavedVisit, head_choices
from attnflow.figures.real_heads import network_kind
from attnflow.figures.svg.elements import ATTENTION, FLOW
from attnflow.helpers.text import count
from attnflow.version import VERSION

_EXAMPLE_SENTENCES, _EXAMPLE_NODES = 40, 300_000


def report_page(database: Database, run: RunSpec) -> Page:
    page = run_page(SavedVisit(database, run), _details)
    lines = [*page.lines, f"Written by attnflow {VERSION}."]
    return page._replace(title=f"{page.title}: attention flows", lines=lines)


def _details(run: RunSpec, drawn: Drawn) -> Iterator[Section]:
    if run.network.keeps_token_flows and not run.settings.of_patches:
        yield from _punctuation(run, sample := drawn.sample(), drawn.describe(sample))
        yield _examples(run, drawn.first(_EXAMPLE_SENTENCES, _EXAMPLE_NODES))


def _punctuation(run: RunSpec, sample: Sample, source: str) -> Iterator[Section]:
    rows, names = sample.punctuation(), ["flow", capacity_name(run.settings)]
    series = {name: {row[0]: Mark("", row[n]) for row in rows} for n, name in enumerate(names, 1)}
    note = f"The share of a layer that punctuation takes as keys, without intervals. {source}"
    picture, columns = Curves(series, "layer", "mean share"), ["layer", *names]
    if rows:
        yield Section(
            "punctuation", "Punctuation", note, columns, rows, picture=picture, wide=False
        )


def _examples(run: RunSpec, sample: Sample) -> Section:
    nodes, sentences = sample.nodes(), []
    for row in sample.sentences():
        tokens, *shares = zip(*nodes[row.sentence], strict=True)
        flow, attention = ([x and round(x, 4) for x in each] for each in shares)
        text = "(truncated) " * row.truncated + row.text[:80]
        shown = {"sentence": row.sentence, "text": text, "tokens": tokens[: row.n_tokens]}
        sentences.append(shown | {"flow": flow, "attention": attention})
    data: dict[str, Any] = {
        "heads": [*head_choices(run).values()],
        "levels": run.network.n_stored_levels,
    }
    data["colours"] = {"attention": ATTENTION, "flow": FLOW}
    about = {
        "capacity": capacity_name(run.settings),
        "network": network_kind(run.settings).capitalize(),
    }
    html = render("examples.html", data=data | {"sentences": sentences}, **about)
    note = (
        f"{count(sample.size, 'sentence')} at random. A darker token has a larger share of the "
        "level; point at it for the number."
    )
    if not sentences:
        return Section(
            "examples",
            "Attention and flow in some sentences",
            empty="The sentences are too long to show here.",
        )
    return Section("examples", "Attention and flow in some sentences", note, html=html)
