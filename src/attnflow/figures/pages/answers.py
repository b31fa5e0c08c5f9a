"""A run's answers, each with its question and the sources that it draws on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import inf
from typing import Any

from markupsafe import Markup

from attnflow.core.options.wording import head_name
from attnflow.db.read.answers import Answered, Cited, first_finished, has_citations, read_answers
from attnflow.db.read.query import fetch
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.bars import Bars
from attnflow.figures.charts.chart import Mark
from attnflow.figures.citations import EFFECT, NO_CHECK, RULE, quoted
from attnflow.figures.pages.images import small_images
from attnflow.figures.pages.sections import Section, Table, Verbatim
from attnflow.figures.pages.visit import Visit
from attnflow.helpers.text import count

_IN_AN_OVERVIEW, _IN_A_REPORT, _AT_ONCE = 10, 2000, 500
_WITH_IMAGES = 200  # Each takes some kilobytes, and has to be decoded.
_EFFECTS = (-inf, 0, 1, 2, 5, 10, 20, inf)  # The edges of a histogram's bins.


def answer_sections(visit: Visit, done: int) -> Iterator[Section]:
    database, run = visit.database, visit.run
    if not run.settings.answers:
        return

    def every_index() -> Iterator[Sequence[int]]:
        last = -1
        while some := first_finished(database, run, _AT_ONCE, last):
            yield some
            last = some[-1]

    indices = first_finished(database, run, _IN_A_REPORT if visit.saved else _IN_AN_OVERVIEW)
    links = {index: visit.of_run("sentence", sentence=index) for index in indices}
    section = answers_section(visit, links, every_index)
    if len(indices) < done:
        section.note = f"The first {len(indices):,} of {done:,}; the CSV has all. {section.note}"
    section.actions = [("Filter and sort all answers", visit.of_run("sentences"))]
    yield section
    if run.settings.spans:
        yield from _context_effects(visit)


def answers_section(
    visit: Visit,
    links: dict[int, str],
    every_index: Callable[[], Iterable[Sequence[int]]],
    only: str | None = None,
) -> Section:
    """It shows the sentences in `links`. Its download has those of `every_index`. `only` is as
    for `read_answers`.
    """
    database, run = visit.database, visit.run
    answers = read_answers(database, run, [*links], only)
    columns, notes = ["sentence", "question", "answer", "probability"], []
    if run.settings.spans:
        columns.append("context_effect")
        notes += [f"Each {'matching ' * bool(only)}sentence of an answer has a row.", EFFECT]
    if has_citations(run):
        columns.append("draws_on")
        notes += [RULE, NO_CHECK]
        if run.heads[1:]:
            notes.append(f"The sources are those of {head_name(run.settings, run.heads[0])}.")
    if any(each.probability is None for each in answers):
        notes.append("An earlier attnflow made this run, and did not store the probabilities.")
    images = []
    if run.settings.images:
        small = small_images(visit, [*links][:_WITH_IMAGES])
        images = [small.get(each.sentence, Markup()) for each in answers]
        if len(links) > _WITH_IMAGES:
            notes.append(f"The first {_WITH_IMAGES} answers have their images.")

    @contextmanager
    def everything() -> Iterator[Table]:
        every = (each for some in every_index() for each in read_answers(database, run, some, only))
        names = [*Answered._fields[:-1], *Cited._fields]
        yield names, (row for each in every for row in _for_each_source(each))

    def address(answered: Answered) -> str:
        page = links[answered.sentence]
        return page and page + f"&answer_span={answered.answer_span}" * bool(answered.answer_span)

    return Section(
        "answers",
        "Answers",
        " ".join(notes),
        columns,
        [_row(each)[: len(columns)] for each in answers],
        [{"answer": address(each)} for each in answers],
        images=images,
        python=f"attnflow.load({run.name!r}, db={database.label!r})"
        ".report('answers.csv', section='answers')",
        everything=everything,
        sortable=visit.saved,
    )


def _row(answered: Answered) -> list[Any]:
    sentence, question, _, answer, probability, effect, sources = answered
    cited = "\n".join(f"{each.share:.0%} {_place(each)} {quoted(each.text)}" for each in sources)
    return [sentence, question, answer, probability, effect, Verbatim(cited)]


def _place(source: Cited) -> str:
    """A field named image is left out, since `[image 0]` would read as another image's name."""
    if source.field and source.field != "image":
        return f"[{source.field} {source.item}]"
    return f"[{source.span}]"


def _for_each_source(answered: Answered) -> Iterator[list[Any]]:
    sources: Sequence[Sequence[Any]] = answered.sources or [[None] * len(Cited._fields)]
    for source in sources:
        yield [*answered[:-1], *source]


def _context_effects(visit: Visit) -> Iterator[Section]:
    bins = [*pairwise(_EFFECTS)]
    cases = " ".join(
        f"WHEN context_effect <= {high} THEN {n}" for n, (_, high) in enumerate(bins[:-1])
    )
    found = fetch(
        visit.database,
        f"SELECT CASE {cases}\n    ELSE {len(bins) - 1} END AS bin, count(*) AS n\n"
        "FROM answer_spans JOIN sentences USING (run, sentence)\n"
        f"WHERE run = {literal(visit.run.name)} AND state = 'done' AND context_effect IS NOT NULL\n"
        "GROUP BY 1 ORDER BY 1",
    )
    if not (counts := dict(found.rows)):
        return
    rows, marks, total = [], [], sum(counts.values())
    for n, (low, high) in enumerate(bins):
        name = f"{high} or less" if not n else f"over {low}" if high == inf else f"{low} to {high}"
        ends = {"effect_over": low, "effect_at_most": high}
        to = visit.of_run("sentences", **{k: end for k, end in ends.items() if abs(end) < inf})
        share = counts.get(n, 0) / total
        rows.append([name, counts.get(n, 0), share])
        marks.append(Mark(name, share, None, to))
    yield Section(
        "context-effects",
        "Context effects",
        f"Of all {count(total, 'sentence')} in the answers, in nats.",
        ["context_effect", "n", "share"],
        rows,
        [{"context_effect": mark.address or ""} for mark in marks],
        picture=Bars(marks, "share of the answers' sentences", "context effect"),
        sql=found.sql,
        wide=False,
    )
