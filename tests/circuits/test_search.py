"""The graph, the pruning and the interval, with no model."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from attnflow import Faithfulness, SettingsError
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.naming import along_path, own_circuit
from attnflow.core.circuits.search import Pruning, best_first, importance_in

GRAPH = Graph(3, 4)


def edges_on_paths(edges, part="input"):
    """By walking each path."""
    found = set()
    for edge in (each for each in edges if each.sender == part):
        rest = edges_on_paths(edges, edge.receiver)
        if rest or edge.receiver == "logits":
            found |= {edge, *rest}
    return found


@pytest.mark.parametrize("seed", range(10))
def test_the_edges_on_whole_paths_are_those_that_a_walk_finds(seed):
    edges = np.random.default_rng(seed).choice(GRAPH.edges, 15 + 4 * seed, replace=False)
    found = {*map(GRAPH.edge, edges[GRAPH.on_whole_paths(edges)])}
    assert found == edges_on_paths([*map(GRAPH.edge, edges)])


def test_a_circuit_passes_over_strong_edges_that_lead_nowhere():
    named = [("input", "0.0", "q"), ("1.1", "logits"), ("input", "mlp 0"), ("mlp 0", "logits")]
    ranked = np.concatenate([own_circuit(GRAPH, [edge], None) for edge in named])
    assert best_first(GRAPH, ranked, 2).tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize("sizes", [(1,), (2, 3, 50), (7, 262), (262,)])
def test_circuits_are_nested_and_have_exactly_their_sizes(sizes):
    rng, search, seen = np.random.default_rng(0), replace(Pruning.start(GRAPH, sizes), round=1), {}
    while search.round < search.test_round:
        seen[len(search.edges)] = {*search.edges}
        search = search.after(rng.random(len(search.edges)))
    seen[len(search.edges)] = {*search.edges}
    assert len(search.ranked) == sizes[-1] and min(seen) == sizes[0]
    for size in sizes:
        assert len(seen[size]) == size and {*search.ranked[:size]} == seen[size]


@pytest.mark.parametrize("gap", [2, -2])
def test_pruning_leans_towards_the_texts_score_from_either_side(gap):
    slopes = np.array([1.0, -1])
    for shortfall in (0.5, -0.5):
        towards, away = importance_in(slopes * np.sign(shortfall), shortfall, gap)
        assert towards > 1 > away > 0


def test_the_interval_ends_where_students_test_rejects_and_copies_do_not_narrow_it():
    rng = np.random.default_rng(0)
    scores = rng.normal([[2], [3], [0]], 1, (3, 12))
    (circuit, text, other), found = scores, Faithfulness.of(5, scores, np.arange(12))
    for end in found.interval:
        assert ttest_1samp(circuit - other - end * (text - other), 0).pvalue == pytest.approx(0.05)
    copied = Faithfulness.of(5, np.tile(scores, 3), np.tile(np.arange(12), 3))
    assert copied.interval == pytest.approx(found.interval)


@pytest.mark.parametrize(
    ("circuit", "text", "verdict"),
    [
        ([2, 2.1, 2], [2, 2.2, 2.1], "faithful"),
        ([1, 1.1, 1], [2, 2.2, 2.1], "falls short"),
        ([3, 3.1, 3], [2, 2.2, 2.1], "overshoots"),
        ([-3, -3.1, -3], [-2, -2.2, -2.1], "overshoots"),
        ([0, 1.1, 3], [2, 2.2, 2.1], "may fall short"),
        ([2, 3.1, 6], [2, 2.2, 2.1], "may overshoot"),
        ([2, -2, 1], [2, -2, 1], "unknown"),
        ([0, 0, 0], [0, 0, 0], "unknown"),
    ],
)
def test_the_verdict(circuit, text, verdict):
    assert Faithfulness.of(5, np.array([circuit, text, [0] * 3]), np.arange(3)).verdict == verdict


def test_edges_may_be_written_in_the_ways_that_people_do():
    (number,) = own_circuit(GRAPH, [("0.1", "2.3", "q")], None)
    assert GRAPH.edge(number) == ("0.1", "2.3", "q")
    for edge in (
        ["Head 0.1", " 2.3 Q"],
        ("00.01", "2.3q", math.nan),
        {"sender": "0.1", "receiver": "2.3", "port": "q", "score": 1},
    ):
        assert own_circuit(GRAPH, [edge, edge], None).tolist() == [number]
    assert len(own_circuit(GRAPH, [("MLP0", "2.3")], None)) == 3
    assert len(own_circuit(GRAPH, None, ["0.1", "mlp 2"])) == 3 + 2 + 3


@pytest.mark.parametrize(
    ("edges", "parts"),
    [
        (None, ["0.1", "2.3 q"]),
        ([("0.1", "2.3", 0)], None),
        ([("0.1 v", "2.3")], None),
        ([{"sender": "0.1", "receiver": "2.3", "qkv": "q"}], None),
    ],
)
def test_a_port_is_never_passed_over(edges, parts):
    with pytest.raises(SettingsError):
        own_circuit(GRAPH, edges, parts)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (["1.0", "1.2"], "No edge leads from 1.0 to 1.2"),
        (["logits", "1.2"], "No edge leads"),
        (["0.0", "3.0"], "to '2.3'.*not '3.0'"),
        ([0.1, "logits"], "not 0.1"),
        (["0.0", "mlp 1 q"], "not 'mlp 1 q'"),
        (["0.0 v", "1.1"], "Only a receiver has a port"),
        (["0.0"], "a sender and a receiver"),
    ],
)
def test_a_path_that_is_none_is_refused(path, cause):
    with pytest.raises(SettingsError, match=cause):
        along_path(GRAPH, path)
