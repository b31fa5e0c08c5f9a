from collections import defaultdict
from itertools import groupby, pairwise, product

import numpy as np
import pytest

import attnflow
from attnflow.flow.routes import strongest_routes


@pytest.mark.parametrize("seed", range(5))
def test_routes_are_the_largest_when_every_walk_is_listed(seed):
    edges = attnflow.max_flow(np.random.default_rng(seed).random((4, 3, 3)) ** 3).edges
    shares, moves = defaultdict(float), defaultdict(lambda: np.zeros((4, 4)))
    for walk in product(range(3), repeat=5):
        steps = list(enumerate(pairwise(walk)))
        share = edges[0, walk[0]].sum() / edges[0].sum()
        share *= np.prod([edges[n, a, b] / edges[n, a].sum() for n, (a, b) in steps])
        shares[path := tuple(position for position, _ in groupby(walk))] += share
        for move, layer in enumerate(n for n, (a, b) in steps if a != b):
            moves[path][move, layer] += share
    routes = strongest_routes(edges, 6)
    assert [route.positions for route in routes] == sorted(shares, key=shares.get)[:-7:-1]
    for positions, layers, share in routes:
        assert share == pytest.approx(shares[positions])
        assert list(layers) == moves[positions].argmax(1)[: len(positions) - 1].tolist()


def test_what_lingers_on_a_decoders_first_position_is_no_route():
    edges = np.array([[[3.0, 1], [0, 0]], [[0, 3], [0, 1]]])
    assert strongest_routes(edges, 5) == [((0, 1), (1,), 1)]
    assert strongest_routes(edges, 5, causal=True) == [((0, 1), (0,), 0.25)]
    assert strongest_routes(0 * edges, 5) == []
