"""Solving one head for a whole batch of sentences, as a run's CPU job does.

A batch has a block for each length, of about a dozen short networks. Building `Solved` for each
would take half as long as solving them. So where a run wants only the flows of plain attention, a
block just goes through the kernels, and the rest is done once for the batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnflow.core import series
from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, stack_encodings
from attnflow.core.network.nodes import TOKENS
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import NETWORKS, ResultsBuilder
from attnflow.flow.measures import measure_layers, shares
from attnflow.flow.network import adjust, by_level, orient
from attnflow.flow.results import Networks, add_solved
from attnflow.flow.solve import bottleneck_layer, try_max_flow
from attnflow.flow.stage import solve
from attnflow.flow.warmup import warm_up
from attnflow.flow.weights import blocks_of


class _Kept(NamedTuple):
    """What a run keeps of a block's N networks."""

    sentences: slice
    value: Floats  # (N,)
    cut: Floats  # (N, layer)
    measures: dict[str, Floats]  # The other `series.LAYERS`, each (N, layer).
    nodes: Floats  # (N, field of `series.FLOWS`, stored level, token)


def add_batch(
    rows: ResultsBuilder, spec: NetworkSpec, batch: Batch, head: int, tensor: Floats
) -> None:
    """Solve the networks in one `head`'s `tensor`, and add their results or failures to `rows`."""
    if _wants_only_plain_flows(spec):
        blocks = [*_solve_plainly(spec, batch, tensor)]
        if not any(np.isnan(block.value).any() for block in blocks):
            _add_plainly(rows, batch, head, blocks)
            return
    for block in blocks_of(spec, tensor, batch.encodings, head):  # This also explains a failure.
        add_solved(rows, spec, Networks.of(batch[block.sentences], [head]), solve(spec, block))


def _wants_only_plain_flows(spec: NetworkSpec) -> bool:
    settings = spec.settings
    is_plain = settings.weights == "attention" and not (settings.joint or spec.sides)
    wants_more = settings.scores or settings.store == "edges" or spec.result_kinds != (TOKENS,)
    wants_more = wants_more or spec.layout.with_norms
    return is_plain and settings.solver == "closest" and not wants_more


def _solve_plainly(spec: NetworkSpec, batch: Batch, tensor: Floats) -> Iterator[_Kept]:
    warm_up()
    settings, keys_first = spec.settings, spec.settings.keys_first
    for sentences, weights in spec.layout.blocks(tensor.reshape(-1), batch.encodings):
        tokens = stack_encodings(batch.encodings[sentences])
        capacities = adjust(
            weights, tokens["kept"], settings.residual, keys_first, settings.drops, spec.triangular
        )
        flow = try_max_flow(orient(capacities, keys_first), tokens["target"], threads=True)
        attended = measure_layers(capacities, tokens["special"])
        carried = measure_layers(orient(flow.edges, keys_first), tokens["special"])
        measures = {
            "flow_entropy": carried.entropy,
            "attention_entropy": attended.entropy,
            "flow_special_share": carried.special_share,
            "attention_special_share": attended.special_share,
            "attention_total": attended.total,
        }
        nodes = np.array([flow.nodes, by_level(attended.by_key, keys_first)]).swapaxes(0, 1)
        yield _Kept(sentences, flow.value, flow.cut, measures, nodes[:, :, : spec.n_stored_levels])


def _add_plainly(rows: ResultsBuilder, batch: Batch, head: int, blocks: list[_Kept]) -> None:
    sentences, heads = np.asarray(batch.sentences), np.full(len(batch), head)
    keys = {"sentence": sentences, "head": heads}
    values = np.concatenate([block.value for block in blocks])
    cuts = np.concatenate([block.cut for block in blocks])
    rows.add(NETWORKS, **keys, bottleneck_layer=bottleneck_layer(cuts), max_flow=values)
    measures = {"cut_share": shares(cuts)}
    for name in blocks[0].measures:
        measures[name] = np.concatenate([block.measures[name] for block in blocks])
    layers = np.array([measures[name] for name in series.LAYERS]).swapaxes(0, 1)
    rows.add_series("layers", series.LAYERS, layers, **keys)
    for block in blocks:
        if block.nodes.size:
            records = block.nodes.reshape(*block.nodes.shape[:2], -1)
            own = {name: column[block.sentences] for name, column in keys.items()}
            rows.add_series("token_flows", series.FLOWS, records, **own)
