import json
from functools import reduce

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow import ModelError, SentenceError, SettingsError
from support.marks import sqlite_only
from support.models import TEXTS, save_model

CLASSIFIER = "AutoModelForSequenceClassification"
MASKED, CAUSAL = "AutoModelForMaskedLM", "AutoModelForCausalLM"
BOTH = {"preset": "gradient", "scores": "gradient-flow,gradient-rollout"}


def plain_gradients(folder, task, text, positions, label=None, signed=False):
    """G (layer, head, query, key), prediction and probability, straight from transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, task).from_pretrained(folder, attn_implementation="eager")
    outputs = model(**tokenizer(text, return_tensors="pt"), output_attentions=True)
    logits = outputs.logits if task == CLASSIFIER else outputs.logits[0, positions]
    chances, best = logits.double().softmax(-1), logits.argmax(-1)
    chosen = chances[range(len(best)), best if label is None else label]
    slopes = torch.autograd.grad((chosen / (1 - chosen)).log().sum(), outputs.attentions)
    weights = (torch.cat(outputs.attentions) * torch.cat(slopes)).detach().double().numpy()
    weights = weights if signed else np.maximum(weights, 0)
    spell = model.config.id2label.get if task == CLASSIFIER else tokenizer.decode
    names = ((n, spell(n).strip()) for n in best.tolist())
    prediction = " ".join(f"<token {n}>" if "\ufffd" in name else name for n, name in names)
    return weights, prediction, chances.max(-1).values.prod().item()


def scaled(weights):
    """A layer of zeros stays so."""
    sums = weights.sum((-1, -2), keepdims=True)
    return np.divide(weights * weights.shape[-1], sums, out=0 * weights, where=sums > 0)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = {0: "bad", 1: "2", 2: "good"}
    return save_model(tmp_path_factory.mktemp("classifier"), task=CLASSIFIER, id2label=labels)


@pytest.mark.parametrize(
    ("family", "task", "text", "positions", "options"),
    [
        ("bert", CLASSIFIER, TEXTS[0], [0], {}),
        ("roberta", CLASSIFIER, TEXTS[0], [0], {}),
        ("gpt2", CLASSIFIER, TEXTS[0], [6], {}),
        ("distilbert", MASKED, "The [MASK] sat on the mat.", [2], {}),
        ("bert", MASKED, "The [MASK] sat [MASK] the mat.", [2, 4], {}),
        ("llama", CAUSAL, TEXTS[0], [6], {}),
        ("gpt2", CAUSAL, TEXTS[0], [3], {"target": 3}),
    ],
)
def test_weights_and_scores_follow_their_definitions_alone_and_in_a_batch(
    model_of, family, task, text, positions, options
):
    folder, options = model_of(family, task), options | {"start_token": False}
    weights, prediction, probability = plain_gradients(folder, task, text, positions)
    mean = weights.mean(1)
    analysis = attnflow.analyze(text, folder, **BOTH, **options)
    assert (analysis.prediction, analysis.probability) == (
        prediction,
        pytest.approx(probability, rel=1e-4),
    )
    assert analysis.attention[0] == pytest.approx(scaled(mean), abs=1e-4)
    flow = attnflow.max_flow(scaled(mean).mT).nodes[:-1].sum(0)
    rolled = reduce(np.matmul, (mean + np.eye(mean.shape[-1]))[::-1])[positions]

    corpus = [text + " " + TEXTS[2], text, text.replace("mat", "cat")]
    run = attnflow.run(corpus, model=folder, **BOTH, **options)
    rows = run.to_pandas("token_scores").query("sentence == 1")
    stored = run.to_pandas("sentences").iloc[1]
    assert (stored.prediction, stored.probability) == (
        prediction,
        pytest.approx(probability, rel=1e-4),
    )
    assert sorted(set(rows.target.dropna())) == positions
    assert rows.score.to_numpy() == pytest.approx(np.append(flow, rolled), rel=1e-3, abs=1e-4)
    assert analysis.scores["gradient-flow"].values[0] == pytest.approx(flow, rel=1e-3, abs=1e-4)


def test_signed_weights_set_what_opposes_the_prediction_against_what_helps(classifier):
    mean = plain_gradients(classifier, CLASSIFIER, TEXTS[0], [0], signed=True)[0].mean(1)
    weights = mean * 3 * 9 / abs(mean).sum()
    helping, opposing = (
        attnflow.max_flow((np.maximum(part, 0) + np.eye(9)).mT / 2).nodes[:-1].sum(0)
        for part in (weights, -weights)
    )
    run = attnflow.run([TEXTS[0], TEXTS[2]], model=classifier, preset="signed")
    stored = run.to_pandas("token_scores").query("sentence == 0").score.to_numpy()
    assert stored == pytest.approx(np.append(mean.sum((0, 1)), helping - opposing), abs=1e-4)
    assert stored.min() < -0.01


def test_each_head_is_scaled_by_itself(classifier):
    weights, _, _ = plain_gradients(classifier, CLASSIFIER, TEXTS[0], [0])
    analysis = attnflow.analyze(TEXTS[0], classifier, weights="gradient", heads=[1, 2])
    assert analysis.attention == pytest.approx(scaled(weights[:, 1:3]).swapaxes(0, 1), abs=1e-4)


@pytest.mark.parametrize(("label", "number"), [("bad", 0), ("2", 1), ("good", 2), (0, 0)])
def test_a_named_class_is_explained_and_the_prediction_stays_the_models(classifier, label, number):
    weights, prediction, _ = plain_gradients(classifier, CLASSIFIER, TEXTS[0], [0], number)
    analysis = attnflow.analyze(TEXTS[0], classifier, preset="gradient", label=label)
    assert analysis.attention[0] == pytest.approx(scaled(weights.mean(1)), abs=1e-4)
    assert (analysis.prediction, analysis.settings.label) == (
        prediction,
        ["bad", "2", "good"][number],
    )


@sqlite_only
def test_a_sentence_without_a_mask_fails_alone(model_of, db):
    folder = model_of("bert", MASKED)
    run = attnflow.run(["Dogs bark!", "Dogs [MASK]!", "Hi"], db, model=folder, **BOTH)
    sentences = run.to_pandas("sentences")
    assert sentences.state.tolist() == ["failed", "done", "failed"]
    assert sentences.prediction.notna().tolist() == [False, True, False]
    assert "no mask token" in sentences.error[0]
    assert attnflow.run(["Hi"], db, model=folder, **BOTH).status().failed == 1
    with pytest.raises(SentenceError, match="no mask token"):
        attnflow.analyze("Hi", folder, **BOTH)


def test_gradients_that_are_not_numbers_fail_their_sentence(tmp_path):
    def spoil(model, tokenizer):
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("Dogs")] = torch.nan

    folder = save_model(tmp_path / "model", task=CLASSIFIER, edit=spoil)
    options = {"preset": "gradient", "scores": "gradient-rollout,shapley,pair-flow"}
    sentences = attnflow.run(TEXTS[:2], model=folder, **options).to_pandas("sentences")
    assert sentences.state.tolist() == ["done", "failed"]
    assert "NaN" in sentences.error[1]


def test_a_classifier_that_reads_another_token_than_expected_fails_the_sentence(tmp_path):
    folder = save_model(tmp_path, "gpt2", task=CLASSIFIER, pad_token_id=0)  # the end of text
    with pytest.raises(SentenceError, match="does not predict from its last token"):
        attnflow.analyze("The cat<|endoftext|>", folder, **BOTH)


def test_a_model_without_a_trained_head_is_refused(tiny, model_of, tmp_path):
    claimed = save_model(tmp_path / "claimed")
    config = json.loads((path := tmp_path / "claimed" / "config.json").read_text())
    path.write_text(json.dumps(config | {"architectures": ["BertForSequenceClassification"]}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    made_up = getattr(transformers, CLASSIFIER).from_pretrained(model_of("bert", MASKED))
    for model in (tiny, claimed, (made_up, tokenizer)):
        with pytest.raises(ModelError, match="no trained head"):
            attnflow.analyze("Dogs [MASK]", model, preset="gradient")


def test_options_that_do_not_fit_the_task_are_refused(classifier):
    for model, options, fix in [
        (classifier, {"label": "fine"}, "one of bad, 2, good"),
        (classifier, {"label": 3}, "from 0 to 2"),
        (classifier, {"target": "last"}, "no gradient reaches"),
        (classifier, {"drop": "special"}, "leave out --drop"),
        (classifier, {"versus": "fine"}, "--versus is one of bad, 2, good"),
        (classifier, {"label": 2, "versus": "2"}, "are both '2'"),
    ]:
        with pytest.raises(SettingsError, match=fix):
            attnflow.analyze(TEXTS[0], model, preset="gradient", **options)


def test_a_borrowed_model_is_explained_under_no_grad_and_left_as_it_was(classifier):
    model = getattr(transformers, CLASSIFIER).from_pretrained(classifier).train()
    tokenizer, before = (
        transformers.AutoTokenizer.from_pretrained(classifier),
        model.config.to_dict(),
    )
    with torch.no_grad():
        analysis = attnflow.analyze(TEXTS[0], model, tokenizer=tokenizer, **BOTH)
    expected = attnflow.analyze(TEXTS[0], classifier, **BOTH)
    assert analysis.attention == pytest.approx(expected.attention, abs=1e-4)
    assert (model.training, model.config.to_dict()) == (True, before)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert not model.get_input_embeddings()._forward_hooks


@pytest.mark.parametrize("task", [CAUSAL, CLASSIFIER])
def test_on_a_decoder_a_residual_leads_only_to_the_position_that_predicts(model_of, task):
    folder = model_of("gpt2", task)
    mean = plain_gradients(folder, task, TEXTS[0], [6], signed=True)[0].mean(1)
    weights = mean * 3 * 7 / abs(mean).sum()
    for target, ends in [(None, np.arange(7) == 6), ("all", None)]:
        helping, opposing = (
            attnflow.max_flow((np.maximum(part, 0) + np.eye(7)).mT / 2, ends).nodes[:-1].sum(0)
            for part in (weights, -weights)
        )
        found = attnflow.analyze(
            TEXTS[0], folder, preset="signed", target=target, start_token=False
        )
        assert found.scores["net-flow"].values[0] == pytest.approx(helping - opposing, abs=1e-3)
    assert (
        attnflow.analyze(TEXTS[0], folder, preset="gradient", residual=0.2).settings.target
        == "last"
    )
    # With no residual, only that position has any flow to give.
    default, aimed = (attnflow.analyze(TEXTS[0], folder, **BOTH, target=t) for t in (None, "last"))
    assert default.token_flows == pytest.approx(aimed.token_flows, abs=1e-6)


@pytest.mark.parametrize("weights", ["gradient", "signed"])
def test_drop_gives_a_sentence_that_loses_no_token_the_same_scale(model_of, weights):
    options = {
        "model": model_of("gpt2", CAUSAL),
        "weights": weights,
        "drop": "special",
        "start_token": False,
    }
    for text in (TEXTS[0], "<|endoftext|>" + TEXTS[0]):
        sums = attnflow.analyze(text, **options).attention.sum(-1)
        assert sums[sums > 0] == pytest.approx(1)


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_weights(classifier):
    cpu, gpu = (attnflow.analyze(TEXTS[2], classifier, device=d, **BOTH) for d in ("cpu", "cuda"))
    assert gpu.attention == pytest.approx(cpu.attention, abs=1e-3)
