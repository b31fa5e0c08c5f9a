"""An estimate of the disk space that a sentence will take."""

from typing import NamedTuple

import numpy as np

from attnflow.core import series
from attnflow.core.network.layout import Layout
from attnflow.core.network.nodes import NodeKind
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.scores import SCORES
from attnflow.core.text.records import Record, Tokenized


class _Costs(NamedTuple):
    """Measured bytes on disk, with indexes and slack."""

    number: float  # In a series.
    network: int  # The rows of one head.
    row: int  # Of a token or word.
    node: float  # A node's flows, in numbers.
    score: float  # Likewise for a score: in JSON, a position counts as less than one,
    step: float  # for a step's score,
    edge: float  # and for an edge.


_COSTS = {
    "sqlite": _Costs(number=12.3, network=110, row=26, node=2, score=2.2, step=1.7, edge=3),
    "postgresql": _Costs(number=4.2, network=150, row=90, node=2, score=4, step=3, edge=4),
    "files": _Costs(number=3.3, network=20, row=45, node=3, score=2.5, step=2, edge=2.6),
}


def disk_bytes(spec: NetworkSpec, record: Record, pieces: Tokenized, kind: str) -> int:
    """`kind` is "sqlite", "postgresql" or "files"."""
    costs = _COSTS[kind]
    texts = (record.text, record.meta, record.source, *(word.tags for word in pieces.words))
    size = sum(map(len, filter(None, texts))) + pieces.encoding.nbytes
    size += costs.row * (3 + len(pieces.tokens) + len(pieces.words) + len(pieces.text_spans))
    size += costs.row * 2 * len(pieces.cells) + sum(len(x.content or "") for x in pieces.images)
    if pieces.error:
        return size
    to_come = spec.settings.generate or 0
    n_steps = len(pieces.answer.ids) if pieces.answer else to_come
    size += costs.row * (n_steps + to_come)
    numbers = _numbers_of_network(spec, pieces, n_steps, costs)
    n_maps = (
        len(spec.heads) * len(spec.settings.scores) if spec.settings.of_patches else 1 + n_steps
    )
    size += round(costs.number * costs.step * n_maps * len(pieces.cells))
    return size + round(len(spec.heads) * (costs.network + costs.number * numbers))


def _numbers_of_network(spec: NetworkSpec, pieces: Tokenized, n_steps: int, costs: _Costs) -> float:
    settings, n_layers = spec.settings, spec.n_layers
    n_nodes = sum(_count_nodes(spec, kind, pieces) for kind in spec.result_kinds)
    numbers: float = n_layers * len(series.LAYERS)
    if settings.joint:
        signed = 1 + len(pieces.text_spans) if spec.layout.conserved else 0
        numbers += n_layers * spec.n_heads * (len(series.LAYER_HEADS) + signed)
    numbers += costs.node * spec.n_stored_levels * n_nodes
    if settings.store == "edges":
        # In a decoder, only about half of the pairs have an edge, even between spans.
        pairs = Layout(n_layers, spec.causal).n_pairs(_count_nodes(spec, spec.kind, pieces))
        # Only the predicting span has edges in the last layer of an explanation.
        n_full = n_layers - 1 if spec.kind.summed and settings.weighting.explains else n_layers
        numbers += costs.edge * n_full * min(pairs, settings.top_edges or pairs)
    n_targets = 1 if n_steps else int(spec.nodes(pieces.encoding)["target"].sum())
    for name in settings.scores:
        numbers += costs.score * n_nodes * (n_targets if SCORES[name].by_target else 1)
    if spec.step_scores:
        numbers += costs.step * len(spec.step_scores) * _count_step_scores(spec, pieces, n_steps)
    return numbers


def _count_nodes(spec: NetworkSpec, kind: NodeKind, pieces: Tokenized) -> int:
    """An answer that is still to be written adds tokens, but no groups."""
    return kind.of_tokens(pieces.encoding).size + (
        0 if kind.summed else spec.settings.generate or 0
    )


def _count_step_scores(spec: NetworkSpec, pieces: Tokenized, n_steps: int) -> int:
    """For one method: by span, token and word."""
    count = len(pieces.text_spans) * (1 + int(pieces.encoding["answer_span"][-1]))
    if spec.has_tokens:
        length = _count_nodes(spec, spec.kind, pieces)
        most = spec.settings.top_scores or length
        n_words = len(pieces.answer.words) if pieces.answer else n_steps * 3 // 4
        count += int(np.minimum(np.arange(length - n_steps, length), most).sum())
        count += n_words * min(len(pieces.words), most)
    return count
