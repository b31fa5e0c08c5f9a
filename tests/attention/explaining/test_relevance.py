import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow import ModelError, SettingsError
from attnflow.attention.explaining import linear
from support import by_hand, oracles
from support.marks import sqlite_only
from support.models import HYBRIDS, TEXTS, make_tokenizer, save_model, unsettle
from support.results import select

CLASSIFIER = "AutoModelForSequenceClassification"
MASKED, CAUSAL = "AutoModelForMaskedLM", "AutoModelForCausalLM"
TEXT = TEXTS[0]


def parts_of(folder, task, label, versus):
    """Tokens (T), edges (layer, head, query, key), the residual's parts (layer, T), the score."""
    model, tokenizer = by_hand.load(folder, task)
    found = by_hand.forward(model, tokenizer(TEXT).input_ids, linear=True)
    if task == CAUSAL:
        (label,), (versus,) = (tokenizer(f" {word}").input_ids for word in (label, versus))
    score = found.logits[-1, label] - found.logits[-1, versus]
    tokens, edges, nodes = by_hand.split(found, score)
    residuals = nodes - edges.sum((1, 3))
    residuals[0] = tokens - edges[0].sum((0, 1))
    return tokens, edges, residuals, score.item()


@pytest.fixture(params=["reviewer", "writer"])
def case(request):
    folder, causal = request.getfixturevalue(request.param), request.param == "writer"
    labels = ("cat", "mat") if causal else (2, 0)
    options = {"model": folder, "preset": "explain", "label": labels[0], "versus": labels[1]}
    options["start_token"] = False
    return options, causal, *parts_of(folder, CAUSAL if causal else CLASSIFIER, *labels)


def networks(edges, residuals):
    """What helps and what opposes: (layer, query, key)."""
    return [
        np.maximum(sign * edges, 0).sum(1)
        + np.maximum(sign * residuals, 0)[..., None] * np.eye(edges.shape[-1])
        for sign in (1, -1)
    ]


@sqlite_only
def test_edges_and_scores_are_those_of_a_model_made_linear_by_hand(case, db):
    options, causal, tokens, edges, residuals, score = case
    summed = edges.sum(1, keepdims=True)
    helping, opposing = networks(summed, residuals)
    relevance = (tokens + summed.sum((0, 1, 2))) / 2
    flows = [attnflow.max_flow(each.mT) for each in (helping, opposing)]
    fed = flows[0].nodes[0] - flows[1].nodes[0]
    if causal:
        relevance[0] = summed[0, 0, :, 0].sum()
        fills = [
            f.edges[0, 0] / (c[0, :, 0] + 1e-30)
            for f, c in zip(flows, (helping, opposing), strict=True)
        ]
        fed[0] = summed[0, 0, :, 0] @ np.where(summed[0, 0, :, 0] > 0, *fills)
    else:
        relevance[1:] = (summed.sum((1, 2)) + residuals).mean(0)[1:]

    found = attnflow.analyze(TEXT, **options)
    assert found.explained_score == pytest.approx(score, abs=1e-4)
    assert found.attention[0] == pytest.approx(helping, abs=1e-4)
    assert found.signed_weights[0] == pytest.approx(helping - opposing, abs=1e-4)
    assert found.max_flow[0] == pytest.approx(oracles.lp_value(helping.mT), abs=1e-4)
    assert found.scores["relevance"].values[0] == pytest.approx(relevance, abs=1e-4)
    assert found.scores["relevance-flow"].values[0] == pytest.approx(fed, abs=1e-4)
    assert min(relevance.min(), fed.min()) < -0.01

    stored = attnflow.run([TEXTS[2], TEXT, TEXTS[1]], db, **options).to_pandas("token_scores")
    assert stored.query("sentence == 1").score.to_numpy() == pytest.approx(
        np.append(relevance, fed), abs=1e-4
    )


def test_real_heads_are_parallel_edges_and_each_head_keeps_the_residual(case):
    options, _, _, edges, residuals, _ = case
    joint = attnflow.analyze(TEXT, **options, heads="joint")
    assert joint.attention[0] == pytest.approx(networks(edges, residuals)[0], abs=1e-4)
    capacities = np.maximum(edges, 0).sum((2, 3))
    assert joint.layer_head_flows.attention == pytest.approx(capacities, abs=1e-4)
    carried = joint.flows.attended_flows()[0].sum((1, 2))
    assert joint.layer_head_flows.flow.sum(1) == pytest.approx(carried)
    summed = attnflow.analyze(TEXT, **options).scores["relevance"].values
    assert joint.scores["relevance"].values == pytest.approx(summed, abs=1e-4)
    one = attnflow.analyze(TEXT, **options, heads=[2])
    assert one.attention[0] == pytest.approx(networks(edges[:, 2:3], residuals)[0], abs=1e-4)


@pytest.mark.parametrize("versus", ["mat", None])
def test_without_biases_every_node_passes_on_what_it_gets(writer, versus):
    found = attnflow.analyze(TEXT, writer, preset="explain", label="cat", versus=versus)
    edges = found.signed_weights[0]
    assert edges[:-1].sum(-1) == pytest.approx(edges[1:].sum(-2), abs=1e-4)
    if versus:
        assert edges.sum((1, 2)) == pytest.approx([found.explained_score] * 3, abs=1e-4)


def test_a_dropped_token_loses_its_edges_and_the_others_keep_their_size(writer):
    whole, dropped = (
        attnflow.analyze(TEXT, writer, preset="explain", drop=drop) for drop in ("none", "first")
    )
    assert dropped.attention[..., 1:, 1:] == pytest.approx(whole.attention[..., 1:, 1:])
    assert not dropped.attention[..., 0].any() and dropped.scores["relevance"].values[0, 0] == 0


def random_model(kind, task=CAUSAL, **more):
    tokenizer = make_tokenizer("bare bytes" if task == CAUSAL else "wordpiece")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    sizes |= {"vocab_size": len(tokenizer), "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | more)
    model = getattr(transformers, task).from_config(config)
    with torch.no_grad():
        unsettle(model, tokenizer)
    return model, tokenizer


@pytest.mark.parametrize(
    ("kind", "task", "more"),
    [
        *((kind, CAUSAL, {}) for kind in ("gpt2", "qwen3", "gemma2", "olmo2", "gpt_neox")),
        *(
            (kind, CAUSAL, {"num_local_experts": 4, "num_experts_per_tok": 2})
            for kind in ("mixtral", "gpt_oss")
        ),
        *((kind, CAUSAL, HYBRIDS[kind]) for kind in ("lfm2", "jamba")),
        *((kind, MASKED, {}) for kind in ("roberta", "modernbert", "albert")),
        ("deberta-v2", CLASSIFIER, {}),
    ],
)
def test_the_same_rules_split_the_score_of_other_families(kind, task, more):
    model, text = random_model(kind, task, **more), "The cat [MASK] on"
    plain, split = (attnflow.analyze(text, model, preset=p) for p in ("gradient", "explain"))
    assert (split.prediction, split.explained_score) == (
        plain.prediction,
        pytest.approx(plain.explained_score, abs=1e-4),
    )
    assert split.max_flow[0] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_whose_parts_do_not_add_up_is_refused_whatever_its_rounding(dtype):
    """BLOOM's activation has a backward pass of its own."""
    with pytest.raises(ModelError, match=r"add up to [-\d.]+, not .*--weights signed"):
        attnflow.analyze(TEXT, random_model("bloom"), preset="explain", dtype=dtype)
    assert attnflow.analyze(TEXT, random_model("gpt2"), preset="explain", dtype=dtype).max_flow > 0


def test_a_split_that_goes_wrong_after_loading_is_never_stored(reviewer, monkeypatch):
    attnflow.analyze(TEXT, reviewer, preset="explain")
    monkeypatch.setattr(linear, "_ACTIVATION_LAYERS", ())
    monkeypatch.setattr(linear, "_ACTIVATIONS", set())
    with pytest.raises(attnflow.SentenceError, match="add up to"):
        attnflow.analyze(TEXT, reviewer, preset="explain")


def test_word_scores_are_sums_of_tokens_in_sql_and_in_python(reviewer, db):
    text, options = "Dogs purr, cat", {"preset": "explain", "scores": "relevance,rollout"}
    run, found = (
        attnflow.run([text], db, model=reviewer, **options),
        attnflow.analyze(text, reviewer, **options),
    )
    rows = run.to_pandas("word_scores")
    assert len(found.tokens) == 9 and len(rows) == 4 * (1 + 9)
    values = found.scores["relevance"].values[0]
    expected = [values[1], values[2:6].sum(), values[6], values[7]]
    query = "SELECT word, score FROM word_scores WHERE target IS NULL ORDER BY word_index"
    assert dict(select(db, query)) == pytest.approx(
        dict(zip(["Dogs", "purr", ",", "cat"], expected, strict=True)), abs=1e-5
    )
    assert found.word_scores["relevance"][0] == pytest.approx(expected)
    rolled = rows.query("method == 'rollout'").score.to_numpy()
    assert found.word_scores["rollout"][0].T.ravel() == pytest.approx(rolled, rel=1e-3, abs=1e-5)
    listed = {
        (r["method"], r["target"], r["word"]): r["score"]
        for r in found.to_dict()["heads"][0]["word_scores"]
    }
    assert len(listed) == len(rows)
    assert listed["relevance", None, "purr"] == pytest.approx(expected[1])


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"residual": 0.5}, "true share"),
        ({"direction": "query-to-key"}, "key-to-query"),
        ({"weights": "signed"}, "needs --weights relevance"),
        ({"preset": "heads", "versus": "good"}, "add --preset explain"),
    ],
)
def test_options_that_do_not_fit_relevance_are_refused(reviewer, options, fix):
    with pytest.raises(SettingsError, match=fix):
        attnflow.analyze(TEXT, reviewer, **{"preset": "explain"} | options)


def test_a_lone_token_follows_the_rule_for_a_decoders_first_position(writer):
    model, tokenizer = by_hand.load(writer, CAUSAL)
    made_linear = by_hand.forward(model, tokenizer("Hi").input_ids, linear=True)
    _, edges, _ = by_hand.split(made_linear, made_linear.logits[-1].softmax(-1).max().logit())
    found = attnflow.analyze("Hi", writer, preset="explain", start_token=False)
    assert found.scores["relevance"].values.tolist() == [[pytest.approx(edges[0].sum(), abs=1e-5)]]


def test_a_head_scores_only_what_goes_through_its_own_edges(tmp_path):
    def silence_head_2(model, tokenizer):
        unsettle(model, tokenizer)
        for layer in model.bert.encoder.layer:
            layer.attention.output.dense.weight[:, 12:18] = 0

    options = {
        "model": save_model(tmp_path, task=CLASSIFIER, edit=silence_head_2),
        "preset": "explain",
    }
    each, whole = (attnflow.analyze(TEXT, heads=heads, **options) for heads in ("each", "mean"))
    for scores in each.scores.values():
        assert abs(scores.values[2]).max() < 1e-6 < 1e-2 < abs(scores.values[1]).max()
    residuals = (whole.flows.residuals - whole.flows.opposing.residuals)[0].mean(0)
    heads, model = each.scores["relevance"].values.sum(0), whole.scores["relevance"].values[0]
    np.testing.assert_allclose((heads + residuals)[1:], model[1:], atol=1e-5)
