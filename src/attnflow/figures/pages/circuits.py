"""A run's circuits: their faithfulness by size, the wiring of one, and its parts."""

import shlex
from dataclasses import replace
from typing import Any

import numpy as np

from attnflow.core.circuits.faithfulness import NEAR
from attnflow.core.circuits.graph import INPUT, Edge, Graph
from attnflow.core.circuits.naming import own_circuit
from attnflow.core.circuits.search import best_first
from attnflow.core.network.removal import MLP
from attnflow.db.read.circuits import FoundCircuits, fall_of, read_circuits
from attnflow.db.read.explained import describe_score
from attnflow.db.read.means import fetch_means
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import BySize
from attnflow.figures.charts.wiring import Wiring
from attnflow.figures.circuit_notes import describe_circuits, doubts_about
from attnflow.figures.pages.sections import Control, Page, Section
from attnflow.figures.pages.visit import Visit
from attnflow.helpers.text import count

_DRAWN_EDGES, _LISTED_EDGES = 128, 500


def circuit_sections(visit: Visit, sentence: int | None = None) -> list[Section]:
    """Of a run, or of one of its held-out sentences."""
    database, run = visit.database, visit.run
    if not (found := database.transact(read_circuits, run.id, write=False)):
        return []
    if sentence is not None:
        return _of_sentence(visit, sentence)
    sizes = _sizes(run, found, describe_score(database, run))
    choices = {str(each.n_edges): count(each.n_edges, "edge") for each in found.sizes}
    shown = int(visit.choice("circuit", [*dict.fromkeys([str(found.shown), *choices])]))
    if not visit.saved:
        sizes.links = [{"n_edges": visit.near("circuit", circuit=size)} for size in choices]
    parts, marks = _parts(visit, found, shown)
    wiring = _wiring(run, found, shown, marks)
    wiring.controls = [Control("circuit", "Size", str(shown), choices)]
    if not visit.saved:
        return [sizes, wiring, parts]
    others = (
        replace(_wiring(run, found, size, {}), name=f"circuit-{size}", minor=True)
        for size in map(int, choices)
        if size != shown
    )
    return [sizes, wiring, parts, *others]


def circuit_page(run: RunSpec, found: FoundCircuits, score_name: str) -> Page:
    """For a notebook, which needs no database."""
    sections = [_sizes(run, found, score_name), _wiring(run, found, found.shown, {})]
    for section in sections:  # A notebook shows only the tables, and any `html`.
        section.html = section.svg()
    sections[1].folded = True
    return Page(f"The circuits of {run.name}", sections, [*doubts_about(found)])


def _sizes(run: RunSpec, found: FoundCircuits, score_name: str) -> Section:
    marks = {each.n_edges: Mark("", each.faithfulness, each.interval) for each in found.sizes}
    columns = ["n_edges", "faithfulness", "low", "high", "miss"]
    return Section(
        "circuits",
        "Faithfulness by size",
        " ".join(describe_circuits(found, score_name)),
        [*columns, "verdict"],
        [[*(getattr(each, name) for name in columns), each.verdict] for each in found.sizes],
        picture=BySize(marks, "edges", "faithfulness", (1 - NEAR, 1 + NEAR)),
        folded=False,
        sql=f"SELECT {', '.join(columns)} FROM circuits\n{_mine(run)} ORDER BY n_edges",
    )


def _wiring(run: RunSpec, found: FoundCircuits, size: int, parts: dict[str, Mark]) -> Section:
    edges, graph = found.edges_of(size), Graph(run.n_layers, run.n_heads)
    note = (
        "An edge's width is the fall without it, in the largest circuit. That is exact for the "
        "leading edges; the others have a score, an estimate that can be far too small. An edge "
        "runs upwards from dot to dot, and enters a head at its query, key or value."
    )
    title = f"The circuit of {count(size, 'edge')}"
    if size > _LISTED_EDGES:
        note += f" The table has the leading {_LISTED_EDGES}."
    return Section(
        "circuit",
        f"{title}, recommended" if size == found.recommended else title,
        note,
        [*edges[0]],
        [[*row.values()] for row in edges[:_LISTED_EDGES]],
        picture=Wiring(graph, _drawn(graph, edges), parts, size),
        sql=f"SELECT {', '.join(edges[0])} FROM circuit_edges\n"
        f"{_mine(run)} AND n_edges <= {size}\n"
        f"ORDER BY abs(coalesce(exact, score)) DESC, rank LIMIT {_LISTED_EDGES}",
    )


def _drawn(graph: Graph, edges: list[dict[str, Any]]) -> dict[Edge, float]:
    """Of a large circuit, the leading edges that make whole paths, so that none is a dead end."""
    numbers = np.concatenate([own_circuit(graph, [row], None) for row in edges])
    chosen = best_first(graph, numbers, _DRAWN_EDGES)[:_DRAWN_EDGES]
    return {graph.edge(numbers[n]): fall_of(edges[n]) for n in chosen}


def _parts(visit: Visit, found: FoundCircuits, size: int) -> tuple[Section, dict[str, Mark]]:
    """The circuit's heads and MLPs, each with links to its sentences and to its patches."""
    inside = {row["sender"] for row in found.edges[:size]} - {INPUT}
    effects = fetch_means(
        visit.database, "part", "effect", f"FROM circuit_effects {_mine(visit.run)}"
    )
    patched, rows, links, marks = _exact_patches(visit, found.field), [], [], {}
    for part, _, mean, low, high in sorted(effects.rows, key=lambda row: -abs(row[2])):
        if part in inside:
            to = visit.sorted_by("effect", mean, circuit_part=part)
            place, fall = patched.get(part, ("", None))
            to_patches = visit.sorted_by("patch", fall, patch=place) if place else ""
            rows.append([part, mean, low, high, fall])
            links.append({"part": to, "patched": to_patches})
            marks[part] = Mark(f"effect of {part}", mean, None if low is None else (low, high), to)
    note = (
        "A part's effect is the sum of its edges' scores in the largest circuit, with a 95% "
        "interval over the sentences. It is an estimate, and far too small for a part that all the "
        "rest needs. Patched is the fall when it is really patched in the whole model."
    )
    if lacking := [part for part in marks if "." in part and part not in patched]:
        note += (
            " For that, run `attnflow patch` with --counterfactual-field "
            f"{shlex.quote(found.field)} --heads {','.join(lacking[:15])}."
        )
    columns = ["part", "effect", "low", "high", "patched"]
    section = Section("circuit-parts", "The circuit's parts", note, columns, rows, links)
    section.folded = len(rows) > 40
    section.empty = "It has none: the input feeds the logits."
    return section, marks


def _exact_patches(visit: Visit, field: str) -> dict[str, tuple[str, float]]:
    """By part: its place in the list of sentences, and its mean fall under that counterfactual."""
    means = (
        f"SELECT layer, head, avg(exact) FROM patches JOIN counterfactuals USING (run, sentence) "
        f"{_mine(visit.run)} AND lower(field) = lower({literal(field)}) "
        "GROUP BY layer, head HAVING count(exact) = count(*)"
    )
    found = {}
    for layer, head, fall in fetch(visit.database, means).rows:
        name = f"mlp {layer}" if head is None else f"{layer}.{head}"
        found[name] = f"{layer},{MLP if head is None else head}", fall
    return found


def _of_sentence(visit: Visit, sentence: int) -> list[Section]:
    scores = fetch(
        visit.database,
        "SELECT n_edges, t.score, s.score AS text_score, counterfactual_score\n"
        "FROM circuit_tests t JOIN circuit_sentences s USING (run, sentence)\n"
        f"{_mine(visit.run)} AND sentence = {sentence} ORDER BY n_edges",
    )
    if not scores.rows:
        return []
    note = "This sentence was held out. Its score in each circuit stands beside the whole model's."
    return [Section("circuits", "Circuits", note, scores.columns, scores.rows, sql=scores.sql)]


def _mine(run: RunSpec) -> str:
    return f"WHERE run = {literal(run.name)}"
