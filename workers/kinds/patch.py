"""Activation patching. Each sentence's objective has its counterfactual.

The run's options are the counterfactuals' `field`, the estimate's `steps`, how many single places
to patch for real (`n_exact`), and whether to `replace` earlier results. With the option `heads`,
the job only patches those heads exactly, in sentences that have their estimates already.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.network.removal import EVERY_POSITION, MLP
from attnflow.core.options.settings import Settings
from attnflow.db import patches
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.experiments import read_objectives
from attnflow.db.read.patched import heads_to_check
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec, lock_run, read_run
from attnflow.db.schema import tables

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.explaining.patching import Contrast, Estimates

BATCH_TOKENS = 128  # Each sentence takes dozens of passes, and a batch is stored only whole.
_MOST_CHANGED_TOKENS = 32  # Each takes a forward pass.


def model_settings(run: RunSpec) -> Settings:
    """Patching needs the model's own gradient, so a model that relevance refuses will do."""
    return replace(run.settings, weights="gradient")


def check_model(model: "GradientModel") -> None:
    from attnflow.attention.explaining.parts import check_parts

    with model.in_trial():
        check_parts(model)


def contrasts_of(model: "GradientModel", run: RunSpec, batch: Batch) -> list["Contrast"]:
    from attnflow.attention.checkpoints.task import tested_prediction
    from attnflow.attention.explaining.patching import Contrast

    predicted = tested_prediction(run.settings, model.task)
    members = zip(batch.encodings, batch.objectives, strict=True)
    return [Contrast.of(model, *each, predicted) for each in members]


def on_model(model: "GradientModel", run: RunSpec, batch: Batch) -> ModelOutput:
    from attnflow.attention.explaining.patching import estimate, exact_falls

    contrasts = contrasts_of(model, run, batch)
    if heads := run.options.get("heads"):
        places = [[layer, head, EVERY_POSITION] for layer, head in heads]
        falls = (exact_falls(model, contrast, places) for contrast in contrasts)
        return ModelOutput(dict(zip(batch.sentences, falls, strict=True)))
    rows = {}
    for n, found in enumerate(estimate(model, contrasts, run.options["steps"])):
        row = _row(model, contrasts[n], found, run.options["n_exact"])
        rows[batch.sentences[n]] = {**row, "objective": batch.objectives[n].to_json()}
    return ModelOutput(rows)


def write(database: Database, run: RunSpec, connection: Any, results: dict[int, Any]) -> None:
    assert run.parent_id
    parent = RunSpec.from_row(lock_run(connection, run.parent_id))
    # Under --replace, delete the old results when the first new ones are stored.
    if run.options.get("replace") and read_run(connection, run.id).done == 0:
        patches.forget_patches(connection, parent.id)
    patches.check_same_request(connection, parent, run.options)
    if heads := run.options.get("heads"):
        patches.add_exact_heads(connection, parent.id, heads, results)
    else:
        patches.add_patches(database, connection, parent.id, run.options, results)


def next_round(
    database: Database, parent: RunSpec, options: Row, failures: Mapping[int, str]
) -> Round | None:
    """The heads that should be exact and are not, in the sentences that lack any."""
    if "named_heads" not in options:  # Format 3 submitted it, with no second round.
        return None
    heads, lacking = heads_to_check(database, parent, options["n_exact"], options["named_heads"])
    if not (sentences := [index for index in lacking if index not in failures]):
        return None
    objectives = partial(read_objectives, database, tables.patches, parent.id)
    options = {**options, "replace": False, "heads": heads}
    return Round(
        database, parent, "patch", parent.settings, options, sentences, objectives, BATCH_TOKENS
    )


def _row(model: "GradientModel", contrast: "Contrast", found: "Estimates", n_exact: int) -> Row:
    """Patch every MLP for real, and also some parts at single positions."""
    from attnflow.attention.explaining.patching import exact_falls

    n_parts, n_tokens = found.falls.shape
    whole = np.column_stack([found.parts, np.full(n_parts, EVERY_POSITION)])
    single = np.column_stack(
        [found.parts.repeat(n_tokens, 0), np.tile(np.arange(n_tokens), n_parts)]
    )
    places = np.concatenate([whole, single])
    estimates = np.concatenate([found.falls.sum(1), found.falls.ravel()])
    is_mlp = places[:, 1] == MLP
    tested = np.concatenate([is_mlp[:n_parts], _worth_testing(single, found, contrast, n_exact)])
    exact = np.full(len(places), np.nan)
    exact[tested] = exact_falls(model, contrast, places[tested].tolist())
    # A patched MLP's gradient is not kept: for GPT-2's first, it has the wrong sign.
    estimates[tested & is_mlp] = exact[tested & is_mlp]
    layers, heads, positions = places.T
    series: Floats = np.array(  # The columns of `series.TOKEN_PATCHES`.
        [layers, np.where(is_mlp, np.nan, heads), estimates, exact, positions], np.float32
    )
    return {
        "score": found.score,
        "counterfactual_score": found.counterfactual_score,
        "parts": series[:-1, :n_parts].copy(),
        "tokens": series[:, n_parts:].copy(),
    }


def _worth_testing(single: Ints, found: "Estimates", contrast: "Contrast", n_exact: int) -> Bools:
    """The places with the largest estimates, and the first MLP at the tokens that differ. That MLP
    extends a token's embedding, so its patch is far too large for a gradient to describe.
    """
    layers, heads, positions = single.T
    first_mlp = (heads == MLP) & (layers == layers[heads == MLP].min())
    tested = first_mlp & np.isin(positions, contrast.changed[:_MOST_CHANGED_TOKENS])
    tested[np.argsort(-abs(found.falls.ravel()), kind="stable")[:n_exact]] = True
    return np.asarray(tested)
