"""The main kind of job: the model gives a batch's attention, and a CPU job solves each head."""

from collections.abc import Iterable, Iterator, Mapping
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
from attnflow.core.text.spans import sum_by_span
from attnflow.db.database import Database
from attnflow.db.queue.answers import store_answers
from attnflow.db.results import write_explained, write_results
from attnflow.db.runs import RunSpec
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import strongest_edges
from attnflow.flow.scores.stack import Scores
from attnflow.flow.stage import solve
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
        write_explained(database, connection, run.id, results)
    else:
        write_results(database, connection, run.id, results)


def attend(model: "Model", run: RunSpec, batch: Batch) -> ModelOutput:
    """Run the model, and return one flat tensor for each of the run's heads.

    A joint network counts as one head, whose tensor holds all real heads.
    """
    if not (run.settings.needs_task_head or run.settings.pooled):
        spec = run.network
        arriving = model.start_attending(batch.encodings, spec.tensor_heads, spec.layout)
        by_head = arriving.then(lambda tensors: tensors.reshape(len(run.heads), -1))
        return ModelOutput(Explained(), by_head)
    if run.network.weighs_steps:
        tensors, explanations = answers.weigh_with_steps(model, run.network, batch)
    else:
        tensors, explanations = model.edge_weights(run.network, batch.encodings, batch.objectives)
    found = Explained()
    for n, (sentence, each) in enumerate(zip(batch.sentences, explanations, strict=True)):
        if each and np.isfinite(each.prediction.explained_score):
            found.predictions[sentence] = each.prediction
            if each.probabilities is not None:
                found.probabilities[sentence] = each.probabilities
            found.answer_scores += answers.rows_from_model(run, batch, n, each)
    return ModelOutput(found, tensors.reshape(len(run.heads), -1))


def on_cpu(run: RunSpec, batch: Batch, head: int, tensor: Floats) -> HeadResults:
    """Solve one head for all of a batch's sentences, and return the rows to store."""
    results = HeadResults(head)
    if run.network.weighs_steps:
        tensor = answers.solve_steps(run, batch, tensor, results)
    for block in run.network.blocks(tensor, batch.encodings, head):
        some, solved = batch[block.sentences], solve(run.network, block)
        # Rows of a failed sentence are written too, and deleted when its batch finishes.
        results.failures |= {some.sentences[n]: str(error) for n, error in solved.failures.items()}
        _add_flows(results, run.settings, some, solved.flows)
        _add_scores(results, run.settings, some, solved.scores)
        results.answer_scores += answers.rows_from_solver(run, some, solved.steps)
    return results


def _add_flows(results: HeadResults, settings: Settings, batch: Batch, flows: HeadFlows) -> None:
    """Spans have their own columns and tables, so that no reader takes them for tokens."""
    flow, indices = flows.flow, np.array(batch.sentences)
    amounts = {"flow": flow.nodes, "attention": flows.node_attention}
    nodes = [amounts[name] for name in NODE_SERIES] if settings.store != "heads" else []
    rows: dict[str, Any] = {
        "sentence": indices,
        "bottleneck_layer": flow.bottleneck_layer,
        "max_flow": np.where(np.isnan(flow.value), 0, flow.value),
        "layers": _series(getattr(flows, name)() for name in LAYER_SERIES),
        "nodes": _series(nodes) if settings.keeps_token_flows else None,
        "layer_heads": _series(flows.layer_heads) if flows.layer_heads else None,
        "span_nodes": _series(nodes) if nodes and settings.pooled else None,
    }
    read = flows.head_relevance
    rows["head_relevance"] = None if read is None else _series([read.sum(-1)])
    rows["head_scores"] = _series([read]) if read is not None and settings.pooled else None
    if settings.spans and not settings.pooled:  # The texts' numbers of spans differ.
        for n, tokens in enumerate(batch.encodings):
            row = {name: each if each is None else each[n, None] for name, each in rows.items()}
            if nodes:
                row["span_nodes"] = _series(sum_by_span(each[n, None], tokens) for each in nodes)
            if read is not None:
                row["head_scores"] = _series([sum_by_span(read[n, None], tokens)])
            results.profiles.append(row)
    else:
        results.profiles.append(rows)
    if settings.store == "edges":
        into = results.span_edges if settings.pooled else results.edges
        into += _edges(indices, flows, settings.top_edges)


def _add_scores(
    results: HeadResults, settings: Settings, batch: Batch, scores: Mapping[str, Scores]
) -> None:
    indices, into = (
        np.array(batch.sentences),
        results.span_scores if settings.pooled else results.scores,
    )
    for method, each in scores.items():
        for networks, series in each.all_series():
            into.append({"sentence": indices[networks], "method": method, "scores": series})
            for n in networks if settings.spans and not settings.pooled else ():
                sums = each.by_span(n, batch.encodings[n])[None].astype(np.float32)
                row = {"sentence": indices[n, None], "method": method, "scores": sums}
                results.span_scores.append(row)


def _series(columns: Iterable[Floats]) -> Floats:
    stacked = np.stack(list(columns), axis=1, dtype=np.float32)
    return stacked.reshape(*stacked.shape[:2], -1)


def _edges(sentences: Ints, flows: HeadFlows, most: int | None) -> Iterator[dict[str, Any]]:
    for rows, edges in strongest_edges(flows.attention, flows.edge_flows, most):
        networks, layers = divmod(rows, flows.attention.shape[1])
        yield {"sentence": sentences[networks], "layer": layers, "edges": edges}
