"""The list of runs, and one run's heads, layers, real heads and words."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnflow.comparison.findings import MIXED_LABELS
from attnflow.core.arrays import Floats
from attnflow.db.read.equivalents import means_sql, words_sql
from attnflow.db.read.sample import first_token_note
from attnflow.db.read.status import Status, read_status
from attnflow.db.runs import all_runs
from attnflow.db.schema.dialects import literal
from attnflow.db.summaries import Sums, moments, rarest_allowed, read_partial_sums
from attnflow.explorer.visit import Page, Visit, address, head_choices, word_measures
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.real_heads import how_to_read
from attnflow.figures.svg.charts import Mark, dots, maps
from attnflow.figures.terminal.status import pace
from attnflow.helpers.checks import as_typed
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

_COUNTS = ("run", "model", "state", "total", "done", "failed", "truncated")
_NO_INTERVAL = (None, None)
_WORDS, _MOST_FORMS = 25, 3000


def runs_page(visit: Visit) -> Page:
    with visit.database.read() as connection:
        statuses = [read_status(connection, run.id) for run in reversed(all_runs(connection))]
    listed = _progress(statuses)
    listed.title, listed.empty = "Newest first", "No runs yet. `attnflow run FILE` starts one."
    listed.live = True
    return Page("Runs", [listed])


def run_page(visit: Visit) -> Page:
    run = visit.run
    with visit.database.read() as connection:
        status = read_status(connection, run.id)
    progress = _progress([status], f"WHERE run = {literal(run.name)} ")
    if run.refusal:
        return Page(run.name, [progress], [run.refusal])
    sections, lines = (
        [progress],
        [*filter(None, [status.caveat, first_token_note(visit.database, run)])],
    )
    if status.done:
        least = visit.number("least", range(1, 2**31)) or (
            min(5 + status.done // 500, 50) if status.done > 99 else 2
        )
        least = max(least, rarest_allowed(visit.database, run, _MOST_FORMS))
        sums = read_partial_sums(visit.database, run, least)
        summed = int(sums["head", ""][1, 0])
        lines.append(f"Means over {count(summed, 'sentence')}, with 95% intervals.")
        if summed < status.done:
            lines[-1] += f" The other {status.done - summed:,} are not summed yet"
            lines[-1] += "; `attnflow retry` does that." if status.state == "done" else "."
        lines[-1] += " Every mark leads to its sentences."
        sections += [_heads(visit, sums), _layers(visit, sums), *_real_heads(visit, sums)]
        sections += _words(visit, sums, least)
    else:
        lines.append("No sentence is finished yet.")
    if status.failures:
        sections.append(_failures(visit, status))
    return Page(run.name, [*sections, _settings(visit)], lines)


def _progress(statuses: Sequence[Status], where: str = "") -> Section:
    rows: list[list[Any]] = [[getattr(each, name) for name in _COUNTS] for each in statuses]
    going = [each.state in ("reading", "running") for each in statuses]
    for row, status, goes in zip(rows, statuses, going, strict=True):
        row += [". ".join([pace(status), *status.waiting_for]) if goes else None] * any(going)
    links = [
        {"run": address("run", run=each.run), "total": address("sentences", run=each.run)}
        | {
            state: address("sentences", run=each.run, state=state)
            for state in _COUNTS[-3:]
            if getattr(each, state)
        }
        for each in statuses
    ]
    columns = [*_COUNTS, *["now"] * any(going)]
    sql = f"SELECT {', '.join(_COUNTS)} FROM runs {where}ORDER BY created_at DESC"
    return Section("progress", "Progress", "", columns, rows, links, sql=sql, live=any(going))


def _estimates(kind: str, series: Floats, measure: str) -> list[list[Any]]:
    """For each group: its number, count, mean, and the interval's ends."""
    rows: list[list[Any]] = []
    for group, sums in zip(series[0], moments(kind, series)[measure].T, strict=True):
        mean, interval = Estimate.of_sums(*sums)
        rows.append([int(group), int(sums[0]), mean, *(interval or _NO_INTERVAL)])
    return rows


def _dotted(section: Section, labels: Sequence[str], addresses: Sequence[str]) -> Section:
    marks = [
        Mark(label, row[2], None if row[3] is None else row[3:], to)
        for label, row, to in zip(labels, section.rows, addresses, strict=True)
    ]
    section.picture = dots(marks, section.columns[2].replace("_", " ")) if marks else None
    section.links = [{section.columns[0]: to} for to in addresses]
    return section


def _heads(visit: Visit, sums: Sums) -> Section:
    settings, rows = visit.run.settings, _estimates("head", sums["head", ""], "flow_per_token")
    note = "A head's maximum flow, divided by the sentence's tokens."
    if settings.target != "all" and not settings.weighting.explains:
        note += " To one target it is always 1, so this tells only the lengths."
    columns = ["head", "n", "flow_per_token", "low", "high"]
    sql = means_sql(visit.run.name, "heads", "flow_per_token")
    return _dotted(
        Section("heads", "Heads", note, columns, rows, sql=sql, wide=False),
        ["head " * (head >= 0) + settings.head_label(head) for head in visit.run.heads],
        [visit.of_run("sentences", head=head, sort="flow_per_token") for head in visit.run.heads],
    )


def _layers(visit: Visit, sums: Sums) -> Section:
    names = ("cut_share", "flow_entropy", "attention_entropy")
    measure = visit.choice("layers", names)
    rows = _estimates("layer", sums["layer", ""], measure)
    section = Section(
        "layers",
        "Layers",
        "The mean over heads. A layer leads to the sentences whose bottleneck it is.",
        ["layer", "n", measure, "low", "high"],
        rows,
        sql=means_sql(visit.run.name, "layers", measure),
        controls=[Control("layers", "Measure", measure, {n: n.replace("_", " ") for n in names})],
        wide=False,
    )
    addresses = [visit.of_run("sentences", bottleneck=row[0]) for row in rows]
    return _dotted(section, [f"layer {row[0]}" for row in rows], addresses)


def _real_heads(visit: Visit, sums: Sums) -> Iterator[Section]:
    run = visit.run
    if not run.settings.joint:
        return
    names = {"flow_share": "share of its layer's flow", "cut_share": "share of the cut"}
    measure = visit.choice("real_heads", names)
    found = _estimates("real head", sums["real head", ""], measure)
    rows = [[*divmod(number, run.n_heads), *rest] for number, *rest in found]
    links = [
        {"head": visit.of_run("sentences", real_head=f"{layer},{head}", sort="real_head_share")}
        for layer, head, *_ in rows
    ]

    def describe(head: int, layer: int) -> tuple[str, str]:
        *_, low, high = rows[number := layer * run.n_heads + head]
        interval = "" if low is None else f" ({low:.4g} to {high:.4g})"
        return f"Layer {layer}, head {head}{interval}", links[number]["head"]

    grid = np.array([row[3] for row in rows], float).reshape(run.n_layers, -1).T
    labels = [f"head {n}" for n in range(run.n_heads)], [*map(str, range(run.n_layers))]
    yield Section(
        "real-heads",
        "Real heads",
        f"Layers run across. {how_to_read(run.settings)}",
        ["layer", "head", "n", measure, "low", "high"],
        rows,
        links,
        picture=maps({names[measure]: grid}, *labels, describe),
        sql=means_sql(run.name, "real_heads", measure),
        controls=[Control("real_heads", "Measure", measure, names)],
    )


def _words(visit: Visit, sums: Sums, least: int) -> Iterator[Section]:
    run = visit.run
    if not (measures := word_measures(run)):
        yield Section("words", "Words", empty="This run kept no flows of words (--store heads).")
        return
    measure, orders = visit.choice("measure", measures), {"desc": "largest", "asc": "smallest"}
    head, order = visit.number("head", run.heads), visit.choice("order", orders)
    head, descending = run.heads[0] if head is None else head, order == "desc"
    column = run.heads.index(head)
    found = {
        word: moments(kind, series)[measure][:, column]
        for (kind, word), series in sums.items()
        if kind == "word"
    }
    means = {word: total / known for word, (known, total, _) in found.items() if known}
    rows = [
        [word, *_estimates("word", sums["word", word], measure)[column][1:]]
        for word in sorted(means, key=means.__getitem__, reverse=descending)[:_WORDS]
    ]
    note = "The mean over a word's occurrences, which the interval takes for independent."
    if run.settings.weighting.explains and not run.settings.answers:
        note += f" It is for {label}." if (label := run.settings.label) else f" {MIXED_LABELS}"
    section = Section(
        "words",
        "Words",
        note,
        ["word", "n", measure, "low", "high"],
        rows,
        empty=f"No word occurs {least:,} times or more.",
        sql=words_sql(run.name, head, measure, least, descending, _WORDS),
        controls=[
            Control("measure", "Measure", measure, measures),
            Control("head", "Head", head, head_choices(run)),
            Control("order", "First", order, orders),
            Control("least", "Least occurrences", least, kind="number"),
        ],
    )
    addresses = [visit.of_run("sentences", word=row[0], head=head) for row in rows]
    yield _dotted(section, [row[0] for row in rows], addresses)


def _failures(visit: Visit, status: Status) -> Section:
    columns = ["sentence", "source", "line", "error"]
    return Section(
        "failures",
        "The first failures",
        columns=columns,
        rows=[[getattr(each, name) for name in columns] for each in status.failures],
        sql=f"SELECT {', '.join(columns)} FROM sentences WHERE run = {literal(status.run)} "
        f"AND state = 'failed' ORDER BY sentence LIMIT {len(status.failures)}",
        actions=[(f"All {status.failed:,}", visit.of_run("sentences", state="failed"))],
    )


def _settings(visit: Visit) -> Section:
    rows = [
        [name, as_typed(value)]
        for name, value in visit.run.settings.to_dict().items()
        if value not in (None, ())
    ]
    sql = f"SELECT settings FROM runs WHERE run = {literal(visit.run.name)}"
    return Section("settings", "Settings", "", ["option", "value"], rows, sql=sql)
