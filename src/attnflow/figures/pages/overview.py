"""The list of runs, and one run's overview. The explorer serves it, and a report saves it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from attnflow.core.network.first_token import dropped_note
from attnflow.core.options.wording import model_name
from attnflow.db.provenance import read_provenance
from attnflow.db.read.circuits import read_circuits
from attnflow.db.read.query import fetch
from attnflow.db.read.random_sample import Drawn
from attnflow.db.read.sample import first_token_note
from attnflow.db.read.status import Status, read_state, read_status
from attnflow.db.runs import RunSpec, all_runs, read_run
from attnflow.db.schema.dialects import literal
from attnflow.db.summaries import rarest_allowed, read_sums
from attnflow.figures.circuit_notes import doubts_about
from attnflow.figures.pages.answers import answer_sections
from attnflow.figures.pages.causes import signed_heads
from attnflow.figures.pages.experiments import experiment_sections
from attnflow.figures.pages.explanations import explanation_sections
from attnflow.figures.pages.images import image_sections
from attnflow.figures.pages.means import mean_sections
from attnflow.figures.pages.sections import Caution, Origin, Page, Section, Table, Verbatim
from attnflow.figures.pages.spans import span_sections
from attnflow.figures.pages.visit import Visit
from attnflow.figures.terminal.status import how_to_explain, pace, truncation
from attnflow.helpers.checks import as_typed
from attnflow.helpers.text import count

_COUNTS = ("run", "model", "state", "total", "done", "failed", "truncated")
_ABOUT_FLOWS = ("layers", "layers-cut_share", "heads", "real-heads", "real-heads-flow_share")
_LISTED, _MOST_FORMS = 15, 3000
# A worker adds to the sums every 4,096 sentences. The page reads the sentences since then itself.
_MOST_UNSUMMED = 6000

Details = Callable[[RunSpec, Drawn], Iterable[Section]]


def runs_page(visit: Visit) -> Page:
    with visit.database.read() as connection:
        statuses = [read_status(connection, run.id) for run in reversed(all_runs(connection))]
    listed = _progress(visit, statuses)
    listed.title, listed.empty = "Newest first", "No runs yet. `attnflow run FILE` starts one."
    listed.live = True
    return Page("Runs", [listed])


def run_page(visit: Visit, details: Details = lambda run, drawn: ()) -> Page:
    """It begins with what the run was for, and folds the rest away. A report adds `details`."""
    run = visit.run
    with visit.database.read() as connection:
        state = read_state(connection, run.id)  # First, so that it is never newer than the page.
        status, summed = read_status(connection, run.id), read_run(connection, run.id).summed or 0
    progress = _progress(visit, [status], f"WHERE run = {literal(run.name)} ")
    page = Page(run.name, [progress], origins=[Origin.of(visit.database, run)], state=state)
    if run.refusal:
        return page._replace(lines=[run.refusal])
    lines = [*_introduction(visit, status), *map(Caution, _cautions(visit, status))]
    sections: list[Section] = []
    if status.done:
        drawn = Drawn(visit.database, run, status.total, status.done)
        means, n_summed = _means(visit, status, summed)
        lines += map(Caution, _about_the_sums(status, n_summed))
        sections = _answer_first(visit, status, drawn, [*means, *details(run, drawn)])
    sections.insert(len(sections) if status.state == "done" else 0, progress)
    return page._replace(
        sections=[*sections, *_failed_and_truncated(visit, status), _settings(visit)],
        lines=lines,
        minor_title="More: flows by layer, length and word, and other details",
        minor_lines=[*_about_the_flows(visit)],
    )


def _answer_first(
    visit: Visit, status: Status, drawn: Drawn, flows: list[Section]
) -> list[Section]:
    """Tested heads lead, then the answers or the words behind a prediction. Only a run with
    none of those is about its `flows`: then the bottleneck and the heads lead.
    """
    run = visit.run
    experiments, answers = experiment_sections(visit), [*answer_sections(visit, status.done)]
    of_heads = any(
        each.name == "circuits" or any("head" in row[0] for row in each.rows)
        for each in experiments[:1]
    )
    first = [*experiments, *answers] if of_heads else [*answers, *experiments]
    first += image_sections(visit, drawn)
    first += [] if run.settings.of_patches else explanation_sections(visit, drawn)
    first += [*span_sections(visit), *signed_heads(visit)]
    leading = ["words"] if run.network.word_scores and not run.settings.signed_score else []
    explains_a_prediction = run.settings.needs_task_head and bool(first or leading)
    if not explains_a_prediction:
        leading += _ABOUT_FLOWS
    by_name = {section.name: section for section in flows}
    if run.settings.of_patches:  # Its only word is the image.
        by_name = {name: each for name, each in by_name.items() if "word" not in name}
    first += [by_name.pop(name) for name in leading if name in by_name]
    rest = [replace(section, minor=True) for section in by_name.values()]
    return sorted([*first, *rest], key=lambda section: section.minor)


def _means(visit: Visit, status: Status, summed: int) -> tuple[list[Section], int]:
    """The sections that come from the running sums, and how many sentences they cover."""
    usual = min(5 + status.done // 500, 50) if status.done > 99 else 2
    least = visit.number("least", range(1, 2**31)) or usual
    least = max(least, rarest_allowed(visit.database, visit.run, _MOST_FORMS))
    exact = visit.saved or status.done - summed <= _MOST_UNSUMMED
    sums = read_sums(visit.database, visit.run, least, exact=exact)
    sections, n_summed = [*mean_sections(visit, sums, least)], int(sums["head", ""][1, 0])
    for section in sections:
        if n_summed < status.done:
            section.sql = None  # It would cover other sentences than the picture.
        elif section.sql and status.state != "done":
            section.sql += f"\n-- Shown here when {n_summed:,} sentences were done."
    return sections, n_summed


def _introduction(visit: Visit, status: Status) -> Iterator[str]:
    run = visit.run
    failed = f", and {status.failed:,} failed" * bool(status.failed)
    if status.done:
        lines = [f"{model_name(run.settings)}: {count(status.done, 'sentence')} done{failed}."]
        if status.done > 1:
            lines.append("Means have 95% intervals.")
        if not visit.saved:
            lines.append("Every mark leads to its sentences.")
        yield " ".join(lines)
    else:
        yield f"No sentence is finished yet{failed}."
    if not run.settings.weighting.explains:
        yield how_to_explain(visit.database.transact(read_provenance, run.id, write=False).task)


def _cautions(visit: Visit, status: Status) -> Iterator[str]:
    run = visit.run
    notes = status.caveat, dropped_note(run.settings), first_token_note(visit.database, run)
    yield from filter(None, [*notes, status.unfinished_search])
    if circuits := visit.database.transact(read_circuits, run.id, write=False):
        yield from doubts_about(circuits)
    if status.truncated:
        yield f"{truncation(status)}."


def _about_the_sums(status: Status, summed: int) -> Iterator[str]:
    if summed < status.done:
        yield (
            f"The means by layer, chain, length and word cover {count(summed, 'sentence')}. The "
            f"other {status.done - summed:,} are not summed yet, so no SQL is shown"
            + ("; `attnflow retry` does that." if status.state == "done" else ".")
        )
    if status.state != "done":
        yield (
            f"The run is {status.state}. Short sentences finish first, so these means are biased "
            "towards them until it is done."
        )


def _about_the_flows(visit: Visit) -> Iterator[str]:
    settings = visit.run.settings
    if settings.weighting.conserved:
        yield "Flows are of the network of positive relevance, in units of the explained score."
    if visit.run.network.kind.summed:
        yield f"The nodes are {settings.nodes}, so a flow is at least that between their tokens."
    if settings.spans and settings.scores:
        more = ", and an answer's in answer_span_scores" * settings.answers
        yield f"The spans' scores are in the view span_scores{more}."
    if settings.images:
        more = ", and an answer's in answer_image_scores" * settings.answers
        yield f"The cells' scores are in the view image_scores{more}."
    if visit.run.network.word_scores and not settings.of_patches:
        more = ", and an answer's in answer_scores and answer_word_scores" * settings.answers
        yield f"The run's scores are in the views token_scores and word_scores{more}."


def _progress(visit: Visit, statuses: Sequence[Status], where: str = "") -> Section:
    rows: list[list[Any]] = [[getattr(each, name) for name in _COUNTS] for each in statuses]
    going = [each.state in ("reading", "running") for each in statuses]
    for row, status, goes in zip(rows, statuses, going, strict=True):
        row += [". ".join([pace(status), *status.waiting_for]) if goes else None] * any(going)
    links = [
        {"run": visit.link("run", run=each.run), "total": visit.link("sentences", run=each.run)}
        | {
            state: visit.link("sentences", run=each.run, state=state)
            for state in _COUNTS[-3:]
            if getattr(each, state)
        }
        for each in statuses
    ]
    columns = [*_COUNTS, *["now"] * any(going)]
    sql = f"SELECT {', '.join(_COUNTS)} FROM runs {where}ORDER BY created_at DESC"
    return Section("progress", "Progress", "", columns, rows, links, sql=sql, live=any(going))


def _failed_and_truncated(visit: Visit, status: Status) -> Iterator[Section]:
    for name, state, columns, condition in (
        ("failures", "failed", "error, ", "state = 'failed'"),
        ("truncated", "truncated", "n_unread_tokens, ", "truncated"),
    ):
        if total := getattr(status, state):
            every = (
                f"SELECT sentence, source, line, {columns}substr(text, 1, 400) AS text_start\n"
                f"FROM sentences WHERE run = {literal(status.run)} AND {condition}\n"
                "ORDER BY sentence"
            )
            found = fetch(visit.database, f"{every} LIMIT {min(total, _LISTED)}")
            note = f"{total:,} {state}" + f"; these are the first {_LISTED}" * (total > _LISTED)
            title = f"{state.capitalize()} sentences"
            section = Section(name, title, f"{note}.", found.columns, found.rows, sql=found.sql)
            section.actions = [(f"All {total:,}", visit.of_run("sentences", state=state))]
            section.everything = partial(_whole_table, visit, every)
            yield section


def _whole_table(visit: Visit, statement: str) -> AbstractContextManager[Table]:
    columns, rows, _ = fetch(visit.database, statement)
    return nullcontext((columns, rows))


def _settings(visit: Visit) -> Section:
    rows = [
        [name, Verbatim(as_typed(value))]
        for name, value in visit.run.settings.to_dict().items()
        if value not in (None, ())
    ]
    made = visit.database.transact(read_provenance, visit.run.id, write=False)
    rows += [[name, Verbatim(fact)] for name, fact in made.facts()]
    sql = f"SELECT settings, provenance FROM runs WHERE run = {literal(visit.run.name)}"
    return Section("settings", "Settings and provenance", "", ["option", "value"], rows, sql=sql)
