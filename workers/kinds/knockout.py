"""A knockout: remove what each sentence's flows say matters, and measure the fall in its score.

The run's options are `what` to remove, how many (`top`) or which `heads`,
and whether to `replace` earlier results.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attnflow.core.arrays import Bools, Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.network.removal import CHOSEN_HEADS, Removal
from attnflow.core.options.settings import Settings
from attnflow.core.results import NETWORKS
from attnflow.core.text.records import Encoding
from attnflow.db import knockouts
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.results import mark_failures
from attnflow.db.runs import RunSpec, lock_run, read_run
from attnflow.db.stores import store_of
from attnflow.errors import SentenceError, SolverError
from attnflow.flow.removals import Trial, chosen_head_trials, span_trials, trials
from attnflow.flow.stage import solve_sentence

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel


class _Result(NamedTuple):
    max_flows: Floats | None  # Computed again, to be checked against the stored ones.
    rows: list[Row]


def model_settings(run: RunSpec) -> Settings:
    return run.settings


def check_model(model: object) -> None:
    """Loading it has checked all that is needed."""


def on_model(model: "GradientModel", run: RunSpec, batch: Batch) -> ModelOutput:
    """Test a batch. Each sentence's result is its rows, or the reason why it failed."""
    from attnflow.attention.checkpoints.task import tested_prediction
    from attnflow.attention.explaining.experiments import predict_without

    spec, what, top = run.network, run.options["what"], run.options["top"]
    predicted = tested_prediction(spec.settings, model.task)
    tensors: list[Any] = [None] * len(batch)
    if what != CHOSEN_HEADS:
        weights, _ = model.edge_weights(spec, batch.encodings, batch.objectives)
        tensors = spec.by_sentence(weights, batch.encodings)
    results: dict[int, _Result | str] = {}
    planned, variants = {}, []
    for n, (index, tensor) in enumerate(zip(batch.sentences, tensors, strict=True)):
        try:
            scorer = model.scorer_for(batch.encodings[n], batch.objectives[n], predicted)
            scorer.require_prediction()
            _, tried = planned[index] = _plan(run, tensor, *scorer.sentence[:2])
        except (SentenceError, SolverError) as error:
            results[index] = str(error)
            continue
        # The intact sentence goes first: with no --label, its prediction is the one predicted.
        removals = [Removal(), *(side for each in tried for side in (each.removal, each.control))]
        variants += [(scorer, removal) for removal in removals]
    scores = (each.explained_score for each in predict_without(model, variants, predicted))
    for index, (max_flows, tried) in planned.items():
        intact = next(scores)
        rows: list[Row] = [
            trial.columns()
            | {"rank": trial.layer * run.n_heads + trial.head if what == CHOSEN_HEADS else rank}  # type: ignore[operator]
            | {"top": top, "effect": intact - next(scores), "control": intact - next(scores)}
            for rank, trial in enumerate(tried)
        ]
        results[index] = _Result(max_flows, rows)
    return ModelOutput(results)


def _plan(
    run: RunSpec, tensor: Floats, encoding: Encoding, predicting: Bools
) -> tuple[Floats | None, list[Trial]]:
    """A sentence's maximum flows, if they are needed, and what to remove from it."""
    spec, what, top = run.network, run.options["what"], run.options["top"]
    if what == CHOSEN_HEADS:
        return None, chosen_head_trials(spec, encoding, run.options["heads"])
    solved = solve_sentence(spec, tensor, encoding)
    if what == "spans":
        return solved.flows.flow.value, span_trials(spec, solved, encoding, top)
    predicting = spec.kind.of_tokens(encoding).sum(predicting) > 0
    return solved.flows.flow.value, trials(spec, solved.flows, what, top, predicting)


def write(database: Database, run: RunSpec, connection: Any, results: dict[int, Any]) -> None:
    assert run.parent_id
    parent, what = RunSpec.from_row(lock_run(connection, run.parent_id)), run.options["what"]
    failures = {index: each for index, each in results.items() if isinstance(each, str)}
    # Check the recomputed flows against the stored ones, unless --what heads changed the network.
    same = run.settings.heads == parent.settings.heads and what != CHOSEN_HEADS
    if same and (solved := sorted(results.keys() - failures)):
        for index, stored in _stored_max_flows(database, connection, parent, solved).items():
            if reason := run.network.mismatch_with_stored(results[index].max_flows, stored):
                failures[index] = reason
    mark_failures(connection, run.id, failures)
    if sound := results.keys() - failures:
        # Under --replace, delete the old results when the first new ones are stored.
        if run.options["replace"] and read_run(connection, run.id).done == 0:
            knockouts.forget_knockouts(connection, parent.id, what)
        knockouts.check_same_top(connection, parent, what, run.options["top"])
        for index in sorted(sound):
            knockouts.add_knockouts(connection, parent.id, index, what, results[index].rows)


def next_round(
    database: Database, parent: RunSpec, options: Row, failures: Mapping[int, str]
) -> None:
    """One round does it all."""


def _stored_max_flows(
    database: Database, connection: Any, run: RunSpec, sentences: Sequence[int]
) -> dict[int, dict[int, float]]:
    """By sentence and head."""
    found: dict[int, dict[int, float]] = {}
    for row in store_of(database, run).read(connection, sentences, ()).tables[NETWORKS].to_pylist():
        found.setdefault(row["sentence"], {})[row["head"]] = row["max_flow"]
    return found
