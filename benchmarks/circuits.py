"""python -m benchmarks.circuits [TASK...]

The faithfulness of GPT-2's circuits, as `attnflow circuit` finds them and as its rivals do. All use
the same sentences to find a circuit, and the same others to measure it. The method was chosen on
the sentences of seeds 0 to 6, so these have another.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import attnflow
from attnflow.attention.circuits.edge_patching import EdgePatcher
from attnflow.attention.circuits.layers import find_layers
from attnflow.attention.circuits.stream import PatchedStream, recording
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.patching import Contrast
from attnflow.core.arrays import Floats, Ints
from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.relatives import Keys, families_of
from attnflow.core.circuits.search import Pruning, best_first
from attnflow.core.text.records import Record
from benchmarks.common import report
from benchmarks.processes import scratch
from examples.counterfactuals import agreement, ioi

MODEL, _SENTENCES, _SIZES, _STEPS = "openai-community/gpt2", 64, (32, 65, 162, 325, 650), 5
EXPLAINED = {"preset": "explain", "label_field": "label", "versus_field": "versus"}
_TASKS = {
    "repeated": (ioi, "swapped"),
    "agreement": (agreement, "swapped"),
    "new": (ioi, "new_names"),
}


def main(tasks: Sequence[str]) -> None:
    for task in tasks or _TASKS:
        make, field = _TASKS[task]
        with scratch() as folder:
            records = [*make(_SENTENCES, seed=7)]
            run = attnflow.run(records, folder / "flows.db", model=MODEL, **EXPLAINED)
            found = run.circuit(field, edges=_SIZES, progress=False)
            rows = [["attnflow", *map(_cell, found.sizes)], *_rivals(run, records, field)]
        report(f"{task}: faithfulness (95% interval), and miss", ["", *map(str, _SIZES)], rows)
        into = [row for row in found.edges(_SIZES[-1]) if row["receiver"] == "9.9"]
        print("Into 9.9:", *("{sender} {port} from {n_edges};".format(**row) for row in into))


def _cell(found: Faithfulness) -> str:
    return f"{found.faithfulness:.2f} ({found.low:.2f} to {found.high:.2f}) {found.miss:.2f}"


def _rivals(run: attnflow.Run, records: list[Any], field: str) -> Iterator[list[str]]:
    members = run.to_pandas("circuit_sentences").query("error.isna()")
    first = run.analyze(0)
    with first.origin.open(first.settings) as model:
        halves: dict[bool, list[Contrast]] = {False: [], True: []}
        for n, held_out in zip(members.sentence, members.held_out, strict=True):
            halves[held_out].append(contrast_of(model, run.analyze(n), records[n][field]))
        finding, testing = (sorted(each, key=_length) for each in halves.values())
        families = families_of([_keys(each) for each in testing])
        patcher = EdgePatcher(model)
        graph, layers = patcher.graph, find_layers(model.stack, model.dtype, model.device)
        scores = np.mean([_eap_ig(model, graph, layers, each) for each in finding], 0)
        flows = (_closest_flow(graph, each) for each in (abs(scores), scores.clip(0)))
        by_score, by_flow, by_positive = (
            graph.edges[np.argsort(-x)] for x in (abs(scores), *flows)
        )
        pruned = _prune_by_size_alone(patcher, finding)
        rivals = {
            "pruning by mean slope": [pruned[:size] for size in _SIZES],
            "largest EAP-IG scores": [by_score[:size] for size in _SIZES],
            "the same, on whole paths": [_whole(graph, by_score, size) for size in _SIZES],
            "maximum flow, of their sizes": [_whole(graph, by_flow, size) for size in _SIZES],
            "the same, of the positive": [_whole(graph, by_positive, size) for size in _SIZES],
        }
        for name, circuits in rivals.items():
            own, other, *by_size = patcher.scores(testing, circuits).T
            tested = [np.array([each, own, other]) for each in by_size]
            yield [name, *(_cell(Faithfulness.of(0, x, families)) for x in tested)]


def contrast_of(model: Any, found: attnflow.Analysis, other: str) -> Contrast:
    (pieces,) = found.origin.tokenizer(found.settings).tokenize([Record(other)])
    objective = found.objective._replace(counterfactual=(*pieces.encoding["id"].tolist(),))
    return Contrast.of(model, found.encoding, objective, found.settings)


def _keys(contrast: Contrast) -> Keys:
    own, other = (hash(each.sentence.encoding["id"].tobytes()) for each in contrast)
    return own, other


def _length(contrast: Contrast) -> int:
    return len(contrast.scorer.sentence.encoding)


def _whole(graph: Graph, ranked: Ints, size: int) -> Ints:
    return ranked[best_first(graph, ranked, size)[:size]]


def _eap_ig(model: Any, graph: Graph, layers: Any, contrast: Contrast) -> Floats:
    """Hanna et al. (2024): each sender's whole change, times the mean gradient at the receiver on
    the line between the two texts' embeddings.
    """
    rows, slopes, whole_change = PassInputs([contrast.scorer]), [], None
    with torch.no_grad(), recording(*layers) as reference:
        other = model.trace(PassInputs([contrast.other])).embedded
    for step in range(_STEPS):
        with PatchedStream(*layers, reference, graph.mask(graph.edges)) as stream:
            trace = model.trace(rows, lambda own, step=step: own.lerp(other, step / _STEPS))
            whole_change = stream.changes = whole_change if step else stream.changes.detach()
            contrast.scorer.score(trace.outputs[0]).backward()
        slopes.append(stream.slopes.sum(0).numpy().ravel()[graph.edges])
    return np.mean(slopes, 0)


def _closest_flow(graph: Graph, capacities: Floats) -> Floats:
    """Each edge's flow from the input to the logits. The solver takes layers, so each stage is a
    level, and a sender's flow is carried up the levels with room for all that it has yet to send.
    Edges between the same two parts share their flow by capacity.
    """
    senders, receivers = graph.ends(graph.edges)
    layers, n_parts = graph.stages[receivers] - 1, len(graph.parts)
    network = np.zeros((graph.stages[-1], n_parts, n_parts))
    np.add.at(network, (layers, senders, receivers), capacities)
    sent = network.sum(-1)
    to_send = sent[::-1].cumsum(0)[::-1] - sent
    has_run = graph.stages <= np.arange(len(network))[:, None]
    np.einsum("lii->li", network)[...] = np.maximum(to_send, 0) * has_run
    flow = attnflow.max_flow(network, np.arange(n_parts) == n_parts - 1).edges
    filled = np.divide(flow, network, out=np.zeros_like(flow), where=network > 0)
    return capacities * filled[layers, senders, receivers]


def _prune_by_size_alone(patcher: EdgePatcher, finding: Sequence[Contrast]) -> Ints:
    """An edge's importance is the size of its mean slope."""
    search = replace(Pruning.start(patcher.graph, _SIZES), round=1)
    while search.round < search.test_round:
        weighed = patcher.weigh(finding, search.edges, search.strengths)
        search = search.after(abs(np.mean([each.slopes for each in weighed], 0)))
    return search.ranked


if __name__ == "__main__":
    main(sys.argv[1:])
