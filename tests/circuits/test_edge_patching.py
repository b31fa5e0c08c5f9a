"""Edge patching, beside hooks that are written by hand."""

import numpy as np
import pytest

import attnflow
from attnflow.core.circuits.graph import Graph
from support.corpora import contrasted
from support.edges_by_hand import EdgesByHand
from support.models import FAMILIES, save_model, unsettle

ROWS, GRAPH = contrasted(6), Graph(3, 4)
TEXT, OTHER = ROWS[0].values()
ASKED = {"preset": "explain", "label": "sat", "versus": "on"}
CAUSAL = "AutoModelForCausalLM"


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param, task=CAUSAL, edit=unsettle)


def mean_score(by_hand, rows, kept):
    return np.mean([by_hand.score(row["text"], row["other"], kept) for row in rows])


def test_a_random_circuit_has_the_score_that_hooks_give(folder):
    run, by_hand = attnflow.run(ROWS, model=folder, **ASKED), EdgesByHand(folder)
    rng, scores = np.random.default_rng(0), set()
    for size in (0, 80, 200, len(GRAPH.edges)):
        edges = {*map(GRAPH.edge, rng.choice(GRAPH.edges, size, replace=False))}
        found = run.measure_circuit("other", edges)
        own, other, kept = (
            mean_score(by_hand, ROWS, each)
            for each in (lambda *_: 1, lambda *_: 0, lambda *edge, edges=edges: edge in edges)
        )
        assert (found.n_edges, found.n_sentences) == (size, 6)
        assert found[-3:] == pytest.approx((kept, own, other), abs=1e-4)
        assert found.faithfulness == pytest.approx((kept - other) / (own - other), abs=1e-3)
        scores.add(round(kept, 2))
    assert len(scores) == 4


def test_stored_scores_are_the_slopes_and_faithfulness_that_hooks_give(folder):
    run, by_hand = attnflow.run(ROWS, model=folder, **ASKED), EdgesByHand(folder)
    found = run.circuit("other", edges=(6, 20))
    held_out = [ROWS[n] for n in run.to_pandas("circuit_sentences").query("held_out").sentence]
    assert len(held_out) == 3
    for tested in found.sizes:
        edges = {(x["sender"], x["receiver"], x["port"]) for x in found.edges(tested.n_edges)}
        kept = mean_score(by_hand, held_out, lambda *edge, edges=edges: edge in edges)
        assert (len(edges), tested.score) == (tested.n_edges, pytest.approx(kept, abs=1e-4))
    for *weakened, score, _, _ in map(dict.values, found.edges(20)[::3]):

        def strength(*edge, weakened=tuple(weakened)):
            return (edge in edges) - 1e-3 * (edge == weakened)

        slope = (kept - mean_score(by_hand, held_out, strength)) * 1e3
        assert score == pytest.approx(slope, abs=5e-3, rel=2e-2)
    patched = [row for row in found.edges(20) if row["exact"] is not None]
    assert len(patched) >= 12 and "input" in {row["sender"] for row in patched}
    for *dropped, _, exact, _ in map(dict.values, patched[::3]):
        rest = edges - {tuple(dropped)}
        without = mean_score(by_hand, held_out, lambda *edge, rest=rest: edge in rest)
        assert exact == pytest.approx(kept - without, abs=1e-4)
    by_sender = run.to_pandas("circuit_edges").groupby("sender").score.sum()
    effects = run.to_pandas("circuit_effects").groupby("part").effect.mean()
    assert dict(effects) == pytest.approx(dict(by_sender), abs=1e-6)


def test_a_path_carries_the_change_along_itself_alone(folder):
    found, by_hand = attnflow.analyze(TEXT, folder, **ASKED), EdgesByHand(folder)
    whole, ours, theirs = found.explained_score, by_hand.outputs(TEXT), by_hand.outputs(OTHER)
    for sender, receiver, ports in [("0.1", "2.3", "k"), ("mlp 0", "1.0", "qkv")]:

        def kept(*edge, patched=(sender, receiver), ports=ports):
            return not (edge[:2] == patched and edge[2] in ports)

        named = f"{receiver} {ports}" if len(ports) == 1 else receiver
        fall = whole - by_hand.score(TEXT, OTHER, kept)
        assert found.patch_path(OTHER, sender, named).effect == pytest.approx(fall, abs=1e-4)
        assert abs(fall) > 1e-3

    path = {("mlp 0", "1.1", "v"), ("1.1", "mlp 2", None), ("mlp 2", "logits", None)}
    score, _ = by_hand.run(TEXT, lambda *edge: edge in path, ours, {"mlp 0": theirs["mlp 0"]})
    steps = "mlp 0", "1.1 v", "mlp 2", "logits"
    assert found.patch_path(OTHER, *steps).score == pytest.approx(score, abs=1e-4)
    assert abs(whole - score) > 1e-3
    run = attnflow.run(ROWS[:1], model=folder, **ASKED)
    assert run.patch_path("other", *steps).mean == pytest.approx(whole - score, abs=1e-4)


def save_family(folder, monkeypatch, family, **changes):
    monkeypatch.setitem(FAMILIES, family, (family, "bare bytes", FAMILIES["llama"][2]))
    return save_model(folder, family, task=CAUSAL, edit=unsettle, **changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"rotary_pct": 0.4}),
        ("gpt_neox", {"rotary_pct": 0.4, "use_parallel_residual": False}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 8}),
        ("phi3", {}),
        ("olmo", {"clip_qkv": 1.0}),
        ("gemma", {"head_dim": 8}),
        ("mixtral", {"num_local_experts": 2}),
    ],
)
def test_in_other_decoders_all_of_a_heads_edges_are_its_patch(
    tmp_path, monkeypatch, family, changes
):
    folder = save_family(tmp_path / "model", monkeypatch, family, **changes)
    run = attnflow.run(ROWS[:1], model=folder, weights="gradient", label="sat", versus="on")
    others = [edge for edge in map(GRAPH.edge, GRAPH.edges) if edge.sender != "1.2"]
    patched = run.analyze(0).patch(OTHER, heads=[(1, 2)])
    assert run.measure_circuit("other", others).score == pytest.approx(patched.score, abs=1e-4)
    assert abs(patched.effect) > 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {"head_dim": 8}, "keeping all edges does not give the text's score"),
        ("granite", {"residual_multiplier": 0.5}, "keeping all edges does not give"),
        ("olmo2", {}, "has no module ln_1 or input_layernorm"),
    ],
)
def test_a_model_that_is_no_sum_of_its_parts_is_refused(
    tmp_path, monkeypatch, family, changes, cause
):
    run = attnflow.run(ROWS, model=save_family(tmp_path / "model", monkeypatch, family, **changes))
    with pytest.raises(attnflow.ModelError, match=cause):
        run.circuit("other")
    assert run.to_pandas("circuit_sentences").empty


def test_a_model_whose_heads_read_the_text_by_another_way_is_refused(writer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, seen = AutoModelForCausalLM.from_pretrained(writer), []
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: seen.append(x))
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, x: x[0] + seen[-1])
    found = attnflow.analyze(TEXT, model, tokenizer=AutoTokenizer.from_pretrained(writer))
    with pytest.raises(attnflow.ModelError, match="by other ways than its edges"):
        found.patch_path(OTHER, "0.0", "logits")


def test_an_encoder_is_refused_before_anything_is_submitted(reviewer):
    run = attnflow.run(ROWS, model=reviewer)
    with pytest.raises(attnflow.ModelError, match=r"not a decoder.*use `attnflow patch`"):
        run.circuit("other", submit=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        {"preset": "explain", "label": "barking", "versus": "on"},
        {"preset": "explain", "label": '["sat", "on"]'},
        {"preset": "explain", "answer": " sat on"},
        {"preset": "explain", "generate": 2},
        {"heads": "joint", "start_token": False, "shuffle_words": 1},
        {"preset": "explain", "chat": True},
        {"preset": "explain", "store": "inputs", "files": "flows"},
    ],
)
def test_under_any_options_the_whole_graph_is_the_model_and_a_circuit_is_as_measured(
    chatter, options
):
    run = attnflow.run(ROWS, model=chatter, **options)
    found = run.circuit("other", edges=[40, len(GRAPH.edges)])
    small, whole = found.sizes
    close = {"abs": 0.3 if "dtype" in options else 1e-3}
    assert (whole.score, found.failures) == (pytest.approx(whole.text_score, **close), {})
    assert run.measure_circuit("other", found.edges(40))[-4:] == pytest.approx(small[-4:], **close)
    run.patch("other", exact=0)
    ours, theirs = (
        run.to_pandas(view)[["score", "counterfactual_score"]].to_numpy()
        for view in ("circuit_sentences", "counterfactuals")
    )
    assert ours == pytest.approx(theirs, **close)
