"""One round of the search for a circuit; see `core/circuits/search.py`.

A round's options carry its circuit, so a worker needs nothing else. Each batch adds its sentences'
numbers to the round's sums. Whoever finds that no sentence is left prunes, and starts the next.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.search import Pruning, importance_in
from attnflow.db import circuits as store
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.experiments import read_objectives
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec, lock_run
from attnflow.db.schema import tables
from attnflow.workers.kinds.patch import contrasts_of
from attnflow.workers.kinds.patch import model_settings as model_settings

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel

_BATCH_TOKENS = 256  # So that even a few dozen sentences are shared among workers.


class _Result(NamedTuple):
    score: float
    by_edge: Floats  # The slopes; in the last round, the falls without the leading edges.
    by_size: Sequence[float] = ()  # In the test: the score in each circuit.


def check_model(model: "GradientModel") -> None:
    from attnflow.attention.circuits.edge_patching import EdgePatcher

    EdgePatcher(model)


def on_model(model: "GradientModel", run: RunSpec, batch: Batch) -> ModelOutput:
    from attnflow.attention.circuits.edge_patching import EdgePatcher

    patcher, contrasts = EdgePatcher(model), contrasts_of(model, run, batch)
    search = _search_in(run.options, patcher.graph)
    results: list[Any]
    if search.round == 0:
        scores = patcher.scores(contrasts).tolist()
        results = [  # By now each objective has its label.
            {"score": own, "counterfactual_score": other, "objective": x.scorer.objective.to_json()}
            for x, (own, other) in zip(contrasts, scores, strict=True)
        ]
    elif search.round < search.test_round:
        results = [_Result(*x) for x in patcher.weigh(contrasts, search.edges, search.strengths)]
    elif search.round == search.test_round:
        smaller = [search.ranked[:size] for size in search.sizes[:-1]]
        by_size = patcher.scores(contrasts, smaller)[:, 2:].tolist()
        largest = patcher.weigh(contrasts, search.ranked)
        results = [_Result(*x, [*y, x.score]) for x, y in zip(largest, by_size, strict=True)]
    else:
        without = [np.delete(search.ranked, place) for place in run.options["leading"]]
        in_each = patcher.scores(contrasts, [search.ranked, *without])[:, 2:]
        results = [_Result(each[0], each[0] - each[1:]) for each in in_each]
    return ModelOutput(dict(zip(batch.sentences, results, strict=True)))


def write(database: Database, run: RunSpec, connection: Any, results: dict[int, Any]) -> None:
    """Only the sentences that are still due count, so a repeated job adds nothing twice."""
    assert run.parent_id
    parent = RunSpec.from_row(lock_run(connection, run.parent_id))
    stored = store.read_search(connection, parent)
    if not (stored and stored.is_at(run.options)):
        return
    search = stored.search
    if not (due := store.tick_off(connection, parent.id, search, results)):
        return
    if search.round == 0:
        store.change_sentences(
            connection, parent.id, {x.sentence: results[x.sentence] for x in due}
        )
        return
    added = []
    for row in due:
        found: _Result = results[row.sentence]
        if search.round < search.test_round:
            added.append(importance_in(found.by_edge, row.score - found.score, run.options["gap"]))
        else:
            added.append(found.by_edge)
        if found.by_size:
            scores = dict(zip(search.sizes, found.by_size, strict=True))
            store.add_test(connection, parent.id, row.sentence, scores, _by_part(search, found))
    store.add_to_sums(connection, parent.id, stored, np.array(added))


def _by_part(search: Pruning, found: _Result) -> dict[str, float]:
    """The sum of the slopes of each sender's edges."""
    senders, _ = search.graph.ends(search.ranked)
    effects = np.bincount(senders, found.by_edge)
    return {search.graph.parts[n]: float(effects[n]) for n in np.unique(senders)}


def next_round(
    database: Database, parent: RunSpec, options: Row, failures: Mapping[int, str]
) -> Round | None:
    """None once the search is over. If its sentences have all failed, it is the same round."""
    if not (due := database.transact(_advance, parent, options, failures)):
        return None
    objectives = partial(read_objectives, database, tables.circuit_sentences, parent.id)
    return Round(database, parent, "circuit", parent.settings, *due, objectives, _BATCH_TOKENS)


def _advance(
    connection: Any, parent: RunSpec, options: Row, failures: Mapping[int, str]
) -> tuple[dict[str, Any], Sequence[int]] | None:
    """End the rounds that no sentence is left for. Returns the next's options and sentences."""
    lock_run(connection, parent.id)
    stored = store.read_search(connection, parent)
    if stored and failures and stored.is_at(options):
        store.leave_out(connection, parent.id, failures)
    while stored and not (search := stored.search).is_over:
        if sentences := store.due_sentences(connection, parent.id, search):
            gap = store.mean_gap(connection, parent.id) if search.round else None
            return _options_of(stored) | {"gap": gap}, sentences
        if search.round == search.last_round:
            store.conclude(connection, parent.id, stored)
        stored = stored._replace(search=search.after(stored.means), sums=np.empty(0))
        store.save_search(connection, parent.id, stored.search)
    return None


def _options_of(stored: store.Stored) -> dict[str, Any]:
    search = stored.search
    ranked = search.ranked.astype("<i4").tobytes() if len(search.importance) else b""  # Else all.
    return {
        "field": stored.request.field,
        "token": stored.token,
        "sizes": search.sizes,
        "round": search.round,
        "n_rounds": search.last_round,
        "ranked": b64encode(ranked).decode(),
        "leading": search.leading.tolist() if search.round == search.last_round else [],
    }


def _search_in(options: Row, graph: Graph) -> Pruning:
    """All of it that a job needs."""
    ranked = np.frombuffer(b64decode(options["ranked"]), "<i4")
    search = replace(Pruning.start(graph, tuple(options["sizes"])), round=options["round"])
    return replace(search, ranked=ranked) if len(ranked) else search
