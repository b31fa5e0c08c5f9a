"""Pair flows beside the networkx loop that they replace, and what Shapley values cost."""

import networkx as nx
import numpy as np
from networkx.algorithms.flow import edmonds_karp

import attnflow
from attnflow.core.arrays import Floats
from benchmarks.common import long_texts, race, real_heads, report

_REPEATS = 100  # Ours is too quick to time once.


def main(lines: list[str]) -> None:

    report(
        "Pair flows of preset abnar, per sentence",
        ["tokens", "to one target, ms", "networkx, ms", "x networkx", "to all targets, ms"],
        [
            [n, *_pair_flows(long_texts(lines, n, count), n)]
            for n, count in ((10, 5), (18, 3), (32, 1))
        ],
    )
    report(
        "Shapley values, per head",
        ["tokens", "ms", "in maximum flows"],
        [[n, *_shapley(real_heads(long_texts(lines, n, 1)[0], n))] for n in (8, 12, 18, 32, 64)],
    )


def _pair_flows(texts: list[str], n_tokens: int) -> list[float]:
    analyses = [
        attnflow.analyze(text, max_tokens=n_tokens, preset="abnar", device="cpu") for text in texts
    ]
    networks = [analysis.attention[0].mT.copy() for analysis in analyses]
    graphs, first = [_graph(network) for network in networks], np.arange(n_tokens) == 0
    top = (len(networks[0]), 0)

    def ours() -> list[Floats]:
        return [attnflow.pair_flows(network, first)[:, 0] for network in networks]

    def theirs() -> list[list[float]]:
        return [
            [nx.maximum_flow_value(g, (0, i), top, flow_func=edmonds_karp) for i in range(n_tokens)]
            for g in graphs
        ]

    np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-6)
    seconds = race(
        {
            "ours": lambda: [ours() for _ in range(_REPEATS)],
            "theirs": theirs,
            "all": lambda: [attnflow.pair_flows(network) for network in networks],
        }
    )
    one, loop, every = (1000 * value / len(texts) for value in seconds.values())
    return [round(one / _REPEATS, 3), round(loop), round(loop / one * _REPEATS), round(every, 2)]


def _graph(network: Floats) -> "nx.DiGraph":
    graph = nx.DiGraph()
    for (layer, i, j), capacity in np.ndenumerate(network):
        graph.add_edge((layer, i), (layer + 1, j), capacity=float(capacity))
    return graph


def _shapley(heads: Floats) -> list[float]:
    seconds = race(
        {"shapley": lambda: attnflow.shapley(heads), "one": lambda: attnflow.max_flow_value(heads)}
    )
    return [
        round(1000 * seconds["shapley"] / len(heads), 1),
        round(seconds["shapley"] / seconds["one"]),
    ]
