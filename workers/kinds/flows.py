"""The main kind of job: the model gives a batch's attention, and a CPU job solves each head."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.core.batches import (
    LAYER_SERIES,
    NODE_SERIES,
    Batch,
    Explained,
    HeadResults,
    ModelOutput,
)
from attnflow.core.options.settings import Settings
from attnflow.db.database import Database
from attnflow.db.queue.answers import store_answers
from attnflow.db.results import write_explained, write_results
from attnflow.db.runs import RunSpec
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import strongest_edges
from attnflow.flow.stage import solve
from attnflow.workers import answers

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model


def model_settings(run: RunSpec) -> Settings:
    return run.settings


def on_model(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Answers are stored before they are explained, so that a retry explains the same tokens."""
    if run.settings.generate and batch.unanswered:
        return answers.generate(model, run, batch)
    return attend(model, run, batch)


def write(database: Database, run: RunSpec, connection: Any, results: Any) -> None:
    if isinstance(results, answers.Generated):
        store_answers(database, run, connection, *results)
    elif isinstance(results, Explained):
        write_explained(database, connection, run.id, results)
    else:
        write_results(database, connection, run.id, results)


def attend(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Run the model, and return one flat tensor for each of the run's heads.

    A joint network counts as one head, whose tensor holds all real heads.
    """
    if not run.settings.needs_task_head:
        copy = model.start_attending(batch.encodings, run.network.tensor_heads, run.network.layout)
        return ModelOutput(Explained(), copy.array.reshape(len(run.heads), -1), wait=copy.wait)
    if run.network.weighs_steps:
        tensors, explanations = answers.weigh_with_steps(model, run.network, batch)
    else:
        tensors, explanations = model.edge_weights(run.network, batch.encodings, batch.objectives)
    found = Explained()
    for sentence, each in zip(batch.sentences, explanations, strict=True):
        if each and np.isfinite(each.prediction.explained_score):
            found.predictions[sentence] = each.prediction
            if each.probabilities is not None:
                found.probabilities[sentence] = each.probabilities
            found.answer_scores += answers.rows_from_model(run, sentence, each)
    return ModelOutput(found, tensors.reshape(len(run.heads), -1))


def on_cpu(run: RunSpec, batch: Batch, head: int, tensor: Floats) -> HeadResults:
    """Solve one head for all of a batch's sentences, and return the rows to store."""
    results = HeadResults(head)
    if run.network.weighs_steps:
        tensor = answers.solve_steps(run, batch, tensor, results)
    for block in run.network.blocks(tensor, batch.encodings, head):
        sentences, objectives = batch.sentences[block.sentences], batch.objectives[block.sentences]
        flows, scores, failures, steps = solve(run.network, block)
        # Rows of a failed sentence are written too, and deleted when its batch finishes.
        results.failures |= {sentences[n]: str(error) for n, error in failures.items()}
        indices = np.array(sentences)
        results.profiles.append({"sentence": indices, **_profiles(flows, run.settings)})
        if run.settings.store == "edges":
            results.edges += _edges(indices, flows, run.settings.top_edges)
        results.scores += [
            {"sentence": indices[networks], "method": method, "scores": series}
            for method, each in scores.items()
            for networks, series in each.all_series()
        ]
        results.answer_scores += answers.rows_from_solver(run, sentences, objectives, steps)
    return results


def _profiles(flows: HeadFlows, settings: Settings) -> dict[str, Any]:
    def series(columns: Iterable[Floats]) -> Floats:
        stacked = np.stack(list(columns), axis=1, dtype=np.float32)
        return stacked.reshape(*stacked.shape[:2], -1)

    flow, keeps_nodes = flows.flow, settings.store != "heads"
    nodes = {"flow": flow.nodes, "attention": flows.node_attention}
    return {
        "bottleneck_layer": flow.bottleneck_layer,
        "max_flow": np.where(np.isnan(flow.value), 0, flow.value),
        "layers": series(getattr(flows, name)() for name in LAYER_SERIES),
        "nodes": series(nodes[name] for name in NODE_SERIES) if keeps_nodes else None,
        "layer_heads": series(flows.layer_heads) if flows.layer_heads else None,
    }


def _edges(sentences: Ints, flows: HeadFlows, most: int | None) -> Iterator[dict[str, Any]]:
    for rows, edges in strongest_edges(flows.attention, flows.edge_flows, most):
        networks, layers = divmod(rows, flows.attention.shape[1])
        yield {"sentence": sentences[networks], "layer": layers, "edges": edges}
