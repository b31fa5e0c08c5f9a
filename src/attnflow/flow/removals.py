"""Choosing what a knockout removes, by its flow, and a random control of the same size.

A control is only fair if it could have mattered. So it is drawn from the network's other edges that
have some weight and lead to a position that the model predicts from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnflow.core.arrays import Bools, Floats, Ints
from attnflow.core.network.removal import Removal
from attnflow.core.network.span_nodes import SPANS
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding
from attnflow.core.text.spans import text_spans
from attnflow.flow.heads import HeadFlows
from attnflow.flow.network import orient
from attnflow.flow.stage import Solved

_TIED = 5e-6  # Flows tie if they differ by less than this fraction of the largest.


class Trial(NamedTuple):
    removal: Removal
    control: Removal
    n_edges: int
    n_control_edges: int  # Fewer only where a very short text has no more.
    layer: int | None = None
    head: int | None = None
    removed_share: float | None = None  # Of a cut's capacity. The rest is the residual stream's.
    span: int | None = None

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields[2:]}


def trials(
    spec: NetworkSpec, solved: HeadFlows, what: str, top: int | None, predicting: Bools
) -> list[Trial]:
    """`what="heads"` needs a joint network. `predicting` marks the positions that predict.

    The random draw depends on the tokens alone, not on the sentence's index in its corpus.
    """
    rng = np.random.default_rng(solved.encodings["id"][0].tolist())
    if not solved.flow.value.any():  # There is nothing to rank heads or edges by.
        return [Trial(Removal(), Removal(), 0, 0)]
    if what == "heads":
        return _heads(spec, solved, top, rng)
    flows = solved.attended_flows()
    if what == "route":
        chosen = np.zeros(flows.shape, np.bool_)
        chosen.flat[_largest_first(flows)[:top]] = True
    else:
        side = solved.flow.source_side
        leaving = side[:, :-1, :, None] & ~side[:, 1:, None]
        chosen = np.asarray(orient(leaving, solved.keys_first))  # type: ignore[arg-type]
    chosen &= flows > 0
    others = _could_matter(spec, solved, predicting) & ~chosen
    control = np.array([_draw(*each, rng) for each in zip(chosen, others, strict=True)])
    trial = Trial(
        _edges(chosen, spec), _edges(control, spec), int(chosen.sum()), int(control.sum())
    )
    if what == "cut" and (capacity := solved.flow.cut.sum()) > 0:
        removed = solved.attended_capacities()[chosen].sum()
        trial = trial._replace(removed_share=min(float(removed / capacity), 1.0))
    return [trial]


def span_trials(spec: NetworkSpec, solved: Solved, encoding: Encoding, top: int) -> list[Trial]:
    """The text's `top` spans, by the first score or else by their flow. Each one's control is a
    random span outside the `top`, if there is one. An edge is a pair of tokens in a layer.
    """
    values = solved.flows.flow.nodes[:, 0]
    if solved.scores:
        values = next(iter(solved.scores.values())).over_targets().values
    values = spec.sum_by(SPANS, values, encoding).sum(0)
    later = np.arange(len(encoding), 0, -1) - encoding["answer"][-1]
    readers = later if spec.causal else np.full(len(encoding), len(encoding))
    n_edges = spec.n_layers * SPANS.of_tokens(encoding).sum(readers).astype(int)
    spans = [n for n in text_spans(encoding) if n_edges[n]]
    if spec.settings.context_field:  # Only its spans can be cited.
        spans = np.intersect1d(spans, encoding["span"][encoding["context"]]).astype(int).tolist()
    if not spans:
        return [Trial(Removal(), Removal(), 0, 0)]
    order = [spans[n] for n in _largest_first(values[spans])]
    rng, found = np.random.default_rng(encoding["id"].tolist()), []
    for span in order[:top]:
        control = rng.permutation(np.sort(order[top:]).astype(int))[:1].tolist()
        sizes = int(n_edges[span]), int(n_edges[control].sum())
        found.append(Trial(Removal(spans=(span,)), Removal(spans=(*control,)), *sizes, span=span))
    return found


def chosen_head_trials(
    spec: NetworkSpec, encoding: Encoding, heads: Sequence[Sequence[int]]
) -> list[Trial]:
    """Each control is any other head, whichever heads are tested with this one."""
    n_edges = _possible(spec, spec.nodes(encoding)).sum((1, 2)).tolist()
    places, found = np.argwhere(np.ones((spec.n_layers, spec.n_heads))), []
    for layer, head in heads:
        rng = np.random.default_rng([layer, head, *encoding["id"].tolist()])
        own = (places == (layer, head)).all(1)
        control = rng.permutation(places[~own])[:1]
        sizes = n_edges[layer], sum(n_edges[n] for n, _ in control)
        found.append(Trial(Removal(heads=places[own]), Removal(heads=control), *sizes, layer, head))
    return found


def _largest_first(flows: Floats) -> Ints:
    """Flat indices. Flows that differ only by rounding are tied, and the earlier comes first.

    >>> _largest_first(np.array([0.5, 0.5 + 1e-7, 2])).tolist()
    [2, 0, 1]
    """
    order = np.argsort(-flows, axis=None)
    gaps = -np.diff(flows.flat[order], prepend=flows.max())
    return order[np.lexsort((order, np.cumsum(gaps > _TIED * abs(flows).max())))]


def _possible(spec: NetworkSpec, encoding: Encoding) -> Bools:
    """(layer, query, key): the pairs that can attend. An answer's last token is no input."""
    pairs = np.tri(len(encoding), dtype=np.bool_) | (not spec.triangular)
    if spec.sides:
        pairs = spec.sides.edges(encoding["decoded"])
    pairs[..., -1, :] &= spec.kind.summed or not encoding["answer"][-1]
    return np.broadcast_to(pairs, (spec.n_layers, len(encoding), len(encoding)))


def _could_matter(spec: NetworkSpec, solved: HeadFlows, predicting: Bools) -> Bools:
    """(network, layer, query, key). A dropped token has no edges with weight."""
    networks = filter(None, (solved, solved.opposing))
    weighted = np.any([network.attended_capacities() > 0 for network in networks], axis=0)
    edges, reaching = _possible(spec, solved.encodings[0]) & weighted, predicting.copy()
    for layer in reversed(range(edges.shape[1])):
        edges[:, layer] &= reaching[:, None]
        reaching |= edges[:, layer].any((0, 1))
    return np.asarray(edges)


def _draw(chosen: Bools, others: Bools, rng: np.random.Generator) -> Bools:
    """Draw from `others` (layer, query, key) as many edges per layer as are `chosen`. What a layer
    cannot supply comes from the nearest layers that can.
    """
    priorities, counts = rng.random(others.shape), chosen.sum((1, 2))
    control, layers = np.zeros_like(others), np.arange(len(others))
    for distance in layers:
        for layer, source in np.argwhere(abs(layers[:, None] - layers) == distance):
            if counts[layer]:
                free = np.flatnonzero(others[source] & ~control[source])
                taken = free[np.argsort(priorities[source].flat[free])[: counts[layer]]]
                control[source].flat[taken] = True
                counts[layer] -= len(taken)
    return control


def _edges(marked: Bools, spec: NetworkSpec) -> Removal:
    """An edge of the heads' mean, or of their joint network, is removed from every head."""
    network, layer, query, key = np.nonzero(marked)
    return Removal(np.stack([layer, np.array(spec.heads)[network], query, key], -1))


def _heads(
    spec: NetworkSpec, solved: HeadFlows, top: int | None, rng: np.random.Generator
) -> list[Trial]:
    """Each control is a random head outside the `top`; if all are in it, any other head."""
    assert solved.layer_heads
    flows, n_edges = (
        solved.layer_heads.flow[0],
        _possible(spec, solved.encodings[0]).sum((1, 2)).tolist(),
    )
    places = np.argwhere(np.ones(flows.shape))
    order = _largest_first(flows)
    chosen = order[:top]
    rest = np.setdiff1d(order, chosen)
    head_trials = []
    for n in chosen:
        control = places[rng.permutation(rest if len(rest) else np.setdiff1d(order, n))[:1]]
        sizes = n_edges[places[n, 0]], sum(n_edges[layer] for layer, _ in control)
        head_trials.append(
            Trial(Removal(heads=places[[n]]), Removal(heads=control), *sizes, *places[n].tolist())
        )
    return head_trials
