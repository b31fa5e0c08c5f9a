"""What a run keeps of its solved networks, as `Results`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from attnflow.core import series
from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch
from attnflow.core.images.cells import CellMap
from attnflow.core.network.nodes import NodeKind
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.results import NETWORKS, ResultsBuilder
from attnflow.core.text.answers import steps_by_word, strongest
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Encoding
from attnflow.core.text.words import word_grouping
from attnflow.flow.heads import HeadFlows
from attnflow.flow.measures import strongest_edges
from attnflow.flow.scores.stack import Scores
from attnflow.flow.stage import Solved, StepScores


class Networks(NamedTuple):
    """Which networks some results belong to. Each field has an entry for each network."""

    sentences: Sequence[int]
    heads: Sequence[int]
    encodings: Sequence[Encoding]
    objectives: Sequence[Objective]

    @classmethod
    def of(cls, batch: Batch, heads: Sequence[int]) -> Self:
        """As in a `Block`: one head for each of the sentences, or all the heads of a single one."""
        n_heads = len(heads)
        encodings, objectives = [*batch.encodings] * n_heads, [*batch.objectives] * n_heads
        return cls([*batch.sentences] * n_heads, [*heads] * len(batch), encodings, objectives)

    @property
    def keys(self) -> dict[str, Sequence[int]]:
        return {"sentence": self.sentences, "head": self.heads}


def add_solved(rows: ResultsBuilder, spec: NetworkSpec, networks: Networks, solved: Solved) -> None:
    """A failed network gets rows too. They are deleted when its sentence is marked as failed."""
    flows, levels = solved.flows, spec.n_stored_levels
    rows.failures |= {networks.sentences[n]: str(error) for n, error in solved.failures.items()}
    _add_measures(rows, networks, flows)
    for kind in spec.result_kinds:
        if levels:
            amounts = np.stack([flows.flow.nodes, flows.node_attention], 1)[:, :, :levels]
            _add_by_node(rows, spec, networks, kind, "flows", series.FLOWS, amounts)
        if kind.summed and flows.head_relevance is not None:
            read = flows.head_relevance[:, None]
            _add_by_node(rows, spec, networks, kind, "head_scores", series.HEAD_SCORES, read)
        for method, scores in solved.scores.items():
            _add_scores(rows, spec, networks, kind, method, scores)
    if spec.settings.of_patches:
        for method, scores in solved.scores.items():
            of_cells = scores.over_targets().values[:, networks.encodings[0]["image"]]
            _add_cell_scores(rows, networks.keys, method, of_cells)
    if spec.settings.store == "edges":
        _add_edges(rows, spec, networks, flows)
    if any(solved.steps):
        add_steps(rows, spec, networks, solved.steps)


def add_steps(
    rows: ResultsBuilder, spec: NetworkSpec, networks: Networks, steps: Iterable[StepScores]
) -> None:
    """Words and spans are summed before `--top-scores` leaves any token out."""
    most = spec.settings.top_scores
    for sentence, head, encoding, objective, by_method in zip(*networks, steps, strict=True):
        for method, scores in by_method.items():
            kept = {
                kind.unit: strongest(
                    spec.steps_by(kind, scores, encoding), None if kind.summed else most
                )
                for kind in spec.result_kinds
            }
            if spec.has_tokens:
                kept["word"] = strongest(steps_by_word(scores, objective.words), most)
            for unit, records in kept.items():
                keys = {"sentence": [sentence], "head": [head]}
                rows.add_series(f"{unit}_steps", series.STEPS, [records], **keys, method=[method])


def add_cell_map(rows: ResultsBuilder, sentence: int, found: CellMap, objective: Objective) -> None:
    """A vision-language model's map is that of all its heads together."""
    keys = {"sentence": [sentence], "head": [MEAN_HEAD]}
    _add_cell_scores(rows, keys, found.method, found.whole[None])
    if found.steps is not None:
        by_word = word_grouping(objective.words[-len(found.steps) :]).sum(found.steps, 0)
        rows.add_series(
            "cell_steps", series.STEPS, [strongest(by_word)], **keys, method=[found.method]
        )


def _add_cell_scores(
    rows: ResultsBuilder, keys: Mapping[str, Sequence[int]], method: str, values: Floats
) -> None:
    """`values` is (network, cell)."""
    records = np.stack(np.broadcast_arrays(np.arange(values.shape[1]), values), 1)
    rows.add_series(
        "cell_scores", series.CELL_SCORES, records, **keys, method=[method] * len(values)
    )


def _add_measures(rows: ResultsBuilder, networks: Networks, flows: HeadFlows) -> None:
    keys, flow = networks.keys, flows.flow
    values = np.fmax(flow.value, 0)  # 0 in the place of NaN
    rows.add(NETWORKS, **keys, bottleneck_layer=flow.bottleneck_layer, max_flow=values)
    layers = _side_by_side(getattr(flows, name)() for name in series.LAYERS)
    rows.add_series("layers", series.LAYERS, layers, **keys)
    if flows.layer_heads:
        rows.add_series("layer_heads", series.LAYER_HEADS, _side_by_side(flows.layer_heads), **keys)
    if flows.head_relevance is not None:
        signed = _side_by_side([flows.head_relevance.sum(-1)])
        rows.add_series("head_relevance", series.HEAD_RELEVANCE, signed, **keys)


def _add_by_node(
    rows: ResultsBuilder,
    spec: NetworkSpec,
    networks: Networks,
    kind: NodeKind,
    name: str,
    fields: Sequence[str],
    values: Floats,
) -> None:
    """`values` is (network, field, ..., node)."""
    records: Floats | list[Floats] = values.reshape(len(values), len(fields), -1)
    if kind != spec.kind:  # Texts of one length may differ in their number of groups.
        pairs = zip(values, networks.encodings, strict=True)
        records = [spec.sum_by(kind, *pair).reshape(len(fields), -1) for pair in pairs]
    rows.add_series(f"{kind.unit}_{name}", fields, records, **networks.keys)


def _add_scores(
    rows: ResultsBuilder,
    spec: NetworkSpec,
    networks: Networks,
    kind: NodeKind,
    method: str,
    scores: Scores,
) -> None:
    records = scores.series()
    if kind != spec.kind:
        groupings = map(kind.of_tokens, networks.encodings)
        records = [scores.summed(n, groups).series()[0] for n, groups in enumerate(groupings)]
    methods = [method] * len(records)
    rows.add_series(f"{kind.unit}_scores", series.SCORES, records, **networks.keys, method=methods)


def _add_edges(
    rows: ResultsBuilder, spec: NetworkSpec, networks: Networks, flows: HeadFlows
) -> None:
    found = strongest_edges(flows.attention, flows.edge_flows, spec.settings.top_edges)
    for matrices, edges in found:
        owners, layers = divmod(matrices, spec.n_layers)
        keys = {name: np.take(column, owners) for name, column in networks.keys.items()}
        rows.add_series(f"{spec.kind.unit}_edges", series.EDGES, edges, **keys, layer=layers)


def _side_by_side(fields: Iterable[Floats]) -> Floats:
    """From each field's (network, ...) to (network, field, record)."""
    stacked = np.array(list(fields)).swapaxes(0, 1)
    return stacked.reshape(*stacked.shape[:2], -1)
