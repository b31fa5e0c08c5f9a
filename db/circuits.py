"""A run's search for a circuit: its state between rounds, its sentences, and what it found.

Whoever changes any of it has locked the run.
"""

import json
import secrets
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)
from sqlalchemy import Row as TableRow

from attnflow.core.arrays import Floats
from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.search import Pruning
from attnflow.db.columns import Row
from attnflow.db.runs import RunSpec
from attnflow.db.schema import tables
from attnflow.db.schema.tables import circuit_sentences as members
from attnflow.db.schema.tables import runs, searches

_AT_ONCE = 2000  # rows


class Request(NamedTuple):
    field: str
    sizes: tuple[int, ...]
    sample: int | None
    seed: int

    def __str__(self) -> str:
        sample = f" --sample {self.sample}" if self.sample else ""
        field, sizes = shlex.quote(self.field), ",".join(map(str, self.sizes))
        return f"--counterfactual-field {field} --edges {sizes}{sample} --seed {self.seed}"

    def is_same(self, other: "Request") -> bool:
        """A field is found in any letter case."""
        return self.field.casefold() == other.field.casefold() and self[1:] == other[1:]


class Member(NamedTuple):
    sentence: int
    text_key: int = 0
    other_key: int = 0
    objective: str | None = None
    family: int = 0
    held_out: bool = False


class Stored(NamedTuple):
    request: Request
    token: str
    search: Pruning
    # Over the sentences that are through this round: a number for each edge, and then their count.
    sums: Floats

    @property
    def means(self) -> Floats:
        return np.asarray(self.sums[:-1] / self.sums[-1:])

    def is_at(self, options: Row) -> bool:
        """Whether a job with these options belongs to this very round."""
        return bool((self.token, self.search.round) == (options["token"], options["round"]))


def read_search(connection: Connection, run: RunSpec) -> Stored | None:
    if not (row := connection.execute(select(searches).filter_by(run_id=run.id)).first()):
        return None
    field, sizes, *rest = json.loads(row.request)
    request, graph = Request(field, tuple(sizes), *rest), Graph(run.n_layers, run.n_heads)
    ranked, importance = np.frombuffer(row.ranked, "<i4"), np.frombuffer(row.importance, "<f8")
    search = Pruning(graph, request.sizes, row.round, ranked, importance)
    return Stored(request, row.token, search, np.frombuffer(row.sums, "<f8"))


def begin_search(
    connection: Connection,
    run: RunSpec,
    request: Request,
    usable: Sequence[Member],
    failures: Mapping[int, str],
) -> None:
    """It takes the place of any earlier one."""
    for table in tables.CIRCUITS:
        connection.execute(delete(table).filter_by(run_id=run.id))
    fresh = {"run_id": run.id, "last_round": -1, "error": None}
    failed = ({**Member(index)._asdict(), "error": error} for index, error in failures.items())
    rows = (fresh | row for row in chain(map(Member._asdict, usable), failed))
    while some := [*islice(rows, _AT_ONCE)]:
        connection.execute(insert(members), some)
    state = _columns(Pruning.start(Graph(run.n_layers, run.n_heads), request.sizes))
    identity = {"run_id": run.id, "request": json.dumps(request), "token": secrets.token_hex(8)}
    connection.execute(insert(searches), identity | state)


def save_search(connection: Connection, run_id: int, search: Pruning) -> None:
    connection.execute(update(searches).filter_by(run_id=run_id), _columns(search))


def add_to_sums(connection: Connection, run_id: int, stored: Stored, added: Floats) -> None:
    """`added` is (sentence, edge)."""
    sums = np.append(added.sum(0, np.float64), len(added))
    numbers = (sums + stored.sums if len(stored.sums) else sums).astype("<f8").tobytes()
    connection.execute(update(searches).filter_by(run_id=run_id).values(sums=numbers))


def _columns(search: Pruning) -> dict[str, Any]:
    return {
        "round": search.round,
        "ranked": search.ranked.astype("<i4").tobytes(),
        "importance": search.importance.astype("<f8").tobytes(),
        "sums": b"",
    }


def _due(run_id: int, search: Pruning) -> ColumnElement[bool]:
    """Round 0 is for all sentences, the last two for those held out, others for the rest."""
    due = (members.c.run_id == run_id) & members.c.error.is_(None)
    if search.round:
        due &= members.c.held_out == (search.round >= search.test_round)
    return due & (members.c.last_round < search.round)


def due_sentences(connection: Connection, run_id: int, search: Pruning) -> Sequence[int]:
    """Those that have yet to go through the search's present round."""
    due = select(members.c.sentence).where(_due(run_id, search))
    return connection.scalars(due.order_by(members.c.sentence)).all()


def tick_off(
    connection: Connection, run_id: int, search: Pruning, sentences: Iterable[int]
) -> Sequence[TableRow[Any]]:
    """Mark these as through the present round. Returns the rows of those that were not yet."""
    these = _due(run_id, search) & members.c.sentence.in_(sentences)
    rows = connection.execute(select(members).where(these).order_by(members.c.sentence)).all()
    connection.execute(update(members).where(these).values(last_round=search.round))
    return rows


def change_sentences(connection: Connection, run_id: int, changes: Mapping[int, Row]) -> None:
    if changes:
        this = update(members).filter_by(run_id=run_id, sentence=bindparam("index"))
        connection.execute(this, [{"index": index, **row} for index, row in changes.items()])


def mean_gap(connection: Connection, run_id: int) -> float:
    """How far the counterfactuals move the score of the sentences that find the circuits."""
    gap = select(func.avg(members.c.score - members.c.counterfactual_score))
    return float(connection.execute(gap.filter_by(run_id=run_id, held_out=False)).scalar_one())


def leave_out(connection: Connection, run_id: int, failures: Mapping[int, str]) -> None:
    """Mark these as failed for good, unless that would leave a half with no sentence. Then the
    machine is likelier to blame, and they stay due.
    """
    usable = select(*members.c["sentence", "held_out"]).filter_by(run_id=run_id, error=None)
    halves = {half for index, half in connection.execute(usable) if index not in failures}
    if len(halves) == 2:
        change_sentences(connection, run_id, {n: {"error": error} for n, error in failures.items()})


def stalled_searches(connection: Connection) -> Sequence[int]:
    """The runs whose search is on the cluster and unfinished, with no round under way."""
    of_search = (runs.c.parent_id == searches.c.run_id) & (runs.c.kind == "circuit")
    submitted = exists().where(of_search, runs.c.on_cluster)
    ended = exists().where(tables.circuits.c.run_id == searches.c.run_id)
    stalled = submitted & ~submitted.where(runs.c.finished_at.is_(None)) & ~ended
    return connection.scalars(select(searches.c.run_id).where(stalled)).all()


def add_test(
    connection: Connection,
    run_id: int,
    sentence: int,
    scores: Mapping[int, float],
    effects: Mapping[str, float],
) -> None:
    """A held-out sentence's `scores` by size, and its `effects` by part."""
    key = {"run_id": run_id, "sentence": sentence}
    rows = [key | {"n_edges": size, "score": score} for size, score in scores.items()]
    connection.execute(insert(tables.circuit_tests), rows)
    by_part = [key | {"part": part, "effect": effect} for part, effect in effects.items()]
    connection.execute(insert(tables.circuit_effects), by_part)


def conclude(connection: Connection, run_id: int, stored: Stored) -> None:
    """Fill the tables of the circuits and of their edges, after the last round."""
    search = stored.search
    tested = [_faithfulness(connection, run_id, size) for size in search.sizes]
    best = next((each for each in tested if each.verdict == "faithful"), None)
    shared = {"run_id": run_id, "field": stored.request.field}
    rows = [shared | each._asdict() | {"recommended": each is best} for each in tested]
    connection.execute(insert(tables.circuits), rows)
    scores, falls = search.importance, stored.means
    exact = dict(zip(search.leading.tolist(), falls.tolist(), strict=True))
    best_known = np.array([exact.get(n, score) for n, score in enumerate(scores)])
    smallest = np.repeat(search.sizes, np.diff([0, *search.sizes]))
    edges = [
        {"run_id": run_id, "rank": rank, **search.graph.edge(search.ranked[n])._asdict()}
        | {"score": float(scores[n]), "exact": exact.get(n), "n_edges": int(smallest[n])}
        for rank, n in enumerate(np.lexsort((-abs(best_known), smallest)).tolist())
    ]
    connection.execute(insert(tables.circuit_edges), edges)


def _faithfulness(connection: Connection, run_id: int, size: int) -> Faithfulness:
    tests = tables.circuit_tests
    same = (tests.c.run_id == members.c.run_id) & (tests.c.sentence == members.c.sentence)
    columns = select(tests.c.score, *members.c["score", "counterfactual_score", "family"])
    mine = columns.join_from(tests, members, same).where(
        tests.c.run_id == run_id, tests.c.n_edges == size, members.c.error.is_(None)
    )
    *scores, families = zip(*connection.execute(mine.order_by(tests.c.sentence)), strict=True)
    return Faithfulness.of(size, np.array(scores), np.array(families))
