"""A comparison as sections of a page, and as tables for a terminal."""

import io
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

from attnflow.comparison.findings import Findings, Rows, clearness
from attnflow.figures.charts.chart import Chart, Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.charts.maps import real_head_map
from attnflow.figures.pages.sections import (
    Caution,
    Origin,
    Page,
    Section,
    Verbatim,
    cell,
    on_one_scale,
)
from attnflow.figures.svg.elements import short
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.text import count, printable

# Given a part's name and one of its rows, the address of that row's sentences.
Linker = Callable[[str, dict[str, Any]], str | None]


class Grouping(NamedTuple):
    name: str
    keys: dict[str, str]  # By a column's heading, its key in a row.


GROUPINGS = {
    "heads": Grouping("chain of heads", {"chain": "head"}),
    "layers": Grouping("layer", {"layer": "layer"}),
    "real_heads": Grouping("real head", {"layer": "layer", "head": "head"}),
    "words": Grouping("word", {"word": "word"}),
}
_WORDS_ON_A_PAGE, _ROWS_IN_A_TERMINAL = 20, 10
_AGREEMENT = {
    "words": "correlation of each word's {} on the two sides",
    "positions": "correlation of each position's {}, whichever word stands there",
    "predictions": "share of pairs with the same prediction",
}


def heading(found: Findings) -> tuple[str, list[str]]:
    """A title, and the lines below it."""
    counted = (
        count(found.n, "pair") + " of sentences"
        if found.paired
        else f"{found.n:,} sentences, unpaired"
    )
    how = "over pairs" if found.paired else "by Welch's method"
    named = f"{found.by} = " if found.by else ""
    first = f"A is {named}{found.a}, and B is {named}{found.b}: {counted}."
    second = f"A difference is B less A, with a 95% interval {how}."
    sample = f", on a sample of {found.n:,}" * found.sampled
    return f"{named}{found.a} and {found.b}{sample}", [
        f"{first} {second}",
        *map(Caution, found.notes),
    ]


def sections(found: Findings, linker: Linker = lambda part, row: None) -> list[Section]:
    shown = [*_sections(found, linker)]
    for section in on_one_scale(shown):
        section.chosen = (
            {"A": f"{found.by} = {found.a}", "B": f"{found.by} = {found.b}"} if found.by else {}
        )
    return shown


def _sections(found: Findings, linker: Linker) -> Iterator[Section]:
    yield _differences(found, "overall", "", found.overall)
    if found.agreement:
        rows = [
            [
                _AGREEMENT[row["of"]].format(_spaced(found.changed_by)),
                row["agreement"],
                *_ends(row, "agreement"),
            ]
            for row in found.agreement
        ]
        note = "Means over the pairs. A correlation is Pearson's, within a pair."
        yield Section("agreement", "How far they agree", note, ["of", "mean", "low", "high"], rows)
    for part, grouping in GROUPINGS.items():
        for measure, group in groupby(getattr(found, part), lambda row: row["measure"]):
            rows_of = [*group]
            if not any(row["a"] or row["b"] for row in rows_of):
                continue
            section = _differences(found, part, measure, rows_of)
            if part == "words":
                whole, rows_of = (section.columns, section.rows), rows_of[:_WORDS_ON_A_PAGE]
                section.rows = section.rows[:_WORDS_ON_A_PAGE]
                section.everything = lambda whole=whole: nullcontext(whole)
                section.note = (
                    f"The clearest of {count(len(whole[1]), 'word')}. One interval in 20 misses by "
                    "chance: confirm a word on other sentences."
                )
            addresses = [linker(part, row) for row in rows_of]
            section.links = [{[*grouping.keys][-1]: each} if each else {} for each in addresses]
            section.picture, section.wide = (
                _picture(found, part, measure, rows_of, addresses),
                False,
            )
            yield section
    if found.sentences:
        yield _changed(found, linker)


def as_page(found: Findings) -> Page:
    title, lines = heading(found)
    shown = [*sections(found), provenance_section(found.provenance)]
    return Page(title, shown, lines, origins=origins(found.provenance))


def origins(by_run: dict[str, list[str]]) -> list[Origin]:
    """Two runs are a and b. More are numbered, and groups of one run need no name."""
    sides = {1: [""], 2: ["a", "b"]}.get(len(by_run)) or map(str, range(1, len(by_run) + 1))
    return [Origin(*each, side=side) for each, side in zip(by_run.items(), sides, strict=True)]


def provenance_section(by_run: dict[str, list[str]]) -> Section:
    rows = [[run, Verbatim(fact)] for run, facts in by_run.items() for fact in facts]
    return Section("provenance", "How the runs were made", "", ["run", "fact"], rows)


def as_text(found: Findings) -> str:
    out = io.StringIO()
    print(*map(printable, heading(found)[1]), sep="\n", file=out)
    for section in sections(found):
        rows, title = section.rows, section.title
        if section.name.startswith("real_heads"):
            rows = sorted(
                rows, key=lambda row: -clearness({"difference_interval": row[-1] and row[-2:]})
            )
        if section.name.startswith(("real_heads", "words", "sentences")):
            rows, title = rows[:_ROWS_IN_A_TERMINAL], f"{title} (--json has more)"
        print(f"\n{title}", file=out)
        write_table(out, section.columns, ([*map(_rounded, row)] for row in rows))
    return out.getvalue().rstrip()


def _differences(found: Findings, part: str, measure: str, rows: Rows) -> Section:
    name, keys = GROUPINGS.get(part, ("", {"measure": "measure"}))
    counts = {"n": "n_a"} if found.paired else {"n_a": "n_a", "n_b": "n_b"}
    shown = keys | counts | {"A": "a", "B": "b", "difference": "difference"}
    return Section(
        f"{part}-{measure}".strip("-"),
        f"By {name}: {_spaced(measure)}" if measure else "Overall",
        columns=[*shown, "low", "high"],
        rows=[[*(row[key] for key in shown.values()), *_ends(row, "difference")] for row in rows],
    )


def _picture(
    found: Findings, part: str, measure: str, rows: Rows, addresses: list[str | None]
) -> Chart:
    axis = f"{_spaced(measure)}, {short(found.b)} less {short(found.a)}"
    key, prefix = (
        next(iter(GROUPINGS[part].keys.values())),
        {"heads": "chain ", "layers": "layer "}.get(part, ""),
    )
    marks = [
        Mark(f"{prefix}{row[key]}", row["difference"], row["difference_interval"], address)
        for row, address in zip(rows, addresses, strict=True)
    ]
    if part != "real_heads":
        return Dots(marks, axis, colour=None)
    places = [(row["layer"], row["head"]) for row in rows]
    return real_head_map(axis, dict(zip(places, marks, strict=True)))


def _changed(found: Findings, linker: Linker) -> Section:
    rows = found.sentences
    shown = {"change": "change", "sentence": "sentence_a"}
    if found.changed_by != "flow_per_token":
        shown["word"] = "word"
    if any(row["prediction_a"] is not None for row in rows):
        shown |= {"A predicts": "prediction_a", "B predicts": "prediction_b"}
    shown["text"] = "text_a"
    if any(row["text_a"] != row["text_b"] for row in rows):
        shown["B's text"] = "text_b"
    note = "The change is that of the flow per token."
    if found.changed_by != "flow_per_token":
        note = (
            f"The change is the part of the words' {_spaced(found.changed_by)} that moved, from 0 "
            "to 1. The word is the one that changed most."
        )
    links = [{"text": each} if (each := linker("sentences", row)) else {} for row in rows]
    cells = [[row[name] for name in shown.values()] for row in rows]
    title = "The sentences that changed most" + " within this sample" * found.sampled
    return Section("sentences", title, note, [*shown], cells, links)


def _ends(row: dict[str, Any], name: str) -> list[Any]:
    return row[f"{name}_interval"] or [None, None]


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _rounded(value: Any) -> Any:
    if isinstance(value, str):
        return value if len(value) <= 70 else cell(value[:67]) + "..."
    return float(f"{value:.4g}") if isinstance(value, float) else value
