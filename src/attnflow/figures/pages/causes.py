"""Maps of the parts that cause a prediction: signed relevance by real head, and patches."""

from collections.abc import Iterator, Sequence
from typing import Any

from attnflow.db.patches import has_estimated_mlps
from attnflow.db.read.explained import describe_score
from attnflow.db.read.means import fetch_means
from attnflow.db.read.query import Fetched, fetch
from attnflow.db.runs import Scope
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.chart import Chart, Mark
from attnflow.figures.charts.intervals import Dots
from attnflow.figures.charts.maps import by_layer, real_head_map
from attnflow.figures.pages.sections import Control, Section, on_one_scale
from attnflow.figures.pages.visit import Visit
from attnflow.figures.real_heads import FIXED_ATTENTION
from attnflow.figures.svg.elements import FAINT
from attnflow.helpers.text import count

_SENTENCES, _POSITIONS, _NAMES = 500, 40, 6
_LEADING_HEADS, _LEADING_MLPS = 15, 3
_EXACT = "A dot marks a cell that is exact, and a stroke one with no number."
_SIZE = "size of the estimate"
_SIGNS_STORED = 3  # Runs of older mathematics did not store their heads' signed relevance.
_OLDER_PATCHES = (
    "An earlier attnflow only estimated these, and some signs may be wrong, so they are not drawn. "
    "The view patches has them. Repeat `attnflow patch` with --replace."
)
_BY = {"position": "position", "from_end": "position from the end", "span": "span name"}


def signed_heads(visit: Visit, sentence: int | None = None) -> Sequence[Section]:
    """Of a run's sentences on average, or of one."""
    settings = visit.run.settings
    if settings.joint and settings.weighting.conserved and visit.run.maths_version >= _SIGNS_STORED:
        chosen = _chosen(visit, "head_flows", sentence)
        return on_one_scale([*_signed_heads(visit, *chosen, sentence)])
    return []


def patch_sections(visit: Visit, sentence: int | None = None) -> Sequence[Section]:
    """Of a run's sentences on average, or of one."""
    run, (these, covered) = visit.run, _chosen(visit, "counterfactuals", sentence)
    scores = (
        f"SELECT min(field), avg(score), avg(counterfactual_score) FROM counterfactuals\n{these}"
    )
    ((field, own, other),) = fetch(visit.database, scores).rows
    if field is None:
        return []
    if visit.database.transact(has_estimated_mlps, run.id, write=False):
        return [Section("patches-head", "Patches", empty=_OLDER_PATCHES)]
    note = (
        f"The score is {describe_score(visit.database, run)}: {own:.3g} on the text, and "
        f"{other:.3g} on its counterfactual, {field}. A part's fall is that of the score when it "
        f"gives its output on the counterfactual. {covered}"
    ).rstrip()
    heads, mlps = _patched_heads(visit, these, sentence), _patched_mlps(visit, these, sentence)
    positions = _patched_positions(visit, these, covered, sentence)
    return [_leading(heads, mlps, note), *on_one_scale([mlps, heads]), *positions]


def _leading(heads: Section, mlps: Section, note: str) -> Section:
    """The largest of the exact falls, with their intervals."""

    def largest(section: Section, name: str, most: int) -> list[tuple[list[Any], str]]:
        fall = section.columns.index("fall")
        linked = sorted(
            zip(section.rows, section.links, strict=True), key=lambda x: -abs(x[0][fall])
        )
        return [([name.format(*row), *row[fall - 1 :]], to["layer"]) for row, to in linked[:most]]

    of_heads = largest(heads, "head {}.{}", _LEADING_HEADS)
    parts = of_heads + largest(mlps, "mlp {}", _LEADING_MLPS)
    marks = [_mark(fall, to)._replace(label=name) for (name, _, *fall), to in parts]
    listed = (
        f"These are the {len(of_heads)} largest of the {count(len(heads.rows), 'head')} that were "
        "really patched, and then the largest MLPs."
        if of_heads
        else "No head was really patched in all sentences; `patch --exact` or --heads does that."
    )
    return Section(
        "patches",
        f"The {'heads' if of_heads else 'MLPs'} that matter most",
        f"{note} {listed}",
        ["part", "n", "fall", "low", "high"],
        [row for row, _ in parts],
        [{"part": to} for _, to in parts],
        picture=Dots(marks, "fall in the score", colour=None) if marks else None,
        wide=False,
    )


def _chosen(visit: Visit, view: str, sentence: int | None) -> tuple[str, str]:
    """A WHERE clause for the sentences that are shown, and how to say which they are."""
    mine = f"WHERE run = {literal(visit.run.name)}"
    if sentence is not None:
        return f"{mine} AND sentence = {sentence}", ""
    first = f"SELECT sentence FROM {view} {mine} ORDER BY sentence LIMIT {_SENTENCES + 1}"
    if len(rows := fetch(visit.database, first, Scope(visit.run)).rows) <= _SENTENCES:
        return mine, f"Means over all {len(rows):,} sentences that have them, with 95% intervals."
    return f"{mine} AND sentence < {rows[-1][0]}", (
        f"Means over the first {_SENTENCES} sentences only, with 95% intervals."
    )


def _signed_heads(
    visit: Visit, these: str, covered: str, sentence: int | None
) -> Iterator[Section]:
    listed = f"SELECT name FROM spans {these} GROUP BY name ORDER BY count(*) DESC, name"
    names = [name for (name,) in fetch(visit.database, f"{listed} LIMIT {_NAMES}").rows]
    choices = {"all": "the whole text"} | {f"span{n}": name for n, name in enumerate(names)}
    for section, chosen in visit.shown("head_relevance", choices).items():
        rows = f"FROM layer_head_flows {these}"
        if chosen != "all":
            rows = (
                "FROM (SELECT layer, head, sum(score) AS relevance FROM layer_head_scores\n"
                f"    {these} AND name = {literal(choices[chosen])}\n"
                "    GROUP BY sentence, layer, head) by_sentence"
            )
        scope = Scope(visit.run, None if sentence is None else [sentence])
        found = fetch_means(visit.database, "layer, head", "relevance", rows, scope)
        marks, span = {}, "" if chosen == "all" else choices[chosen]
        for layer, head, _, *rest in found.rows:
            aimed = {"real_head": f"{layer},{head}", "read_from": span}
            to = _sentences(visit, sentence, "real_head_relevance", rest[0], **aimed)
            marks[layer, head] = _mark(rest, to)
        title = f"relevance from {choices[chosen]}"
        n_having = max((n for _, _, n, *_ in found.rows), default=0)
        having = f" Of those, {n_having:,} have this span." * bool(covered and span)
        note = f"{covered}{having} {FIXED_ATTENTION}"
        shown = _section(
            section, f"Signed heads: {title}", note, found, real_head_map(title, marks)
        )
        shown.wide = False
        shown.controls = [Control("head_relevance", "Read from", chosen, choices)]
        shown.minor = visit.saved and chosen != "all"
        yield shown


def _patched_heads(visit: Visit, these: str, sentence: int | None) -> Section:
    """An estimate can have the wrong sign, so only its size is drawn."""
    heads = f"FROM patches {these} AND part = 'head'"
    in_all = f"SELECT layer, head {heads} GROUP BY layer, head HAVING count(exact) = count(*)"
    rows = (
        f"FROM (SELECT layer, head, exact AS fall {heads}\n    AND (layer, head) IN ({in_all})) p"
    )
    found = fetch_means(visit.database, "layer, head", "fall", rows)
    exact = {
        (f"head {head}", layer): _mark(
            rest, _sentences(visit, sentence, "patch", rest[0], patch=f"{layer},{head}"), True
        )
        for layer, head, _, *rest in found.rows
    }
    sizes = f"SELECT layer, head, abs(avg(estimate)) {heads} GROUP BY layer, head ORDER BY 1, 2"
    estimated = {
        (f"head {head}", layer): Mark("", size)
        for layer, head, size in fetch(visit.database, sizes).rows
    }
    note = (
        f"The first map has the {len(exact):,} of {len(estimated):,} heads that were really "
        f"patched. The second has no signs, because an estimate's can be wrong. {_EXACT}"
    )
    picture = by_layer({"fall": exact, _SIZE: estimated}, {_SIZE: FAINT})
    shown = _section("patches-head", "Patches by head", note, found, picture)
    shown.links = [{"layer": mark.address or ""} for mark in exact.values()]
    return shown


def _patched_mlps(visit: Visit, these: str, sentence: int | None) -> Section:
    rows = f"FROM (SELECT layer, exact AS fall FROM patches {these} AND part = 'mlp') p"
    found = fetch_means(visit.database, "layer", "fall", rows)
    cells = {
        ("MLP", layer): _mark(
            rest, _sentences(visit, sentence, "patch", rest[0], patch=f"{layer},-1"), True
        )
        for layer, _, *rest in found.rows
    }
    note = "Each layer's MLP was really patched. The heads' maps have the same scale."
    shown = _section("patches-mlp", "Patches by MLP", note, found, by_layer({"fall": cells}))
    shown.links, shown.wide = [{"layer": mark.address or ""} for mark in cells.values()], False
    return shown


def _patched_positions(
    visit: Visit, these: str, covered: str, sentence: int | None
) -> Iterator[Section]:
    run = visit.run
    choices = {k: v for k, v in _BY.items() if k != "span" or run.settings.spans}
    for section, by in visit.shown("patches_by", choices).items():
        place, joined = {
            "position": ("position", ""),
            "from_end": ("position - n_tokens", " JOIN sentences USING (run, sentence)"),
            "span": ("name", " JOIN spans USING (run, sentence, span)"),
        }[by]
        rows = (
            f"FROM (SELECT part, layer, {place} AS place,\n"
            "    abs(sum(coalesce(exact, estimate))) AS size\n"
            f"    FROM token_patches{joined} {these}\n"
            f"    GROUP BY sentence, part, layer, {place}) by_sentence"
        )
        found = fetch_means(visit.database, "part, place, layer", "size", rows)
        in_all = (
            f"SELECT part, {place}, layer FROM token_patches{joined} {these}\n"
            "GROUP BY 1, 2, 3 HAVING count(exact) = count(*) AND part = 'mlp'"
        )
        exact = {*map(tuple, fetch(visit.database, in_all).rows)}
        sizes: dict[Any, float] = {}
        for _, at, _, _, mean, *_ in found.rows:
            sizes[at] = max(sizes.get(at, 0), abs(mean))
        drawn = set(sorted(sizes, key=lambda at: -sizes[at])[:_POSITIONS])
        names = _tokens(visit, these) if sentence is not None and by != "span" else []
        cells: dict[str, dict[tuple[str, int], Mark]] = {"heads": {}, "MLPs": {}}
        for part, at, layer, _, *rest in found.rows:
            if at in drawn:
                aimed = {
                    "patch_at": f"{by}:{at}",
                    "patch": f"{layer},{-1 if part == 'mlp' else -2}",
                }
                label = f"{at} {names[at]}" if names else f"position {at}"
                label = str(at) if by == "span" else label
                mark = _mark(
                    rest,
                    _sentences(visit, sentence, "patch", 0, **aimed),
                    (part, at, layer) in exact,
                )
                cells["MLPs" if part == "mlp" else "heads"][label, layer] = mark
        note = (
            "Where a patch matters: the size of its fall, with a layer's heads added up. Most are "
            f"estimates, whose signs can be wrong, so none is drawn. {_EXACT} {covered}"
        )
        if len(sizes) > _POSITIONS:
            note += f" The picture has the {_POSITIONS} largest of {len(sizes)} rows."
        shown = _section(
            section,
            f"Patches by {choices[by]}",
            note,
            found,
            by_layer(cells, dict.fromkeys(cells, FAINT)),
        )
        shown.controls = [Control("patches_by", "By", by, choices)]
        shown.minor = visit.saved and by != "position"
        yield shown


def _tokens(visit: Visit, these: str) -> list[str]:
    found = fetch(visit.database, f"SELECT token FROM tokens {these} ORDER BY position")
    return [token for (token,) in found.rows]


def _sentences(
    visit: Visit, sentence: int | None, sort: str, mean: float | None, **parts: str
) -> str:
    """A page about one sentence has no such link."""
    return visit.sorted_by(sort, mean, **parts) if sentence is None else ""


def _mark(mean_and_ends: Sequence[Any], address: str, exact: bool = False) -> Mark:
    mean, low, high = mean_and_ends
    return Mark("", mean, None if low is None else (low, high), address, exact)


def _section(name: str, title: str, note: str, found: Fetched, picture: Chart) -> Section:
    return Section(name, title, note, found.columns, found.rows, picture=picture, sql=found.sql)
