"""Maps of the parts that cause a prediction: signed relevance by real head, and patches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnflow.db.read.means import fetch_means
from attnflow.db.read.query import Fetched, fetch
from attnflow.db.schema.dialects import literal
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import Visit
from attnflow.figures.real_heads import FIXED_ATTENTION
from attnflow.figures.svg.charts import Mark, maps, real_head_map
from attnflow.figures.svg.elements import FLOW, LIT, short

_SENTENCES, _POSITIONS, _NAMES = 500, 40, 6
_COLOURS = LIT, FLOW  # As in a shaded text: orange is for the label, and blue against.
_BY = {"position": "position", "from_end": "position from the end", "span": "span name"}


def cause_sections(visit: Visit, sentence: int | None = None) -> Iterator[Section]:
    """Of a run's sentences on average, or of one."""
    if visit.run.network.signs_heads:
        yield from _signed_heads(visit, *_chosen(visit, "head_flows", sentence), sentence)
    these, covered = _chosen(visit, "counterfactuals", sentence)
    scores = (
        f"SELECT min(field), avg(score), avg(counterfactual_score) FROM counterfactuals\n{these}"
    )
    ((field, own, other),) = fetch(visit.database, scores).rows
    if field is not None:
        note = (
            f"The score is {own:.3g} on the text, and {other:.3g} on its counterfactual, {field}. "
            "A cell is the score's fall when that part gives its output on the counterfactual: "
            "exact where that was computed, and otherwise estimated. "
            f"Layers run across. {covered}"
        )
        yield from _patched_parts(visit, these, note, sentence)
        yield from _patched_positions(visit, these, covered, sentence)


def _chosen(visit: Visit, view: str, sentence: int | None) -> tuple[str, str]:
    """A WHERE clause for the sentences that are shown, and how to say which they are."""
    mine = f"WHERE run = {literal(visit.run.name)}"
    if sentence is not None:
        return f"{mine} AND sentence = {sentence}", ""
    first = f"SELECT sentence FROM {view} {mine} ORDER BY sentence LIMIT {_SENTENCES + 1}"
    if len(rows := fetch(visit.database, first).rows) <= _SENTENCES:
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
        found = fetch_means(visit.database, "layer, head", "relevance", rows)
        marks = {
            (layer, head): _mark(
                rest, _sentences(visit, sentence, "real_head_share", real_head=f"{layer},{head}")
            )
            for layer, head, _, *rest in found.rows
        }
        title = f"relevance from {choices[chosen]}"
        having = f" Of those, {found.rows[0][2]:,} have this span." * bool(
            covered and chosen != "all"
        )
        note = f"Layers run across. {covered}{having} {FIXED_ATTENTION}"
        shown = _section(
            section, "Signed heads", note, found, real_head_map(title, marks, _COLOURS)
        )
        shown.controls = [Control("head_relevance", "Read from", chosen, choices)]
        yield shown


def _patched_parts(visit: Visit, these: str, note: str, sentence: int | None) -> Iterator[Section]:
    """An estimate can have the wrong sign, so an exact fall takes its place if there is one."""
    falls = f"(SELECT part, layer, head, coalesce(exact, estimate) AS fall FROM patches {these}) p"
    for part, title in {"head": "Patches by head", "mlp": "Patches by MLP"}.items():
        rows = f"FROM {falls} WHERE part = '{part}'"
        found = fetch_means(visit.database, "layer, head", "fall", rows)
        cells = {
            ("MLP" if head is None else f"head {head}", layer): _mark(
                rest,
                _sentences(
                    visit, sentence, "patch", patch=f"{layer},{-1 if head is None else head}"
                ),
            )
            for layer, head, _, *rest in found.rows
        }
        shown = _section(f"patches-{part}", title, note, found, _map({"fall": cells}))
        shown.wide, note = False, "The same for each layer's MLP, on a scale of its own."
        yield shown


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
            f"FROM (SELECT part, layer, {place} AS place, sum(estimate) AS estimate\n"
            f"    FROM token_patches{joined} {these}\n"
            f"    GROUP BY sentence, part, layer, {place}) by_sentence"
        )
        found = fetch_means(visit.database, "part, place, layer", "estimate", rows)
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
                label = short(f"{at} {names[at]}" if names else str(at))
                mark = _mark(rest, _sentences(visit, sentence, "patch", **aimed))
                cells["MLPs" if part == "mlp" else "heads"][label, layer] = mark
        note = (
            f"Estimates only; those of a layer's heads are added up. Layers run across. {covered}"
        )
        if len(sizes) > _POSITIONS:
            note += f" The picture has the {_POSITIONS} largest of {len(sizes)} rows."
        shown = _section(section, f"Patches by {choices[by]}", note, found, _map(cells))
        shown.controls = [Control("patches_by", "By", by, choices)]
        yield shown


def _tokens(visit: Visit, these: str) -> list[str]:
    found = fetch(visit.database, f"SELECT token FROM tokens {these} ORDER BY position")
    return [token for (token,) in found.rows]


def _sentences(visit: Visit, sentence: int | None, sort: str, **parts: str) -> str:
    return visit.of_run("sentences", sort=sort, **parts) if sentence is None else ""


def _mark(mean_and_ends: Sequence[Any], address: str) -> Mark:
    mean, low, high = mean_and_ends
    return Mark("", mean, None if low is None else (low, high), address)


def _section(name: str, title: str, note: str, found: Fetched, picture: Any) -> Section:
    return Section(name, title, note, found.columns, found.rows, picture=picture, sql=found.sql)


def _map(grids: dict[str, dict[tuple[str, int], Mark]]) -> Any:
    """Maps side by side. Each has marks by row and layer."""
    places = [place for marks in grids.values() for place in marks]
    rows, n_layers = [*dict.fromkeys(row for row, _ in places)], 1 + max(n for _, n in places)
    arrays = {title: np.zeros((len(rows), n_layers)) for title in grids}
    for title, marks in grids.items():
        for (row, layer), mark in marks.items():
            arrays[title][rows.index(row), layer] = mark.value

    def describer(marks: dict[tuple[str, int], Mark]) -> Any:
        def describe(row: int, layer: int) -> tuple[str, str | None]:
            _, _, interval, address = marks[rows[row], layer]
            ends = " ({:.4g} to {:.4g})".format(*interval) if interval else ""
            return f"Layer {layer}, {rows[row]}{ends}", address

        return describe

    return maps(
        arrays,
        rows,
        [*map(str, range(n_layers))],
        [*map(describer, grids.values())],
        colours=_COLOURS,
    )
