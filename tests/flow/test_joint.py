"""Real heads as parallel edges."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import attnflow
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import TOKEN
from attnflow.figures.real_heads import how_to_read
from attnflow.flow.stage import solve_sentence
from support.models import TEXTS
from support.networks import softmax

HEADS, LAYERS, TOKENS = 3, 3, 4


def through_middle_nodes(edges, targets):
    """Solve parallel `edges` (layer, kind, tail, head), each led through a node of its own.

    Every edge then counts twice in the distance, which leaves the closest flow the same.
    """
    layer, kind, tail, head = np.indices(edges.shape)
    middle, width = (kind * TOKENS + tail) * TOKENS + head, edges[0].size
    network = np.zeros((2 * LAYERS, width, width))
    network[2 * layer, tail, middle] = network[2 * layer + 1, middle, head] = edges
    flow = attnflow.max_flow(network, np.pad(targets, (0, width - TOKENS)))
    side = flow.source_side
    cut = edges * (side[2 * layer, tail] & ~side[2 * layer + 2, head])
    return flow.edges[2 * layer, tail, middle].sum((2, 3)), cut.sum((2, 3)) / flow.value


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"direction": "query-to-key"},
        {"drop": "first", "residual": 0.3},
        {"weights": "gradient", "target": "last"},
        {"weights": "signed", "residual": 0.5, "target": "all"},
    ],
    ids=str,
)
def test_each_head_has_the_flow_of_its_own_parallel_edges(options, causal):
    rng, settings = (
        np.random.default_rng(3),
        Settings.from_options(heads="joint", predictor="last", **options),
    )
    allowed = np.tri(TOKENS, dtype=bool) | (not causal)
    weights = softmax(rng, HEADS * LAYERS, TOKENS, 2, allowed).reshape(HEADS, LAYERS, TOKENS, -1)
    if settings.weighting.explains:
        weights *= rng.uniform(-settings.weighting.signed, 3, weights.shape).astype(np.float32)
    tokens = np.zeros((1, TOKENS), TOKEN)
    tokens["kept"] = kept = np.arange(TOKENS) >= (settings.drop == "first")
    tokens["target"] = targets = np.arange(TOKENS) >= 3 * (settings.target == "last")
    given = weights[..., allowed] if causal else weights
    spec = NetworkSpec(settings, LAYERS, HEADS, causal)
    found = solve_sentence(spec, given.ravel(), tokens[0]).flows.layer_heads

    edges = weights.swapaxes(0, 1).astype(float) * kept * kept[:, None]
    whole = {
        "attention": edges.sum((1, 3), keepdims=True) + ~kept[:, None],
        "gradient": edges.sum((1, 2, 3), keepdims=True) / TOKENS,
        "signed": abs(edges).sum() / TOKENS / LAYERS,
    }[settings.weights]
    edges = np.maximum(edges, 0) / whole * (1 - settings.residual)
    residual = np.broadcast_to(settings.residual * np.diag(kept), edges[:, :1].shape)
    edges = np.concatenate([edges, residual], axis=1)
    flows, cut = through_middle_nodes(edges.mT if settings.keys_first else edges, targets)
    assert found.attention[0] == pytest.approx(edges.sum((2, 3))[:, :HEADS], abs=1e-9)
    assert found.flow[0] == pytest.approx(flows[:, :HEADS], abs=1e-5)
    assert found.cut_share[0] == pytest.approx(cut[:, :HEADS], abs=1e-6)


def test_relabelling_a_layers_heads_only_relabels_their_flows(tiny):
    model, tokenizer = AutoModel.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    relabelled, n_heads = copy.deepcopy(model), model.config.num_attention_heads
    orders = [np.roll(np.arange(n_heads), layer) for layer in range(len(model.encoder.layer))]
    for layer, order in zip(relabelled.encoder.layer, orders, strict=True):
        rows = torch.arange(model.config.hidden_size).view(n_heads, -1)[order].ravel()
        own, out = layer.attention.self, layer.attention.output.dense
        for linear in (own.query, own.key, own.value):
            linear.weight.data, linear.bias.data = linear.weight[rows], linear.bias[rows]
        out.weight.data = out.weight[:, rows]

    def both(heads):
        return (
            attnflow.analyze(TEXTS[2], (m, tokenizer), heads=heads) for m in (model, relabelled)
        )

    before, after = both("joint")
    for old, new in zip(before.layer_head_flows, after.layer_head_flows, strict=True):
        assert new == pytest.approx(np.take_along_axis(old, np.array(orders), 1), abs=1e-5)
    assert np.ptp(before.layer_head_flows.flow, axis=1).max() > 0.01
    assert before.max_flow == pytest.approx(next(both("mean")).max_flow, rel=1e-6)
    before, after = both("each")
    assert abs(np.sort(before.max_flow) - np.sort(after.max_flow)).max() > 0.01


@pytest.mark.parametrize("store", ["heads", "edges"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_run_stores_what_one_sentence_shows(db, model_of, family, store):
    options = {"model": model_of(family), "heads": "joint"}
    run = attnflow.run([*TEXTS, TEXTS[2]], db, store=store, **options)
    assert set(run.to_pandas("head_flows")["head"]) == {-1}
    stored, alone = run.to_pandas("layer_head_flows"), attnflow.analyze(TEXTS[2], **options)
    for sentence in (2, len(TEXTS)):
        rows, again = stored[stored.sentence == sentence], run.analyze(sentence).layer_head_flows
        for name, expected in alone.layer_head_flows._asdict().items():
            found = rows.pivot(index="layer", columns="head", values=name).to_numpy()
            assert found == pytest.approx(expected, abs=1e-5)
            assert getattr(again, name) == pytest.approx(expected, abs=1e-5)
    assert set(run.to_pandas("layer_head_flows", head=1)["head"]) == {1}


def test_show_prints_the_maps_and_gives_them_as_json(cli, tiny):
    shared = attnflow.analyze(TEXTS[2], tiny, heads="joint").layer_head_flows
    command = ("show", TEXTS[2], "--model", tiny, "--heads", "joint")
    printed = json.loads(cli(*command, "--json").out)["layer_head_flows"]
    assert printed == {name: part.tolist() for name, part in shared._asdict().items()}
    rows = [line.split() for line in cli(*command, "--plot", "maps.png").out.splitlines()]
    for layer, flows in enumerate(shared.flow):
        assert [str(layer), *(f"{100 * flow / flows.sum():.1f}" for flow in flows)] in rows


@pytest.mark.parametrize(
    ("options", "layer", "said"),
    [
        ({}, 0, "layer 0 always tie"),
        ({"direction": "query-to-key"}, -1, "the last layer always tie"),
        ({"target": "last"}, -1, "the last layer's heads"),
        ({"drop": "special"}, 0, None),
    ],
)
def test_the_maps_say_which_ties_are_forced(tiny, options, layer, said):
    analysis = attnflow.analyze(TEXTS[2], tiny, heads="joint", **options)
    note = how_to_read(analysis.settings)
    assert (np.ptp(analysis.layer_head_flows.flow[layer]) < 1e-5) == bool(said)
    assert said in note if said else not note


def test_dinic_cannot_share_an_edge_out():
    with pytest.raises(attnflow.SettingsError, match="leave out --solver"):
        Settings.from_options(heads="joint", solver="dinic")
