"""One side of a cut as the solver gathers it, against NumPy's indexing."""

import numba
import numpy as np
import pytest

from attnflow.flow.closest.balance import new_balance
from attnflow.flow.closest.edges import find_supply
from attnflow.flow.closest.gather import Divided, gather_side
from attnflow.flow.maxflow.cut import SINK, SOURCE


@numba.njit
def gather(state, network, which):
    find_supply(network.capacity, network.side, network.supply)
    gather_side(state, network, which)


def free_edges(state):
    """The tiles as one matrix, from every node to every node."""
    starts, firsts, heads, *_ = state.system
    edges = np.zeros((starts[-1], starts[-1]))
    for i in range(0, starts[-1], 4):
        for tile in range(firsts[i // 4], firsts[i // 4 + 1]):
            edges[i : i + 4, heads[tile] : heads[tile] + 4] += state.free[tile].reshape(4, 4)
    return edges


@pytest.mark.parametrize("which", [SOURCE, SINK])
@pytest.mark.parametrize("n_tokens", [1, 3, 8, 13])
@pytest.mark.slow
def test_a_side_has_its_own_edges_and_the_supplies_of_the_cut(n_tokens, which):
    rng, n_layers, width = np.random.default_rng(n_tokens), 6, -(-n_tokens // 4) * 4
    capacity = np.triu(rng.random((n_layers, n_tokens, n_tokens)))
    side = np.where(rng.random((n_layers + 1, width)) < 0.5, SOURCE, SINK)
    side[0], side[3], side[-1] = SOURCE, SOURCE, SINK
    state = new_balance(n_layers, width, np.empty(n_layers * width**2), np.zeros(1, np.int64))
    network = Divided(capacity, side, np.zeros_like(side), np.zeros_like(side), 1.0, 1.0, 1.0)
    gather(state, network, which)

    starts, sides = state.system.starts, side[:, :n_tokens]
    members = [np.flatnonzero(level == which)[::-1] for level in sides]
    nodes = [start + np.arange(len(level)) for start, level in zip(starts, members, strict=True)]
    nodes[0], nodes[-1] = np.arange(len(members[0])) % 4, np.arange(len(members[-1])) % 4
    edges, supply = np.zeros((starts[-1], starts[-1])), np.zeros(starts[-1])
    cut = capacity * (sides[:-1, :, None] > sides[1:, None, :])
    for layer in range(n_layers):
        within = capacity[layer][np.ix_(members[layer], members[layer + 1])]
        np.add.at(edges, np.ix_(nodes[layer], nodes[layer + 1]), within)
    for level in range(1, n_layers):
        supply[nodes[level]] = (cut[level - 1].sum(0) - cut[level].sum(1))[members[level]]
    assert free_edges(state) == pytest.approx(edges)
    assert state.supply[: starts[-1]] == pytest.approx(supply)
