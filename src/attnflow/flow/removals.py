"""What a sentence's flows say matters, each beside a random control of the same size."""

from typing import NamedTuple

import numpy as np

from attnflow.core.arrays import Bools
from attnflow.core.removal import Removal
from attnflow.core.sides import Sides
from attnflow.flow.network import orient
from attnflow.flow.sentence import SentenceFlows


class Trial(NamedTuple):
    removal: Removal
    control: Removal
    n_edges: int
    layer: int | None = None
    head: int | None = None


def trials(found: SentenceFlows, what: str, top: int | None, seed: int) -> list[Trial]:
    """`heads` takes a joint network."""
    rng = np.random.default_rng(seed)
    possible = _possible(found)
    if what == "heads":
        return _heads(found, top, possible.sum((1, 2)).tolist(), rng)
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
    random = np.zeros(chosen.shape, np.bool_)
    counts = chosen.sum((2, 3))
    for network, layer in np.argwhere(counts):
        # Others first: in a short text, edges drawn from all would often be the chosen ones.
        places = rng.permutation(np.flatnonzero(possible[layer]))
        places = places[np.argsort(chosen[network, layer].flat[places], kind="stable")]
        random[network, layer].flat[places[: counts[network, layer]]] = True
    return [Trial(_edges(chosen, found), _edges(random, found), int(counts.sum()))]


def _possible(found: SentenceFlows) -> Bools:
    """(layer, query, key). An answer's last token is never read."""
    encoding, shape = found.flows.encodings[0], found.attention.shape[1:]
    pairs = np.tri(len(encoding), dtype=np.bool_) | (not found.causal)
    if depth := found.settings.encoder_layers:
        pairs = Sides.of(shape[0], depth).edges(encoding["decoded"])
    pairs[..., -1, :] &= not encoding["answer"][-1]
    return np.broadcast_to(pairs, shape)


def _edges(marked: Bools, found: SentenceFlows) -> Removal:
    """An edge of the heads' mean, or of their joint network, is removed from every head."""
    network, layer, query, key = np.nonzero(marked)
    return Removal(np.stack([layer, np.array(found.heads)[network], query, key], -1))


def _heads(
    found: SentenceFlows, top: int | None, n_edges: list[int], rng: np.random.Generator
) -> list[Trial]:
    assert found.layer_head_flows
    flows = found.layer_head_flows.flow
    places = np.argwhere(np.ones(flows.shape))
    # Heads that carry the same must not be ranked by their rounding errors.
    order = np.argsort(-flows.astype(np.float32), axis=None, kind="stable")[:top]
    return [
        Trial(
            Removal(heads=places[[n]]),
            Removal(heads=places[[rng.integers(len(places))]]),
            n_edges[places[n, 0]],
            *places[n].tolist(),
        )
        for n in order
    ]
