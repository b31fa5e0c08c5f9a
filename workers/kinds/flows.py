"""The main kind of job: the model gives a batch's attention, and a CPU job solves each head."""

from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.options.settings import Settings
from attnflow.core.results import Explained, Results, ResultsBuilder
from attnflow.db.database import Database
from attnflow.db.queue.answers import store_answers
from attnflow.db.results import write_predictions
from attnflow.db.runs import RunSpec
from attnflow.db.stores import store_of
from attnflow.flow.batch import add_batch
from attnflow.flow.results import add_cell_map
from attnflow.workers import answers

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model


def model_settings(run: RunSpec) -> Settings:
    return run.settings


def check_model(model: object) -> None:
    """Loading it has checked all that is needed."""


def on_model(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Answers are stored before they are explained, so that a retry explains the same tokens."""
    if run.settings.generate and batch.unanswered:
        return answers.generate(model, run, batch)
    return attend(model, run, batch)


def write(database: Database, run: RunSpec, connection: Any, results: Any) -> None:
    if isinstance(results, answers.Generated):
        store_answers(database, run, connection, *results)
    elif isinstance(results, Explained):
        write_predictions(connection, run.id, results)
        if results.steps.tables:
            store_of(database, run).replace_steps(connection, results.steps)
    else:
        store_of(database, run).write(connection, results)


def attend(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Run the model, and return one flat tensor for each of the run's heads.

    A joint network counts as one head, whose tensor holds all real heads.
    """
    spec, steps = run.network, ResultsBuilder()
    if not (run.settings.needs_task_head or spec.kind.summed or run.settings.images):
        arriving = model.start_attending(batch.encodings, spec.tensor_heads, spec.layout)
        by_head = arriving.then(lambda tensors: tensors.reshape(len(run.heads), -1))
        return ModelOutput(Explained(), by_head)
    if spec.weighs_steps:
        tensors, explanations = answers.weigh_with_steps(model, spec, batch, steps)
    else:
        tensors, explanations = model.edge_weights(spec, batch.encodings, batch.objectives)
    for sentence, each in zip(batch.sentences, explanations, strict=True):
        if each and each.cell_map:
            add_cell_map(steps, sentence, each.cell_map, each.objective)
    found = Explained(steps=steps.build())
    for sentence, encoding, each in zip(
        batch.sentences, batch.encodings, explanations, strict=True
    ):
        if each and np.isfinite(each.prediction.explained_score):
            found.predictions[sentence] = each.prediction
            if each.probabilities is not None:
                found.probabilities[sentence] = each.probabilities
            if chances := model.measure_context(encoding, each, run.settings):
                found.chances[sentence] = chances
    return ModelOutput(found, tensors.reshape(len(run.heads), -1))


def on_cpu(run: RunSpec, batch: Batch, head: int, tensor: Floats) -> Results:
    """Solve one head for all of a batch's sentences."""
    spec, rows = run.network, ResultsBuilder()
    if spec.weighs_steps:
        tensor = answers.solve_steps(spec, batch, head, tensor, rows)
    add_batch(rows, spec, batch, head, tensor)
    return rows.build()
