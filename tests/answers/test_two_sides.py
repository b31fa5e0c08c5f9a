"""Encoder-decoders, beside plain transformers and a linear programme."""

from functools import reduce

import numpy as np
import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5LayerNorm

import attnflow
from attnflow.flow.sides import with_bypass_weight
from support import oracles
from support.models import save_model, unsettle

BOTH = "AutoModelForSeq2SeqLM"
SOURCE, ANSWER = "The cat sat on the mat.", "Dogs bark!"


@pytest.fixture(scope="module", params=["t5", "bart"])
def folder(request, translator, tmp_path_factory):
    if request.param == "t5":
        return translator
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
    return save_model(tmp_path_factory.mktemp("bart"), "bart", task=BOTH, edit=unsettle, **sizes)


def run_plainly(folder, monkeypatch, change=lambda layer, weights: weights):
    """Each layer's attention in the order in which it is made, and each step's score."""
    model = getattr(transformers, BOTH).from_pretrained(folder, attn_implementation="eager")
    tokenizer, layers, softmax = (
        transformers.AutoTokenizer.from_pretrained(folder),
        [],
        torch.softmax,
    )
    source, decoded = tokenizer(SOURCE).input_ids, [1, *tokenizer(ANSWER).input_ids[:-1]]

    def attend(scores, dim, **_):
        layers.append(change(len(layers), softmax(scores, dim)))
        return layers[-1]

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "softmax", attend)
        logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([decoded])).logits
    logits = logits[0, 1:-1].double()
    return layers, logits[range(len(logits)), decoded[2:]] - logits.mean(-1)


def as_squares(blocks):
    """(layer, head, query, key) over the source and then the decoder's tokens."""
    n_source, n_decoded = blocks[0].shape[-1], blocks[3].shape[-1]
    source, decoded = slice(n_source), slice(n_source, None)
    squares = np.zeros((7, 4, n_source + n_decoded, n_source + n_decoded))
    places = [(source, source)] * 3 + [(decoded, decoded), (decoded, source)] * 2
    for square, block, place in zip(squares, blocks, places, strict=True):
        square[:, *place] = block[0].detach()
    return squares, n_source


@pytest.mark.parametrize("residual", [0, 0.5, 0.75])
def test_the_network_runs_through_both_sides(folder, monkeypatch, residual):
    squares, n_source = as_squares(run_plainly(folder, monkeypatch)[0])
    length = squares.shape[-1]
    decoded, targets = np.arange(length) >= n_source, np.arange(length) > n_source
    targets[-1] = False

    def network(idle_weight):
        layers = []
        for layer, square in enumerate(squares.mean(1)):
            own = max(residual, 0.5) if layer in (4, 6) else residual
            diagonal = np.where(decoded == (layer >= 3), own, idle_weight)
            layers.append(((1 - own) * square + np.diag(diagonal)).T)
        return np.array(layers)

    found = attnflow.analyze(SOURCE, folder, answer=ANSWER, preset="abnar", residual=residual)
    assert found.caveat is None and found.settings.encoder_layers == 3
    assert found.flows.attention_without_bypass[0].mT == pytest.approx(network(0), abs=1e-5)
    assert found.max_flow[0] == pytest.approx(oracles.lp_value(network(1e4), targets), abs=1e-4)
    rollout = reduce(np.matmul, network(1))[:, targets].T
    assert np.nan_to_num(found.answer_scores["rollout"][0]) == pytest.approx(rollout, abs=1e-5)
    alone, last = [], np.arange(length) == length - 2
    for token in range(length - 1):
        fed = network(1e4)
        fed[0, np.arange(length) != token] = 0
        alone.append(oracles.lp_value(fed, last))
    shares = found.answer_scores["pair-flow"][0, -1, :-1]
    assert shares == pytest.approx(np.divide(alone, sum(alone)), abs=1e-4)


@pytest.mark.parametrize("options", [{"preset": "explain"}, {"preset": "gradient"}, {"heads": 2}])
def test_no_ample_edge_limits_the_flow_or_lies_in_the_cut(folder, options):
    found = attnflow.analyze(SOURCE, folder, answer=ANSWER, **options)
    capacities, targets = found.attention[0].mT, found.flows.encodings["target"][0]
    ample = found.flows.idle[0, ..., None] & np.eye(len(targets), dtype=bool)
    assert found.max_flow[0] > 0.01
    assert found.max_flow[0] == pytest.approx(
        oracles.lp_value(np.where(ample, 1e5, capacities), targets), rel=1e-5
    )
    cut = oracles.cut_by_layer(np.where(ample, 1e5, capacities), found.flow.source_side[0])
    assert cut == pytest.approx(found.flow.cut[0]) and cut.sum() == pytest.approx(found.max_flow[0])
    assert oracles.closeness_gap(capacities, found.flow.edges[0], targets) < 1e-4
    layer = found.attention[0, 4][~ample[4]]
    assert found.flows.attention_entropy()[0, 4] == pytest.approx(oracles.entropy(layer))


def test_relevance_is_that_of_a_t5_made_linear_by_hand(translator, monkeypatch):
    found = attnflow.analyze(SOURCE, translator, answer=ANSWER, preset="explain")

    def norm(self, x):
        return (
            self.weight * x * (x.detach().square().mean(-1, True) + self.variance_epsilon).rsqrt()
        )

    monkeypatch.setattr(T5LayerNorm, "forward", norm)
    layers, steps = run_plainly(translator, monkeypatch, lambda _, x: x.detach().requires_grad_())
    whole = 0
    for step, score in enumerate(steps):
        slopes = torch.autograd.grad(score, layers, retain_graph=True)
        edges, n_source = as_squares([a * b for a, b in zip(layers, slopes, strict=True)])
        crossing = edges[3:].sum((0, 1, 2))[:n_source]
        assert found.answer_scores["relevance"][0, step, :n_source] == pytest.approx(
            crossing, abs=1e-4
        )
        whole = whole + edges.sum(1)
    signed, apart = found.signed_weights[0], ~np.eye(len(found.tokens), dtype=bool)
    assert found.explained_score == pytest.approx(steps.sum().item(), abs=1e-4)
    assert signed[:, apart] == pytest.approx(whole[:, apart], abs=1e-4)
    # T5 has no biases, so a node passes on what it gets, and the encoder what the decoder reads.
    arriving, leaving = signed.sum(-1), signed.sum(-2)
    assert arriving[3:-1, n_source:] == pytest.approx(leaving[4:, n_source:], abs=1e-3)
    assert arriving[:2, :n_source] == pytest.approx(leaving[1:3, :n_source], abs=1e-3)
    assert arriving[2, :n_source] == pytest.approx(whole[3:].sum((0, 1))[:n_source], abs=1e-3)


def test_a_knockout_reaches_all_three_kinds_of_attention(folder, monkeypatch):
    found = attnflow.analyze(SOURCE, folder, answer=ANSWER, preset="explain")
    n = int((~found.flows.encodings["decoded"][0]).sum())

    def remove(layer, weights):
        places = {1: (slice(None), 2, 3), 3: (1, 2, 1), 6: (slice(None), 1, 2), 4: (3,)}
        kept = torch.ones_like(weights)
        kept[0][places.get(layer, slice(0))] = 0
        return weights * kept

    before, after = (run_plainly(folder, monkeypatch, *each)[1].sum() for each in ([], [remove]))
    removed = found.knockout([(1, 2, 3), (3, 1, n + 2, n + 1), (6, n + 1, 2)], [(4, 3)])
    assert removed.effect == pytest.approx((before - after).item(), abs=1e-4)
    assert abs(removed.effect) > 0.01


def test_without_an_answer_only_the_encoder_runs(translator):
    answered = attnflow.analyze(SOURCE, translator, answer=ANSWER)
    alone = attnflow.analyze(SOURCE, translator)
    n = len(alone.tokens)
    assert alone.caveat.startswith("Only its encoder runs") and alone.answer is None
    assert alone.attention == pytest.approx(answered.attention[:, :3, :n, :n], abs=1e-5)


def test_a_loaded_model_serves_and_is_left_as_it_was(translator):
    model = getattr(transformers, BOTH).from_pretrained(translator)
    loaded = model, transformers.AutoTokenizer.from_pretrained(translator)
    ours, theirs = (
        attnflow.analyze(SOURCE, each, generate=3, preset="explain")
        for each in (translator, loaded)
    )
    assert theirs.answer_scores["relevance"] == pytest.approx(
        ours.answer_scores["relevance"], abs=1e-4, nan_ok=True
    )
    assert all(weight.requires_grad for weight in model.parameters())
    encoder = transformers.T5EncoderModel.from_pretrained(translator)
    with pytest.raises(attnflow.ModelError, match="no trained head"):
        attnflow.analyze(SOURCE, (encoder, loaded[1]), generate=3)


def test_a_layer_that_the_flow_bypasses_has_no_entropy_of_rounding_errors(translator):
    found = attnflow.analyze(
        "cat purrs", translator, answer="Dogs", preset="gradient", special_tokens=False
    )
    carried = with_bypass_weight(found.edge_flows, found.flows.idle, 0).sum((2, 3))[0]
    assert 0 < carried[3] < 1e-8 < 1 < carried[2]
    for measure in (found.flows.flow_entropy(), found.flows.flow_special_share()):
        assert np.isnan(measure[0]).tolist() == (carried < 1e-8).tolist()
