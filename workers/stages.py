"""The two stages of the one pipeline. `run` and the cluster both call these."""

from typing import TYPE_CHECKING

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.predictors import unpredictable
from attnflow.core.records import Attended, Batch, HeadResults, Profiles
from attnflow.core.settings import Settings
from attnflow.db.runs import RunSpec
from attnflow.flow.heads import HeadFlows, solve_heads
from attnflow.flow.measures import strongest_edges
from attnflow.flow.scores.methods import score_heads

if TYPE_CHECKING:
    from attnflow.attention.model import Model


def attend(model: "Model", run: RunSpec, batch: Batch) -> Attended:
    """The attention stage: one flat tensor for each of the run's heads."""
    tensors, explanations = model.weigh(batch.encodings, run.heads, run.settings)
    predictions = {
        sentence: (explained.prediction, explained.probability)
        for sentence, explained in zip(batch.sentences, explanations, strict=True)
        if explained and np.isfinite(explained.probability)
    }
    return Attended(tensors, predictions)


def solve(run: RunSpec, batch: Batch, head: int, tensor: Floats) -> HeadResults:
    """The flow stage: one head's tensor, to the rows that are stored for it."""
    if tensor.shape != (run.n_layers * batch.n_pairs,):
        raise ValueError(f"A tensor of {tensor.size} numbers is not batch {batch.id}'s.")
    results, start = HeadResults(head), 0
    for sentences, encodings in batch.blocks:
        count, length = encodings.shape
        stop = start + count * run.n_layers * length**2
        attention = tensor[start:stop].reshape(count, run.n_layers, length, length)
        flows = solve_heads(attention, encodings, run.settings)
        _add_rows(results, list(sentences), flows, run.settings)
        for method, scores in score_heads(attention, flows, run.settings).items():
            results.scores += [
                (sentence, method, scores.series(n).astype(np.float32))
                for n, sentence in enumerate(sentences)
                if scores.targets is None or scores.targets[n].any()
            ]
        start = stop
    return results


def _add_rows(
    results: HeadResults, sentences: list[int], flows: HeadFlows, settings: Settings
) -> None:
    """Rows of a failed sentence are written too, and deleted when its batch finishes."""
    results.failures |= {
        sentences[n]: f"head {results.head}: {why}" for n, why in flows.failures().items()
    }
    results.failures |= {
        sentences[n]: why for n, why in unpredictable(flows.encodings, settings).items()
    }
    flow, series = flows.flow, None
    totals = flows.received.sum(-1)[:, None]
    layers = np.concatenate([flows.layer_measures(), totals], axis=1, dtype=np.float32)
    if settings.store != "heads":
        nodes = np.stack([flow.nodes, flows.node_attention], axis=1, dtype=np.float32)
        series = nodes.reshape(len(nodes), 2, -1)
    values = np.where(np.isnan(flow.value), 0, flow.value)
    results.profiles.append(
        Profiles(np.array(sentences), flow.bottleneck_layer, values, layers, series)
    )

    if settings.store == "edges":
        for sentence, attention, flow in zip(
            sentences, flows.attention, flows.edge_flows, strict=True
        ):
            for layer in range(len(attention)):
                edges = strongest_edges(attention[layer], flow[layer], settings.top_edges)
                if edges.size:
                    results.edges.append((sentence, layer, edges))
