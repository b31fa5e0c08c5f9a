"""What a sentence's flows say matters, each beside a random control of the same size.

A control is only fair if it could have mattered. So it is drawn from the network's other edges that
have some weight and lead to a position that the model predicts from.
"""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools
from attnflow.core.network.removal import Removal
from attnflow.core.network.sides import Sides
from attnflow.flow.network import orient
from attnflow.flow.sentence import SentenceFlows


class Trial(NamedTuple):
    removal: Removal
    control: Removal
    n_edges: int
    n_control_edges: int  # Fewer only where a very short text has no more.
    layer: int | None = None
    head: int | None = None
    removed_share: float | None = None  # Of a cut's capacity. The rest is the residual stream's.


def trials(found: SentenceFlows, what: str, top: int | None, predicting: Bools) -> list[Trial]:
    """`heads` takes a joint network. `predicting` marks the positions that the model predicts from.

    The draw depends on the tokens alone, and not on where the sentence stands in its corpus.
    """
    rng = np.random.default_rng(found.flows.encodings["id"][0].tolist())
    if what == "heads":
        return _heads(found, top, rng)
    flows = found.flows.attended_flows()
    if what == "route":
        order = np.argsort(-flows, axis=None, kind="stable")[:top]
        chosen = np.zeros(flows.shape, np.bool_)
        chosen.flat[order] = True
    else:
        side = found.flow.source_side
        leaving = side[:, :-1, :, None] & ~side[:, 1:, None]
        chosen = np.asarray(orient(leaving, found.settings.keys_first))  # type: ignore[arg-type]
    chosen &= flows > 0
    others = _could_matter(found, predicting) & ~chosen
    control = np.array([_draw(*each, rng) for each in zip(chosen, others, strict=True)])
    trial = Trial(
        _edges(chosen, found), _edges(control, found), int(chosen.sum()), int(control.sum())
    )
    if what == "cut" and (capacity := found.flow.cut.sum()) > 0:
        removed = found.flows.attended_capacities()[chosen].sum()
        trial = trial._replace(removed_share=min(float(removed / capacity), 1.0))
    return [trial]


def _possible(found: SentenceFlows) -> Bools:
    """(layer, query, key): what attention may join. An answer's last token is never read."""
    encoding, shape = found.flows.encodings[0], found.attention.shape[1:]
    pairs = np.tri(len(encoding), dtype=np.bool_) | (not found.causal)
    if depth := found.settings.encoder_layers:
        pairs = Sides.of(shape[0], depth).edges(encoding["decoded"])
    pairs[..., -1, :] &= not encoding["answer"][-1]
    return np.broadcast_to(pairs, shape)


def _could_matter(found: SentenceFlows, predicting: Bools) -> Bools:
    """(network, layer, query, key). A dropped token has no edges with weight."""
    networks = filter(None, (found.flows, found.flows.opposing))
    weighted = np.any([network.attended_capacities() > 0 for network in networks], axis=0)
    edges, reaching = _possible(found) & weighted, predicting.copy()
    for layer in reversed(range(edges.shape[1])):
        edges[:, layer] &= reaching[:, None]
        reaching |= edges[:, layer].any((0, 1))
    return np.asarray(edges)


def _draw(chosen: Bools, others: Bools, rng: np.random.Generator) -> Bools:
    """As many of the `others` (layer, query, key) as are `chosen` in each layer. What a layer
    cannot supply comes from the nearest layers that can.
    """
    lots, counts = rng.random(others.shape), chosen.sum((1, 2))
    control, layers = np.zeros_like(others), np.arange(len(others))
    for distance in layers:
        for layer, source in np.argwhere(abs(layers[:, None] - layers) == distance):
            if counts[layer]:
                free = np.flatnonzero(others[source] & ~control[source])
                taken = free[np.argsort(lots[source].flat[free])[: counts[layer]]]
                control[source].flat[taken] = True
                counts[layer] -= len(taken)
    return control


def _edges(marked: Bools, found: SentenceFlows) -> Removal:
    """An edge of the heads' mean, or of their joint network, is removed from every head."""
    network, layer, query, key = np.nonzero(marked)
    return Removal(np.stack([layer, np.array(found.heads)[network], query, key], -1))


def _heads(found: SentenceFlows, top: int | None, rng: np.random.Generator) -> list[Trial]:
    """A control is a head outside the `top`. If all are in that, it is any other head."""
    assert found.layer_head_flows
    flows, n_edges = found.layer_head_flows.flow, _possible(found).sum((1, 2)).tolist()
    places = np.argwhere(np.ones(flows.shape))
    # Heads that carry the same must not be ranked by their rounding errors.
    order = np.argsort(-flows.astype(np.float32), axis=None, kind="stable")
    chosen = order[:top]
    rest = np.setdiff1d(order, chosen)
    found_trials = []
    for n in chosen:
        control = places[rng.permutation(rest if len(rest) else np.setdiff1d(order, n))[:1]]
        sizes = n_edges[places[n, 0]], sum(n_edges[layer] for layer, _ in control)
        found_trials.append(
            Trial(Removal(heads=places[[n]]), Removal(heads=control), *sizes, *places[n].tolist())
        )
    return found_trials
