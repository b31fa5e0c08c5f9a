"""A run's means by chain, length, layer, real head and word, from its running sums."""

from collections.abc import Iterator, Sequence
from typing import Any

from attnflow.comparison.findings import MIXED_LABELS
from attnflow.core.arrays import Floats
from attnflow.core.options.scores import SCORES
from attnflow.core.options.wording import capacity_name, head_name
from attnflow.db.read.equivalents import means_sql, ratios_sql, words_sql
from attnflow.db.read.search import REAL_HEAD_SORTS
from attnflow.db.schema.sums import MEASURES
from attnflow.db.summaries import Sums
from attnflow.db.tally import moments
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Curves, Dots
from attnflow.figures.charts.maps import real_head_map
from attnflow.figures.pages.sections import Control, Section, on_one_scale
from attnflow.figures.pages.visit import Visit, head_control, word_measures
from attnflow.figures.real_heads import head_title, heads_heading, how_to_read, network_kind
from attnflow.figures.svg.elements import CUT, FLOW
from attnflow.helpers.intervals import Estimate

_NO_INTERVAL = (None, None)
_WORDS, _LISTED = 25, 15
# A layer's measures, each with a title and a note. "{}" is the capacities' name, such as attention.
_OF_LAYERS = {
    "cut_share": ("share of the cut", "The minimum cut is the set of edges that limits the flow."),
    "flow_entropy": ("entropy", "Of the edges, in nats. Lower entropy is more concentrated."),
    "entropy_fall": ("fall in entropy", "The entropy of {} minus that of the flow, in nats."),
    "concentrated": ("concentration", "The share of networks whose flow has less entropy than {}."),
    "flow_special": ("special tokens", "The share of a layer that special tokens take as keys."),
}
_ATTENTION_BESIDE = {"flow_entropy": "attention_entropy", "flow_special": "attention_special"}


def mean_sections(visit: Visit, sums: Sums, least: int) -> Iterator[Section]:
    """`least` is the fewest occurrences that a word needs."""
    yield from _layers(visit, sums)
    yield _heads(visit, sums)
    yield from on_one_scale([*_real_heads(visit, sums)])
    yield _lengths(visit, sums)
    yield from _words(visit, sums, least)
    yield from _gains_and_losses(visit, sums, least)


def _estimates(kind: str, series: Floats, measure: str) -> list[list[Any]]:
    """A row for each head or layer: its number, count, mean, and the ends of the interval."""
    rows: list[list[Any]] = []
    for group, sums in zip(series[0], moments(kind, series)[measure].T, strict=True):
        mean, interval = Estimate.of_sums(*sums)
        rows.append([int(group), int(sums[0]), mean, *(interval or _NO_INTERVAL)])
    return rows


def _mark(row: Sequence[Any], address: str, label: str = "") -> Mark:
    return Mark(label, row[2], None if row[3] is None else row[3:5], address)


def _colour(measure: str) -> str:
    return CUT if measure == "cut_share" else FLOW


def _with_dots(section: Section, labels: Sequence[str], addresses: Sequence[str]) -> Section:
    marks = [*map(_mark, section.rows, addresses, labels)]
    measure = section.columns[2]
    colour = None if measure in SCORES and SCORES[measure].signed else FLOW
    section.picture = Dots(marks, measure.replace("_", " "), colour=colour) if marks else None
    section.links = [{section.columns[0]: to} for to in addresses]
    return section


def _heads(visit: Visit, sums: Sums) -> Section:
    settings, rows = visit.run.settings, _estimates("head", sums["head", ""], "flow_per_token")
    title, about_chains = heads_heading(settings)
    note = f"The maximum flow, divided by the sentence's tokens. {about_chains}".strip()
    if settings.target != "all" and not settings.weighting.explains:
        note += " To one target, plain attention always has a maximum flow of 1, so this shows only"
        note += " the sentences' lengths, and the cut says little."
    columns = [network_kind(settings), "n", "flow_per_token", "low", "high"]
    sql = means_sql(visit.run.name, "heads", "flow_per_token")
    return _with_dots(
        Section("heads", title, note, columns, rows, sql=sql, wide=False),
        [head_title(settings, head) for head in visit.run.heads],
        [visit.of_run("sentences", head=head, sort="flow_per_token") for head in visit.run.heads],
    )


def _lengths(visit: Visit, sums: Sums) -> Section:
    rows, marks, shorter = [], {}, 0
    for length in sorted(int(name) for kind, name in sums if kind == "length"):
        row = [length, *_estimates("length", sums["length", str(length)], "flow_per_token")[0][1:]]
        to = visit.of_run("sentences", state="done", sort="n_tokens", order="asc", start=shorter)
        rows.append(row)
        marks[length], shorter = _mark(row, to), shorter + row[1]
    return Section(
        "lengths",
        "Sentence lengths",
        "The mean over chains. " * visit.run.settings.chained
        + "A length with one sentence is least certain, and has no interval.",
        ["n_tokens", "n", "flow_per_token", "low", "high"],
        rows,
        [{"n_tokens": mark.address or ""} for mark in marks.values()],
        picture=Curves({"flow per token": marks}, "tokens", "flow per token"),
        sql=means_sql(visit.run.name, "lengths", "flow_per_token"),
        wide=False,
    )


def _layers(visit: Visit, sums: Sums) -> Iterator[Section]:
    """A measure of the flow is drawn together with the same measure of the attention, if any."""
    run, capacity = visit.run, capacity_name(visit.run.settings)
    choices = {name: name.replace("_", " ") for name in MEASURES["layer"]}
    addresses = [visit.of_run("sentences", bottleneck=layer) for layer in range(run.n_layers)]
    for name, measure in visit.shown("layers", _OF_LAYERS if visit.saved else choices).items():
        of_flow = measure.replace("attention", "flow")
        title, note = _OF_LAYERS[of_flow]
        drawn = {"flow": of_flow, capacity: _ATTENTION_BESIDE.get(of_flow)}
        found = {m: _estimates("layer", sums["layer", ""], m) for m in filter(None, drawn.values())}
        series = {
            label: dict(enumerate(map(_mark, found[m], addresses)))
            for label, m in drawn.items()
            if m
        }
        others = [m for m in found if m != measure]
        note = note.format(capacity) + " This is the mean over chains." * run.settings.chained
        yield Section(
            name,
            "The bottleneck, by layer" if measure == "cut_share" else f"Layers: {title}",
            note + " A layer leads to the sentences whose bottleneck it is." * (not visit.saved),
            ["layer", "n", measure, "low", "high", *others],
            [[*row, *(found[m][row[0]][2] for m in others)] for row in found[measure]],
            [{"layer": to} for to in addresses],
            picture=Curves(series, "layer", title, _colour(measure)),
            sql=means_sql(run.name, "layers", measure),
            controls=[Control("layers", "Measure", measure, choices)],
            wide=False,
        )


def _real_heads(visit: Visit, sums: Sums) -> Iterator[Section]:
    run, names = (
        visit.run,
        {"flow_share": "share of its layer's flow", "cut_share": "share of the cut"},
    )
    for name, measure in visit.shown("real_heads", names).items() if run.settings.joint else ():
        found, marks = _estimates("real head", sums["real head", ""], measure), {}
        for row in found:
            layer, head = divmod(row[0], run.n_heads)
            to = visit.of_run(
                "sentences", real_head=f"{layer},{head}", sort=REAL_HEAD_SORTS[measure]
            )
            marks[layer, head] = _mark(row, to)
        yield Section(
            name,
            f"Real heads: {names[measure]}",
            f"A layer's heads share its flow. {how_to_read(run.settings)}",
            ["layer", "head", "n", measure, "low", "high"],
            [[*place, *row[1:]] for place, row in zip(marks, found, strict=True)],
            [{"head": mark.address or ""} for mark in marks.values()],
            picture=real_head_map(names[measure], marks, _colour(measure)),
            sql=means_sql(run.name, "real_heads", measure),
            controls=[Control("real_heads", "Measure", measure, names)],
            wide=False,
        )


def _words(visit: Visit, sums: Sums, least: int) -> Iterator[Section]:
    run = visit.run
    if not (measures := word_measures(run)):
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
    note = (
        f"Up to {_WORDS} {orders[order]} means in {head_name(run.settings, head)}, among words "
        f"with {least:,} or more occurrences. Intervals treat the occurrences as independent."
    )
    if run.settings.weighting.explains and not run.settings.answers:
        note += (
            f" The scores are for {label}." if (label := run.settings.label) else f" {MIXED_LABELS}"
        )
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
            head_control(run, head),
            Control("order", "First", order, orders),
            Control("least", "Least occurrences", least, kind="number"),
        ],
        wide=False,
    )
    addresses = [visit.of_run("sentences", word=row[0], head=head) for row in rows]
    yield _with_dots(section, [row[0] for row in rows], addresses)


def _gains_and_losses(visit: Visit, sums: Sums, least: int) -> Iterator[Section]:
    run, ratios = visit.run, []
    if not run.network.has_tokens:
        return
    if run.settings.store == "heads":
        said = "This run kept no flows of words or tokens (--store heads), so none are shown."
        yield Section("gain", "Words that gain and lose", empty=said)
        return
    if run.settings.store == "inputs" and not run.settings.keys_first:
        said = "This run kept only level 0 (--store inputs), and its first keys are on level 1."
        yield Section("gain", "Words that gain and lose", empty=said)
        return
    for (kind, word), series in sums.items():
        if kind == "key":
            (known, flow, _), (_, attention, _) = (m[:, 0] for m in moments(kind, series).values())
            if known and attention > 0:
                ratios.append((word, int(series[1, 0]), float(flow / attention)))
    note = (
        f"A word's share of the flow, divided by its share of {capacity_name(run.settings)}, as a "
        f"key of layer 0 in all networks. Up to {_LISTED} words with {least:,} or more occurrences."
    )
    for name, sign in (("gain", 1), ("lose", -1)):
        rows = [row for row in ratios if sign * row[2] > sign]
        rows = sorted(rows, key=lambda row: (-sign * row[2], row[0]))[:_LISTED]
        links = [{"word": visit.of_run("sentences", word=row[0])} for row in rows]
        sql = ratios_sql(run.name, int(not run.settings.keys_first), least, sign > 0, _LISTED)
        title, columns = f"Words that {name} most", ["word", "n", "ratio"]
        section = Section(name, title, note, columns, rows, links, "None.", sql=sql, wide=False)
        marks = [
            Mark(row[0], row[2], None, to["word"]) for row, to in zip(rows, links, strict=True)
        ]
        section.picture = Dots(marks, "ratio") if marks else None
        yield section
