"""Two runs side by side, or two groups of one."""

from collections.abc import Callable
from typing import Any

from attnflow.api.compare import choose_sides
from attnflow.comparison.findings import Findings
from attnflow.comparison.sides import Side, Sides
from attnflow.db.read.equivalents import differences_sql
from attnflow.db.read.groups import field_sql
from attnflow.db.read.query import Fetched
from attnflow.db.runs import all_runs
from attnflow.db.schema.spelling import literal
from attnflow.errors import InputError
from attnflow.explorer.shading import shaded_section
from attnflow.explorer.subjects import Stored
from attnflow.explorer.visit import Page, Visit, address, word_measures
from attnflow.figures import comparison
from attnflow.figures.explanation import verdict
from attnflow.figures.sections import Control, Section

_SAMPLES = {"200": "200", "2000": "2,000", "20000": "20,000 (slow)", "all": "all (slow)"}


def compare_page(visit: Visit) -> Page:
    with visit.database.read() as connection:
        names = {run.name: run.name for run in reversed(all_runs(connection))}
    controls = [
        Control("run", "Run A", choices={"": "choose"} | names),
        Control("other", "Run B", choices={"": "none: two groups of A"} | names),
        Control("by", "Groups by field", hint="label"),
        Control("groups", "Two of its values", hint="A,B"),
        Control("pair_by", "Paired by field", hint="id"),
        Control("sample", "Sentences", choices=_SAMPLES),
    ]
    form = Section("choose", "What to compare", button="Compare", starts_anew=True)
    form.controls = [each._replace(value=visit.text(each.name)) for each in controls]
    if not visit.text("run") or not (visit.text("other") or visit.text("by")):
        form.empty = "Choose two runs of one corpus, or one run and a field of its metadata."
        return Page("Compare", [form])
    runs = [visit.run_named(part) for part in ("run", "other") if visit.text(part)]
    given: dict[str, Any] = {name: visit.text(name) or None for name in ("by", "groups", "pair_by")}
    try:
        size = visit.choice("sample", _SAMPLES)
        given["sample"] = None if size == "all" else int(size)
        sides = choose_sides([Side(run.name, visit.database, run) for run in runs], **given, seed=0)
        found = Findings.of(sides)
    except InputError as error:
        form.error = str(error)
        return Page("Compare", [form])
    arguments = [repr(run.name) for run in runs] + [f"{k}={v!r}" for k, v in given.items() if v]
    sections = [*comparison.sections(found, lambda part, row: _behind(sides, part, row))]
    for section in sections:
        part, _, measure = section.name.partition("-")
        section.python = f"attnflow.compare({', '.join(arguments)}).{part}"
        if part not in ("agreement", "sentences"):
            section.sql = _sql(visit, sides, part, measure or "flow_per_token")
    title, lines = comparison.heading(found)
    return Page(title, [form, *sections], lines)


def pair_page(visit: Visit) -> Page:
    """A sentence of each side."""
    runs = [visit.run, visit.run_named("other")]
    indices = [visit.number(name, range(2**31)) or 0 for name in ("sentence", "other_sentence")]
    measures = {k: v for k, v in word_measures(runs[0]).items() if k in word_measures(runs[1])}
    sections = []
    for name, run, index in zip("AB", runs, indices, strict=True):
        subject = Stored(visit.database, run, index, visit.device)
        measure = visit.choice("shade", measures) if measures else "flow_share"
        found: Fetched = subject.rows.words(None, measure)
        title = f"{name}: sentence {index} of {run.name}"
        section = shaded_section(name.lower(), title, subject, measure, found)
        if subject.said.prediction is not None:
            section.note = f"{verdict(subject.said)}. {section.note}"
        section.controls, section.wide = [Control("shade", "Shaded by", measure, measures)], False
        section.actions = [("Its network", address("sentence", run=run.name, sentence=index))]
        sections.append(section)
    return Page("Side by side", sections, ["A word's value is the mean over the heads."])


def _behind(sides: Sides, part: str, row: dict[str, Any]) -> str:
    """The sentences of B, which is what differs."""
    a, b = sides.a.run.name, sides.b.run.name
    if part == "sentences":
        indices = {"sentence": row["sentence_a"], "other_sentence": row["sentence_b"]}
        return address("pair", run=a, other=b, **indices)
    filters: dict[str, Callable[[], dict[str, Any]]] = {
        "heads": lambda: {"head": row["head"], "sort": "flow_per_token"},
        "layers": lambda: {"bottleneck": row["layer"]},
        "real_heads": lambda: {
            "real_head": "{layer},{head}".format(**row),
            "sort": "real_head_share",
        },
        "words": lambda: {"word": row["word"].rpartition(" → ")[2]},
    }
    group = sides.by and f"{sides.by}={sides.b.label}"
    return address("sentences", run=b, meta=group, **filters[part]())


def _sql(visit: Visit, sides: Sides, part: str, measure: str) -> str:
    both, pair = sides[:2], "sentence"
    conditions = [f"run = {literal(side.run.name)}" for side in both]
    if sides.by:
        field = field_sql(visit.database, visit.run, sides.by)
        conditions = [f"{field} = {literal(side.label)}" for side in both]
        pair = (sides.pair_by and field_sql(visit.database, visit.run, sides.pair_by)) or ""
    runs = [*dict.fromkeys(side.run.name for side in both)]
    return "-- Over all sentences.\n" + differences_sql(
        part, measure, runs, conditions, pair or None
    )
