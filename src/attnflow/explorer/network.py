"""A sentence's network, and one layer's edges."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from attnflow.api.analysis import Analysis
from attnflow.core.arrays import Floats
from attnflow.core.options.wording import capacity_name, head_name
from attnflow.db.provenance import read_provenance
from attnflow.errors import AttnflowError
from attnflow.explorer.subjects import Subject
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.maps import Cells, Maps
from attnflow.figures.pages.sections import Control, Section
from attnflow.figures.pages.visit import LOADS, Visit, head_control
from attnflow.figures.svg.elements import FAINT, FLOW, short
from attnflow.figures.svg.network import MOST_EDGES, Network
from attnflow.figures.svg.token_rows import TokenRows, importance
from attnflow.flow.network import orient
from attnflow.flow.routes import paths_through

_LISTED = 12
REMOVALS = ("edge", "whole", "unread")  # The parameters for edges, real heads and spans.
_PLACE = ["layer", "query_position", "query", "key_position", "key"]


class Choice(NamedTuple):
    """The head, layer, tokens and level that the page's address selects."""

    visit: Visit
    head: int
    layer: int
    tokens: range
    level: int
    can_knock_out: bool

    @classmethod
    def of(cls, visit: Visit, subject: Subject) -> Self:
        run, n_tokens, tokens = visit.run, len(subject.labels), range(0)
        if typed := visit.text("token"):
            ends = [range(n_tokens), range(1, n_tokens + 1)][: 1 + (":" in typed)]
            first, *stop = visit.numbers("token", typed.replace(":", ","), *ends)
            tokens = range(first, *stop or [first + 1])
        head, layer = visit.number("head", run.heads), visit.number("layer", range(run.n_layers))
        level = visit.number("level", range(run.n_layers + 1))
        head = run.heads[0] if head is None else head
        return cls(visit, head, layer or 0, tokens, level or 0, _has_prediction(visit, subject))

    def controls(self) -> list[Control]:
        layers = {n: str(n) for n in range(self.visit.run.n_layers)}
        return [
            head_control(self.visit.run, self.head),
            Control("layer", "Layer", self.layer, layers),
        ]

    def of_tokens(self, span: range, level: int) -> str:
        token = f"{span.start}:{span.stop}" if span[1:] else span.start
        return self.visit.near("network", token=token, level=level or None)

    def of_edge(self, layer: int, tail: int, head: int) -> str:
        keys_first = self.visit.run.settings.keys_first
        return self.knocking(layer, *((head, tail) if keys_first else (tail, head)))

    def knocking(self, layer: int, query: int, key: int) -> str:
        if not self.can_knock_out:
            return ""
        edge = ",".join(map(str, [layer, *[self.head] * (self.head >= 0), query, key]))
        return self.removing("edge", edge)

    def removing(self, name: str, typed: str) -> str:
        """The address with one more of the `REMOVALS`."""
        together = dict.fromkeys([*self.visit.parts.get(name, ()), typed])
        return self.visit.near("knockout", **{name: [*together]})


def _has_prediction(visit: Visit, subject: Subject) -> bool:
    """Whether there is a prediction to test, as far as can be told without loading the model."""
    run = subject.run
    if run.settings.needs_task_head:
        return True
    task = visit.database.transact(read_provenance, run.id, write=False).task
    aimed = run.settings.target not in ("all", "first", "last")
    if task == "masked":
        return aimed or bool(subject.encoding["mask"].any())
    return task in (None, "causal", "classifier", "multi-label", "regression")


def has_removals(visit: Visit) -> bool:
    return any(map(visit.parts.get, REMOVALS))


def waits_for_model(visit: Visit, subject: Subject) -> bool:
    """Loading a model is slow, so the user asks for it."""
    return subject.needs_model and not (visit.text("model") or has_removals(visit))


def network_sections(visit: Visit, subject: Subject, choice: Choice) -> Iterator[Section]:
    title = _titled("The network", subject)
    if waits_for_model(visit, subject):
        yield Section(
            "network",
            title,
            empty=f"The run did not store this network, so it is computed again. {LOADS}",
            actions=[("Load the model and compute it", visit.near("network", model=1))],
        )
        return
    try:
        found = subject.network(choice.head)
    except AttnflowError as error:
        yield Section("network", title, error=str(error))
        return
    index = found.index_of(choice.head)
    edges, nodes = found.flow.edges[index], found.flow.nodes[index]
    lit = paths_through(edges, choice.level, choice.tokens) if choice.tokens else None
    rows = TokenRows.of(subject.labels, importance(edges if lit is None else lit), choice.tokens)
    yield _network(
        visit,
        subject,
        choice,
        found,
        Network(edges, nodes, found.flow.source_side[index], rows, lit),
    )
    yield _layer(subject, choice, found)


def _titled(title: str, subject: Subject) -> str:
    return f"{title}, for the whole answer" if subject.answer else title


def _network(
    visit: Visit, subject: Subject, choice: Choice, found: Analysis, network: Network
) -> Section:
    picture, shown = network.draw(visit.number("shown", range(1, 101)), choice)
    value, lit = found.max_flow[found.index_of(choice.head)], network.lit
    notes = [f"Maximum flow {value:.4g}, in {head_name(found.settings, choice.head)}."]
    if subject.answer:
        notes.append("It is the whole answer's, whichever word or sentence of it is chosen.")
    if lit is not None:
        notes.append(
            f"The chosen paths carry {lit[0].sum() / (value or 1):.1%}, on a square-root "
            "scale of their own."
        )
    if network.rows.merges:
        notes.append("A merged row shows the widest edges of its tokens; choose it to open it.")
    if network.edges.size > MOST_EDGES:
        notes.append(f"At most {MOST_EDGES:,} edges are drawn.")
    if not value and found.settings.weighting.explains:
        notes.append(
            f"No path has {capacity_name(found.settings)} all the way, as where nothing in the "
            "text speaks for what is explained."
        )
    whose = "the" if lit is None else "the chosen paths'"
    notes.append(f"The table has {whose} widest edges between two {found.settings.nodes}.")
    ranking = orient(network.edges if lit is None else lit, found.settings.keys_first)
    tokens = {"": "none"} | {n: f"{n} {short(token)}" for n, token in enumerate(subject.labels)}
    span, chosen = choice.tokens, str(next(iter(choice.tokens), ""))
    if span[1:]:
        joined = " ".join(subject.labels[span.start : span.stop])
        tokens[chosen := visit.text("token")] = f"{span[0]}-{span[-1]} {short(joined)}"
    levels = {n: str(n) for n in range(len(network.nodes))}
    section = _edges("network", _titled("The network", subject), subject, choice, found, ranking)
    section.note, section.picture, section.folded = " ".join(notes), picture, False
    section.controls = [
        Control("token", f"Paths through {found.settings.nodes[:-1]}", chosen, tokens),
        Control("level", "On level", choice.level, levels),
        Control("shown", "Widest edges, as % of the flow drawn", shown, kind="range"),
    ]
    return section


def _layer(subject: Subject, choice: Choice, found: Analysis) -> Section:
    place = found.index_of(choice.head), choice.layer
    attention, flows = (
        found.flows.attention_without_bypass[place],
        found.flows.flows_without_bypass[place],
    )
    rows = TokenRows.of(subject.labels, importance(flows[None]), choice.tokens)
    starts, named = [span.start for span in rows.spans], capacity_name(found.settings)

    @cache
    def describe(query: int, key: int) -> tuple[str, str | None]:
        single = len(rows.spans[query]) == len(rows.spans[key]) == 1
        address = choice.knocking(choice.layer, starts[query], starts[key]) if single else None
        return f"Query {rows.labels[query]}, key {rows.labels[key]}", address

    def cells(matrix: Floats) -> Cells:
        values, marks = rows.largest(matrix, 1, 0), {}
        for query, key in np.argwhere(values).tolist():
            name, address = describe(query, key)
            marks[query, key] = Mark(name, float(values[query, key]), None, address)
        return marks

    ranking = np.zeros(found.attention.shape[1:])
    ranking[choice.layer] = flows
    section = _edges(
        "layer",
        _titled(f"Layer {choice.layer}'s edges", subject),
        subject,
        choice,
        found,
        ranking,
        choice.layer,
    )
    section.note = "Rows are queries, and columns keys, on one square-root scale."
    section.note += " Choose a cell to knock it out." * choice.can_knock_out
    section.note += " A merged cell shows its largest edge." * rows.merges
    grids = {named: cells(attention), "flow": cells(flows)}
    section.picture = Maps(
        grids, rows.labels, rows.labels, True, {named: FAINT, "flow": FLOW}, sparse=True
    )
    section.controls = choice.controls()
    return section


def _edges(
    name: str,
    title: str,
    subject: Subject,
    choice: Choice,
    found: Analysis,
    ranking: Any,
    layer: int | None = None,
) -> Section:
    """A table of the top edges by `ranking` (layer, query, key). The download has all edges,
    including those from a token to itself.
    """
    index, tokens = found.index_of(choice.head), subject.labels
    side = found.flow.source_side[index]
    cut = orient(side[:-1, :, None] & ~side[1:, None], found.settings.keys_first)

    capacity = "weight" if found.settings.weighting.explains else "attention"
    amounts = {capacity: found.attention[index], "flow": found.edge_flows[index]}
    amounts |= {"on_chosen_paths": ranking} if choice.tokens and layer is None else {}
    columns = [*_PLACE, *amounts, "cut"]

    def listed(most: int | None = None) -> Iterator[list[Any]]:
        places = np.flatnonzero((ranking > 0) & ~(np.eye(len(tokens), dtype=bool) & bool(most)))
        if most and len(places) > most:
            places = places[np.argpartition(-ranking.flat[places], most)[:most]]
        places = places[np.argsort(-ranking.flat[places], kind="stable")]
        for at in np.transpose(np.unravel_index(places, ranking.shape)).tolist():
            place = [at[0], at[1], tokens[at[1]], at[2], tokens[at[2]]]
            values = (float(each[*at]) for each in amounts.values())
            yield [*place, *values, "yes" if cut[*at] else "no"]

    rows: list[list[Any]] = [row + ["knock out"] * choice.can_knock_out for row in listed(_LISTED)]
    links = [{"test": choice.knocking(row[0], row[1], row[3])} for row in rows]
    return Section(
        name,
        title,
        columns=columns + ["test"] * choice.can_knock_out,
        rows=rows,
        links=links,
        empty="Nothing flows from one token to another here.",
        sql=None if subject.needs_model else subject.rows.edges_sql(choice.head, layer),
        python=f"found = {subject.python}\nfound.edge_flows[found.heads.index({choice.head})]",
        everything=lambda: nullcontext((columns, listed())),
    )
