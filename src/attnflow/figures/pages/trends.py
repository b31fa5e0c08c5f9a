"""A trend as sections of a page, and as tables for a terminal."""

import io
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from attnflow.comparison.findings import Rows
from attnflow.comparison.trend import PARTS, TrendFindings, movement
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import COLOURS, Lines
from attnflow.figures.pages.comparison import GROUPINGS, Grouping, origins, provenance_section
from attnflow.figures.pages.sections import Caution, Page, Section
from attnflow.figures.terminal.tables import write_table
from attnflow.helpers.text import count, printable


def heading(found: TrendFindings) -> tuple[str, list[str]]:
    first = (
        f"Means over the same {count(found.n, 'sentence')} in each run, with 95% intervals. A "
        f"change is since {found.runs[0]}, sentence by sentence."
    )
    title = " → ".join(found.runs) + f", on a sample of {found.n:,}" * found.sampled
    return title, [first, *map(Caution, found.notes)]


def sections(
    found: TrendFindings, link: Callable[..., str] = lambda *_, **__: ""
) -> Iterator[Section]:
    for part in PARTS.values():
        for measure, group in groupby(getattr(found, part), lambda row: row["measure"]):
            rows, size = [*group], len(found.runs)
            if any(row["mean"] for row in rows):
                yield _section(
                    part, measure, [rows[n : n + size] for n in range(0, len(rows), size)], link
                )


def as_page(found: TrendFindings) -> Page:
    title, notes = heading(found)
    shown = [*sections(found), provenance_section(found.provenance)]
    return Page(title, shown, notes, origins=origins(found.provenance))


def as_text(found: TrendFindings) -> str:
    out = io.StringIO()
    print(*map(printable, heading(found)[1]), sep="\n", file=out)
    for section in sections(found):
        print(f"\n{section.title}. {section.note}".rstrip(), file=out)
        n_keys, cells = section.columns.index("run"), []
        for key, rows in groupby(section.rows, lambda row: row[:n_keys]):  # noqa: B023
            cells.append([*key, *(_with_margin(*row[n_keys + 2 : n_keys + 5]) for row in rows)])
        write_table(out, [*section.columns[:n_keys], *found.runs], iter(cells))
    return out.getvalue().rstrip()


def _section(part: str, measure: str, every: list[Rows], link: Callable[..., str]) -> Section:
    grouping, spaced = GROUPINGS.get(part, Grouping("", {})), measure.replace("_", " ")
    keys = [*grouping.keys.values()]
    leading = sorted(every, key=movement, reverse=True)[: len(COLOURS)]
    drawn = [line for line in every if any(line is each for each in leading)]
    columns = [
        *grouping.keys,
        "run",
        "n",
        "mean",
        "low",
        "high",
        "change",
        "change_low",
        "change_high",
    ]

    def table(chosen: list[Rows]) -> list[list[Any]]:
        return [
            [
                *(row[name] for name in (*keys, "run", "n")),
                *(
                    x
                    for name in ("mean", "change")
                    for x in (row[name], *(row[f"{name}_interval"] or [None] * 2))
                ),
            ]
            for line in chosen
            for row in line
        ]

    def mark(row: dict[str, Any]) -> Mark:
        aimed = {name: row[name] for name in keys if part in ("heads", "words")}
        return Mark(row["run"], row["mean"], row["mean_interval"], link(row["run"], **aimed))

    def label(row: dict[str, Any]) -> str:
        named = (f"{heading} {row[key]}" for heading, key in grouping.keys.items())
        return ", ".join(named).removeprefix("word ") or spaced

    series = {label(line[0]): [*map(mark, line)] for line in drawn}
    return Section(
        f"{part}-{measure}",
        f"By {grouping.name}: {spaced}" if keys else f"Overall: {spaced}",
        f"The {len(drawn)} of {len(every):,} that changed most clearly."
        * (len(drawn) < len(every)),
        columns,
        table(drawn),
        picture=Lines(series, spaced),
        everything=lambda: nullcontext((columns, table(every))),
        wide=False,
    )


def _with_margin(mean: float, low: float | None, high: float | None) -> str:
    return f"{mean:.4g}" + ("" if high is None else f" ± {high - mean:.2g}")
