"""The two stages of the one pipeline. `run` and the cluster both call these."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.core.arrays import Floats, Ints
from attnflow.core.batches import LAYER_SERIES, NODE_SERIES, Attended, Batch, Explained, HeadResults
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import by_words, strongest
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer
from attnflow.db.runs import RunSpec
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import strongest_edges
from attnflow.flow.stage import Alone, solve_stack

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model


def answer(model: "Model", run: RunSpec, batch: Batch) -> dict[int, Answer]:
    """Before the attention stage: the model's answers, for those prompts that still need one."""
    prompts = batch.unanswered if run.settings.generate else {}
    return {n: model.write(prompt, run.settings) for n, prompt in prompts.items()}


def attend(model: "Model", run: RunSpec, batch: Batch) -> Attended:
    """The attention stage: one flat tensor for each of the run's heads. A joint one holds all.

    An answer's steps that each have weights of their own are scored here, and never travel.
    """
    alone = Alone(run.settings, run.heads, run.layout, run.maths_version)
    tensors, explanations = model.weigh(
        batch.encodings, run.weighed_heads, run.settings, run.layout, batch.objectives, alone.score
    )
    found = Explained()
    for sentence, each in zip(batch.sentences, explanations, strict=True):
        if each and np.isfinite(each.prediction.explained_score):
            found.predictions[sentence] = each.prediction
            if each.probabilities is not None:
                found.probabilities[sentence] = each.probabilities
            found.answer_scores += [
                {"sentence": sentence, "head": head, "method": method}
                | _answer_series(steps, each.objective, run.settings)
                for method, by_head in each.steps.items()
                for head, steps in zip(run.heads, by_head, strict=True)
            ]
    return Attended(tensors.reshape(len(run.heads), -1), found)


def solve(run: RunSpec, batch: Batch, head: int, tensor: Floats) -> HeadResults:
    """The flow stage: one head's tensor, to the rows that are stored for it."""
    real_heads = tensor.reshape(run.n_heads if run.settings.joint else 1, -1)
    results, blocks = HeadResults(head), run.layout.blocks(real_heads, batch.encodings)
    for (sentences, encodings), (rows, by_head) in zip(batch.blocks, blocks, strict=True):
        block = by_head.swapaxes(0, 1) if run.settings.joint else by_head[0]
        flows, scores, failures, steps = solve_stack(
            block,
            encodings,
            [head] * len(block),
            run.settings,
            run.maths_version,
            layout=run.layout,
        )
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
        results.answer_scores += [
            {"sentence": sentence, "method": method} | _answer_series(each, asked, run.settings)
            for method, found in steps.items()
            for sentence, asked, each in zip(sentences, batch.objectives[rows], found, strict=True)
        ]
    return results


def _answer_series(steps: Floats, objective: Objective, settings: Settings) -> dict[str, Any]:
    """A series with no rows is NULL."""
    written, read = objective.words[-len(steps) :], objective.words[: -len(steps)]
    n_written, n_read = (1 + max(filter(None, each), default=0) for each in (written, read))
    matrices = {"tokens": steps, "words": by_words(steps, objective.words, (n_written, n_read))}
    series = {name: strongest(each, settings.top_scores) for name, each in matrices.items()}
    return {name: each.astype(np.float32) if each.size else None for name, each in series.items()}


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
