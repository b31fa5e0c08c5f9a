"""Other solvers, each with its graph built ahead of the clock."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from attnflow.core.arrays import Floats, Ints

_UNLIMITED = 2**31 - 1


class Graph(NamedTuple):
    """The paper's equation 6, in whole numbers that cannot overflow 32 bits. No edge is empty."""

    tails: Ints
    heads: Ints
    capacities: Ints
    sink: int
    scale: float


def whole_graph(network: Floats) -> Graph:
    n_layers, n_tokens, _ = network.shape
    # No level passes more than its nodes' narrower sides do. The tighter this bound on the value,
    # the more digits the small capacities keep.
    sent, received = network.sum(2, dtype=float), network.sum(1, dtype=float)
    scale = 2**30 / np.minimum(received[:-1], sent[1:]).sum(1).min()
    whole = np.minimum(np.rint(network.ravel().astype(float) * scale), _UNLIMITED)
    layer, tail, head = np.indices(network.shape).reshape(3, -1)
    level, sink = np.arange(n_tokens), (n_layers + 1) * n_tokens + 1
    ends = np.full(n_tokens, _UNLIMITED)
    edges = (
        (0 * level, 1 + layer * n_tokens + tail, sink - 1 - level),
        (1 + level, 1 + (layer + 1) * n_tokens + head, 0 * level + sink),
        (ends, whole, ends),
    )
    tails, heads, capacities = (np.concatenate(parts).astype(np.int32) for parts in edges)
    return Graph(*(part[capacities > 0] for part in (tails, heads, capacities)), sink, scale)


def scipy_dinic(network: Floats) -> Callable[[], float]:
    graph = whole_graph(network)
    matrix = csr_array((graph.capacities, (graph.tails, graph.heads)), (graph.sink + 1,) * 2)
    return lambda: maximum_flow(matrix, 0, graph.sink, method="dinic").flow_value / graph.scale


def or_tools(network: Floats) -> Callable[[], float]:
    from ortools.graph.python.max_flow import SimpleMaxFlow  # The paper's way must not pay for it.

    graph, solver = whole_graph(network), SimpleMaxFlow()
    solver.add_arcs_with_capacity(graph.tails, graph.heads, graph.capacities.astype(np.int64))

    def solve() -> float:
        solver.solve(0, graph.sink)
        return solver.optimal_flow() / graph.scale

    return solve
