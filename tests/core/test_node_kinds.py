"""A new kind of node is one class. The model, the solver and the results need no change for it."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import attnflow
from attnflow.api.analysis import analyze_tokens
from attnflow.core.grouping import Grouping
from attnflow.core.network import spec
from attnflow.core.network.layout import SummedLayout, SummedRelevanceLayout
from attnflow.core.network.nodes import NodeKind
from attnflow.core.options.settings import Settings
from attnflow.core.results import Flat


class Couples(NodeKind):
    """Two neighbouring tokens are one node."""

    unit, summed = "couple", True

    def of_tokens(self, encoding):
        return Grouping(np.arange(len(encoding)) // 2, (len(encoding) + 1) // 2)

    def level(self, encoding):
        nodes = encoding[::2].copy()
        for flag in ("kept", "target"):
            nodes[flag] = self.of_tokens(encoding).sum(encoding[flag]) > 0
        return nodes

    def labels(self, text, pieces):
        return [" ".join(pieces.tokens[n : n + 2]) for n in range(0, len(pieces.tokens), 2)]

    def layout(self, n_layers, causal, conserved):
        return (SummedRelevanceLayout if conserved else SummedLayout)(n_layers)

    def of_answer(self, encoding):
        return Grouping(np.zeros(encoding["answer"].sum(), int), 1)

    def steps(self, encoding):
        return iter(())

    def step_lengths(self, encoding):
        return []

    def is_single_step(self, encoding):
        return True


@pytest.mark.parametrize(
    "options",
    [
        {"residual": 0.3, "scores": "solo"},
        {"preset": "explain", "heads": "joint"},
        {"preset": "explain", "heads": "joint", "answer": "the mat"},
    ],
)
def test_its_edges_are_the_sums_of_its_tokens_edges(writer, monkeypatch, options):
    monkeypatch.setitem(spec.NODE_KINDS, "couples", Couples())
    tokens = attnflow.analyze("The cat sat on the mat", writer, **options)
    network = replace(tokens.spec, settings=replace(tokens.settings, nodes="couples"))
    with tokens.origin.open(network.settings) as model:
        found = analyze_tokens(tokens.text, tokens.pieces, network, model, tokens.origin)

    members = np.eye(len(found.labels))[np.arange(len(tokens.tokens)) // 2]
    assert found.attention == pytest.approx(members.T @ tokens.attention @ members, abs=1e-4)
    targets = found.flows.encodings["target"]
    assert found.max_flow == pytest.approx(attnflow.max_flow_value(found.attention.mT, targets))
    if "relevance" in found.scores:
        summed = tokens.scores["relevance"].values @ members
        assert found.scores["relevance"].values == pytest.approx(summed, abs=1e-4)
    tables = found.results().tables
    assert Flat.of(tables["couple_flows"]).columns["flow"] == pytest.approx(
        found.flow.nodes.ravel()
    )
    assert "couple_scores" in tables and ("couple_steps" in tables) == ("answer" in options)
    assert not [name for name in tables if name.startswith(("token", "word", "span"))]


@pytest.mark.parametrize("nodes", spec.NODE_KINDS)
def test_a_network_is_the_same_in_a_solvers_process(nodes):
    network = spec.NetworkSpec(Settings.from_options(nodes=nodes, spans="sentences"), 2, 2)
    assert network.result_kinds[0] == network.kind != Couples()
    sent = pickle.loads(pickle.dumps(network))
    assert (sent.result_kinds, sent.has_tokens) == (network.result_kinds, nodes == "tokens")
