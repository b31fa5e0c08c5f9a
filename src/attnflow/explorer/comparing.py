"""Two runs side by side, or two groups of one."""

from collections.abc import Callable
from math import isnan
from typing import Any

from attnflow.api.compare import choose_sides
from attnflow.comparison.findings import Findings
from attnflow.comparison.sides import Side, Sides
from attnflow.comparison.trend import TrendFindings
from attnflow.comparison.words import aligned, unshuffled
from attnflow.db.columns import among
from attnflow.db.read import measured
from attnflow.db.read.equivalents import differences_sql
from attnflow.db.read.groups import count_sentences, field_sql
from attnflow.db.read.query import users_dialect
from attnflow.db.read.search import REAL_HEAD_SORTS
from attnflow.db.runs import RunSpec, all_runs, require_run
from attnflow.db.schema.dialects import literal
from attnflow.errors import InputError, SettingsError
from attnflow.explorer.images import patches_section
from attnflow.explorer.network import Choice
from attnflow.explorer.shading import shaded_section
from attnflow.explorer.spans import as_words
from attnflow.explorer.subjects import Stored
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.explanation import verdict
from attnflow.figures.pages import comparison, trends
from attnflow.figures.pages.sections import Control, Origin, Page, Section
from attnflow.figures.pages.visit import Visit, address, node_measures, word_measures

_CHANGED_WORDS = 20
_QUICK, _SAMPLE = 3000, 200
_SAMPLES = {
    "": f"all, or {_SAMPLE} if over {_QUICK:,}",
    "200": "200",
    "2000": "2,000",
    "20000": "20,000 (slow)",
    "all": "all (slow)",
}


def compare_page(visit: Visit) -> Page:
    with visit.database.read() as connection:
        names = {run.name: run.name for run in reversed(all_runs(connection))}
    controls = [
        Control("run", "Run A", choices={"": "choose"} | names),
        Control("other", "Run B", choices={"": "none: two groups of A"} | names),
        Control("more", "Add a later run", choices={"": "none"} | names, kind="adding"),
        Control("by", "Groups by field", hint="label", flag="--by"),
        Control("groups", "Two of its values", hint="A,B", flag="--groups"),
        Control("pair_by", "Paired by field", hint="id", flag="--pair-by"),
        Control("sample", "Sentences", choices=_SAMPLES),
    ]
    form = Section("choose", "What to compare", button="Compare", starts_anew=True)
    form.controls = [each._replace(value=visit.text(each.name)) for each in controls]
    later = [*dict.fromkeys(visit.parts.get("more", ()))]
    form.controls[2:3] = [
        controls[2],
        *(Control("more", "", name, kind="hidden") for name in later),
    ]
    form.actions = [
        (f"Take out {name}", visit.near(more=[n for n in later if n != name])) for name in later
    ]
    if not visit.text("run") or not (visit.text("other") or visit.text("by")):
        form.empty = "Choose two runs of one corpus, or one run and a field of its metadata."
        return Page("Compare", [form])
    if visit.text("other") and any(map(visit.text, ("by", "groups", "pair_by"))):
        form.error = "Groups are of one run. Choose no run B, or clear the groups' fields."
        return Page("Compare", [form])
    runs = [visit.run_named(part) for part in ("run", "other") if visit.text(part)]
    given: dict[str, Any] = {name: visit.text(name) or None for name in ("by", "groups", "pair_by")}
    try:
        size = visit.choice("sample", _SAMPLES)
        if not size:
            size = "all" if count_sentences(visit.database, runs[0])[1] <= _QUICK else str(_SAMPLE)
        given["sample"] = None if size == "all" else int(size)
        if later:
            return _trend_page(visit, form, runs, later, given)
        sides = choose_sides([Side(run.name, visit.database, run) for run in runs], **given, seed=0)
        found = Findings.of(sides)
    except InputError as error:
        form.error = str(error)
        return Page("Compare", [form])
    arguments = [repr(run.name) for run in runs] + [f"db={visit.database.label!r}"]
    arguments += [f"{k}={v!r}" for k, v in given.items() if v]
    sections = [*comparison.sections(found, lambda part, row: _link_to_sentences(sides, part, row))]
    for section in sections:
        part, _, measure = section.name.partition("-")
        section.python = f"attnflow.compare({', '.join(arguments)}).{part}"
        if part not in ("agreement", "sentences"):
            section.sql = _sql(visit, sides, part, measure)
    title, lines = comparison.heading(found)
    return Page(title, [form, *sections], lines, origins=comparison.origins(found.provenance))


def _trend_page(
    visit: Visit, form: Section, runs: list[RunSpec], later: list[str], given: dict[str, Any]
) -> Page:
    if len(runs) < 2:
        raise SettingsError("A trend follows whole runs; choose a run B, and no groups.")
    with visit.database.read() as connection:
        runs = runs + [require_run(connection, name) for name in later]
    found = TrendFindings.of(
        [Side(run.name, visit.database, run) for run in runs], given["sample"], 0
    )
    sections = [
        *trends.sections(found, lambda run, **parts: address("sentences", run=run, **parts))
    ]
    sampled = f", sample={given['sample']}" * bool(given["sample"])
    for section in sections:
        call = f"attnflow.compare({found.runs}, db={visit.database.label!r}{sampled})"
        section.python = f"{call}.{section.name.partition('-')[0]}"
    title, lines = trends.heading(found)
    return Page(title, [form, *sections], lines, origins=comparison.origins(found.provenance))


def pair_page(visit: Visit) -> Page:
    """One sentence from each side of a comparison, side by side."""
    runs = [visit.run, visit.run_named("other")]
    indices = [visit.number(name, range(2**31)) or 0 for name in ("sentence", "other_sentence")]
    if all(run.settings.of_patches for run in runs):
        return _images_side_by_side(visit, runs, indices)
    of_words = all(run.network.has_tokens for run in runs)
    by_span = not of_words and all(run.settings.spans for run in runs)
    mine, theirs = (node_measures(run.settings) if by_span else word_measures(run) for run in runs)
    measures = {name: label for name, label in mine.items() if name in theirs}
    measure = visit.choice("shade", measures) if measures else "flow_share"
    subjects = [
        Stored(visit.database, *each, visit.device) for each in zip(runs, indices, strict=True)
    ]
    found = [(x.rows.spans if by_span else x.rows.words)(None, measure) for x in subjects]
    largest = max((abs(row[2] or 0) for each in found for row in each.rows), default=0)
    sections, origins = [], []
    for name, subject, index, rows in zip("AB", subjects, indices, found, strict=True):
        title = f"{name}: sentence {index} of {subject.run.name}"
        section = shaded_section(
            name.lower(),
            title,
            subject,
            measure,
            rows,
            units=as_words(subject.spans) if by_span else None,
            largest=largest,
        )
        if not rows.rows:
            section.note = "This run stored no number for the words."
        if subject.said.prediction is not None:
            section.note = f"{verdict(subject.said)}. {section.note}"
        section.controls, section.wide = [Control("shade", "Shaded by", measure, measures)], False
        section.actions = [
            ("Its network", address("sentence", run=subject.run.name, sentence=index))
        ]
        section.origins = [Origin.of(visit.database, subject.run, index)]
        origins.append(section.origins[0]._replace(side=name.lower()))
        sections.append(section)
    if measures and of_words:
        sections.append(_changes(visit, runs, indices, measure))
    lines = ["A value is the mean over any chains of heads. Both sides have one scale."]
    return Page("Side by side", sections, lines, origins=origins)


def _images_side_by_side(visit: Visit, runs: list[RunSpec], indices: list[int]) -> Page:
    sections = []
    for name, run, index in zip("AB", runs, indices, strict=True):
        own = Visit(
            visit.database, visit.device, "sentence", {"run": [run.name], "sentence": [str(index)]}
        )
        subject = Stored(visit.database, run, index, visit.device)
        section = patches_section(own, subject, Choice.of(own, subject))
        section.name, section.title = name.lower(), f"{name}: sentence {index} of {run.name}"
        section.note = f"{section.choices}. {section.note}"
        section.controls, section.wide = [], False
        section.origins = [Origin.of(visit.database, run, index)]
        sections.append(section)
    return Page("Side by side", sections, ["Each side has a scale of its own."])


def _changes(visit: Visit, runs: list[RunSpec], indices: list[int], measure: str) -> Section:
    sides = zip(runs, indices, strict=True)
    words = (measured.measure(visit.database, run, [n], [measure]).words[0] for run, n in sides)
    names, values = aligned(*map(unshuffled, words))
    both = zip(names, *values[:, 0].tolist(), strict=True)
    rows = [(word, a, b, b - a) for word, a, b in both if not isnan(b - a)]
    rows.sort(key=lambda row: -abs(row[-1]))
    marks = [Mark(row[0], row[-1]) for row in rows[:_CHANGED_WORDS]]
    axis = f"{measure.replace('_', ' ')}, B less A"
    return Section(
        "changes",
        "The words that changed most",
        columns=["word", "A", "B", "difference"],
        rows=rows,
        empty="No word has a partner.",
        picture=Dots(marks, axis, colour=None) if marks else None,
        chosen={"Shaded by": measure},
    )


def _link_to_sentences(sides: Sides, part: str, row: dict[str, Any]) -> str:
    """The address of a row's sentences on side B, or of a changed pair."""
    a, b = sides.a.run.name, sides.b.run.name
    if part == "sentences":
        indices = {"sentence": row["sentence_a"], "other_sentence": row["sentence_b"]}
        return address("pair", run=a, other=b, **indices)
    filters: dict[str, Callable[[], dict[str, Any]]] = {
        "heads": lambda: {"head": row["head"], "sort": "flow_per_token"},
        "layers": lambda: {"bottleneck": row["layer"]},
        "real_heads": lambda: {
            "real_head": "{layer},{head}".format(**row),
            "sort": REAL_HEAD_SORTS[row["measure"]],
        },
        "words": lambda: {"word": row["word"].rpartition(" → ")[2]},
    }
    group = sides.by and f"{sides.by}={sides.b.label}"
    return address("sentences", run=b, meta=group, **filters[part]())


def _sql(visit: Visit, sides: Sides, part: str, measure: str) -> str:
    both, pair = sides[:2], "sentence"
    conditions = [f"run = {literal(side.run.name)}" for side in both]
    if sides.by:
        sql = users_dialect(visit.database)
        field = field_sql(visit.database, visit.run, sides.by, sql)
        conditions = [f"{field} = {literal(side.label)}" for side in both]
        pair = (sides.pair_by and field_sql(visit.database, visit.run, sides.pair_by, sql)) or ""
    runs = [*dict.fromkeys(side.run.name for side in both)]
    note, only = "A mean's interval reaches t * sd / sqrt(n) each way.", ""
    if len(sides.a.sentences) + (not sides.paired) * len(sides.b.sentences) < sides.of:
        sample = sorted({index for side in both for index, _ in side.sentences})
        note, only = f"Over this page's sample. {note}", f" AND {among(sample).text}"
    if part == "words" and sides.by and sides.paired:
        note += "\n-- Words in each other's place, as is → are, are paired only by the Python."
    return f"{differences_sql(part, measure, runs, conditions, pair or None, only)}\n-- {note}"
