"""Activation patching of every head and MLP. Each sentence's objective has its counterfactual.

The run's options are the counterfactuals' `field`, the estimate's `steps`, how many parts to patch
for real (`n_exact`), and whether to `replace` earlier results.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.network.removal import EVERY_POSITION, MLP
from attnflow.core.options.settings import Settings
from attnflow.db import patches
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, lock_run, read_run

if TYPE_CHECKING:
    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.explaining.patching import Contrast, Estimates


def model_settings(run: RunSpec) -> Settings:
    """Patching needs the model's own gradient, so a model that relevance refuses will do."""
    return replace(run.settings, weights="gradient")


def check_model(model: "GradientModel") -> None:
    from attnflow.attention.explaining.parts import check_parts

    check_parts(model)


def on_model(model: "GradientModel", run: RunSpec, batch: Batch) -> ModelOutput:
    from attnflow.attention.checkpoints.task import tested_prediction
    from attnflow.attention.explaining.patching import Contrast, estimate

    predicted = tested_prediction(run.settings, model.task)
    members = zip(batch.encodings, batch.objectives, strict=True)
    contrasts = [Contrast.of(model, *each, predicted) for each in members]
    found = zip(
        batch.sentences, contrasts, estimate(model, contrasts, run.options["steps"]), strict=True
    )
    return ModelOutput({n: _row(model, *each, run.options["n_exact"]) for n, *each in found})  # type: ignore[call-arg,arg-type]


def write(database: Database, run: RunSpec, connection: Any, results: dict[int, Row]) -> None:
    assert run.parent_id
    parent = RunSpec.from_row(lock_run(connection, run.parent_id))
    # Under --replace, delete the old results when the first new ones are stored.
    if run.options["replace"] and read_run(connection, run.id).done == 0:
        patches.forget_patches(connection, parent.id)
    request = {name: run.options[name] for name in patches.REQUEST}
    patches.check_same_request(connection, parent, request)
    patches.add_patches(database, connection, parent.id, request, results)


def _row(model: "GradientModel", contrast: "Contrast", found: "Estimates", n_exact: int) -> Row:
    """The largest parts are patched at all positions, and the largest single positions alone."""
    n_parts, n_tokens = found.falls.shape
    positions = np.tile(np.arange(n_tokens), n_parts)
    whole = np.column_stack([found.parts, np.full(n_parts, EVERY_POSITION)])
    single = np.column_stack([found.parts.repeat(n_tokens, 0), positions])
    return {
        "score": found.score,
        "counterfactual_score": found.counterfactual_score,
        "parts": _series(model, contrast, whole, found.falls.sum(1), n_exact)[:-1],
        "tokens": _series(model, contrast, single, found.falls.ravel(), n_exact),
    }


def _series(
    model: "GradientModel", contrast: "Contrast", places: Any, estimates: Floats, n_exact: int
) -> Floats:
    """The columns of `TOKEN_PATCH_SERIES`."""
    from attnflow.attention.explaining.patching import patched

    exact, largest = (
        np.full(len(places), np.nan),
        np.argsort(-abs(estimates), kind="stable")[:n_exact],
    )
    if n_exact:
        (intact, *after), _ = patched(model, contrast, [[], *places[largest, None].tolist()])
        exact[largest] = [intact.explained_score - each.explained_score for each in after]
    layers, heads, positions = places.T
    return np.array(
        [layers, np.where(heads == MLP, np.nan, heads), estimates, exact, positions], np.float32
    )
