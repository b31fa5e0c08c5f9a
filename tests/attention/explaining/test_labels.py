"""Labels that are token ids, and sets of labels."""

import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch

import attnflow
from attnflow import SentenceError, SettingsError
from support import by_hand
from support.models import save_model, unsettle
from support.reading import records

CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
PLAIN = {"preset": "explain", "start_token": False}


@pytest.fixture(scope="module")
def loaded(writer):
    return by_hand.load(writer, CAUSAL)


def log_probability(loaded, text, *words):
    """Of any of these next words, in plain transformers."""
    model, tokenizer = loaded
    length, each = len(tokenizer(text).input_ids), []
    for word in words:
        ids = tokenizer(text + word).input_ids
        logs = model(torch.tensor([ids])).logits[0, length - 1 : -1].double().log_softmax(-1)
        each.append(logs[range(len(logs)), ids[length:]].sum())
    return torch.stack(each).logsumexp(0).item()


def id_of(loaded, word):
    (id_,) = loaded[1](word).input_ids
    return id_


def test_token_ids_are_scored_as_their_tokens_from_every_format(writer, loaded):
    expected = log_probability(loaded, "The", " cat") - log_probability(loaded, "The", " mat")
    cat, mat = id_of(loaded, " cat"), id_of(loaded, " mat")
    frame = pd.DataFrame({"text": "The", "good": [cat, None], "bad": [[mat], [mat]]})
    frame.to_csv("a.csv"), frame.to_parquet("a.parquet")
    options = {"model": writer, "label_field": "good", "versus_field": "bad", **PLAIN}
    for corpus in ("a.csv", "a.parquet"):
        stored = attnflow.run(corpus, label_ids=True, **options).to_pandas("sentences")
        assert stored.explained_score[0] == pytest.approx(expected, abs=1e-4)
        assert (stored.explained[0], stored.error[1]) == ("cat", "its good is missing")


@pytest.mark.parametrize("cell", [12, "12", 12.0, [12, 13]])
def test_a_column_of_numbers_is_refused_on_a_language_model(writer, cell):
    rows = [{"text": "The cat", "next": cell}]
    for call in (attnflow.run, attnflow.evaluate):
        more = {"preset": "explain"} if call is attnflow.run else {}
        with pytest.raises(SettingsError, match=r"holds numbers.*--label-ids.*--literal-labels"):
            call(rows, model=writer, label_field="next", **more)
    assert not Path("attnflow.db").exists()


def test_numerals_are_words_if_that_is_said_or_if_other_labels_are_words(writer, loaded):
    rows = [{"text": "2+2=", "next": 4}, {"text": "The", "next": "cat"}]
    options = {"model": writer, "label_field": "next", "versus": "5", **PLAIN}
    expected = log_probability(loaded, "2+2=", "4") - log_probability(loaded, "2+2=", "5")
    for corpus, literal in ((rows, False), (rows[:1], True)):
        run = attnflow.run(corpus, literal_labels=literal, **options)
        assert run.to_pandas("sentences").explained_score[0] == pytest.approx(expected, abs=1e-4)


def test_a_fields_label_and_answer_keep_the_space_in_front_of_them():
    rows = [{"text": "2+2=", "a": " 4"}, {"text": "Hi", "a": [" 4"]}, {"text": "Hi", "a": "[1, 2]"}]
    assert [r.label for r in records(rows, label_field="a")] == [" 4", " 4", '["[1, 2]"]']
    assert records(rows[:1], answer_field="a")[0].answer == " 4"


@pytest.mark.parametrize(
    ("label", "versus", "counted"),
    [
        (["cat", "mat"], ["sat"], None),
        (["cat", "purrs", "hasn't"], ["mat", "haven't"], None),
        (["cat", "cat", "cats", "mat"], ["sat"], ["cat", "mat"]),  # " cats" begins with " cat".
    ],
)
def test_a_set_is_scored_by_its_summed_probability(writer, loaded, label, versus, counted):
    first, second = (
        log_probability(loaded, "The", *(f" {word}" for word in words))
        for words in (counted or label, versus)
    )
    found = attnflow.analyze("The", writer, label=label, versus=versus, **PLAIN)
    assert found.explained_score == pytest.approx(first - second, abs=1e-4)
    alone = attnflow.analyze("The", writer, label=label, **PLAIN)
    assert alone.explained_score == pytest.approx(first - math.log1p(-math.exp(first)), abs=1e-4)


def test_a_sets_gradients_are_those_of_plain_transformers(writer, loaded):
    model, tokenizer = loaded
    label, versus = (
        [id_of(loaded, w) for w in words] for words in ([" on", " mat"], [" the", "."])
    )
    outputs = model(**tokenizer("The cat sat", return_tensors="pt"), output_attentions=True)
    logits = outputs.logits[0, -1]
    score = logits[label].logsumexp(0) - logits[versus].logsumexp(0)
    slopes = torch.autograd.grad(score, outputs.attentions)
    by_key = (torch.cat(outputs.attentions) * torch.cat(slopes)).mean(1).sum((0, 1))
    options = PLAIN | {"preset": "signed", "label": label, "versus": versus, "label_ids": True}
    found = attnflow.analyze("The cat sat", writer, **options)
    assert (found.explained, found.explained_versus) == ("on | mat", "the | .")
    assert found.scores["net-attention"].values[0] == pytest.approx(by_key.detach(), abs=1e-4)


def test_sets_are_stored_and_then_knocked_out_patched_and_evaluated(writer, loaded, db, cli):
    row = {"text": "The cat sat", "other": "The mat sat", "good": ["on", "purrs"], "bad": ["the"]}
    own, other = (
        log_probability(loaded, text, " on", " purrs") - log_probability(loaded, text, " the")
        for text in (row["text"], row["other"])
    )
    pd.DataFrame([row]).to_csv("a.csv")
    fields = {"label_field": "good", "versus_field": "bad", "start_token": False}
    run = attnflow.run("a.csv", db, model=writer, preset="explain", **fields)
    assert run.to_pandas("sentences").explained_score[0] == pytest.approx(own, abs=1e-4)
    assert run.patch("other").scores[:, 0] == pytest.approx([own, other], abs=1e-4)
    run.knockout(heads="1.2")
    typed = attnflow.analyze(row["text"], writer, label=row["good"], versus="the", **PLAIN)
    effect = typed.knockout(heads=[(1, 2)]).effect
    assert run.to_pandas("knockouts").effect[0] == pytest.approx(effect, abs=1e-4)
    assert abs(effect) > 1e-3
    by_field = attnflow.evaluate([row], writer, methods="occlusion", **fields)
    labels = {"label": row["good"], "versus": "the", "start_token": False}
    as_typed = attnflow.evaluate([row], writer, methods="occlusion", **labels)
    assert by_field.to_list() == as_typed.to_list()
    command = ["show", row["text"], "--model", writer, "--preset", "explain", "--no-start-token"]
    shown = cli(*command, "--label", '["on", "purrs"]', "--versus", "the", "--json").out
    assert json.loads(shown)["explained_score"] == pytest.approx(own, abs=1e-4)


def test_the_label_is_the_likeliest_token_outside_a_set_to_compare_with(writer, loaded):
    model, _ = loaded
    *likeliest, third = model(torch.tensor([[id_of(loaded, "The")]])).logits[0, 0].topk(3).indices
    found = attnflow.analyze("The", writer, versus=[*map(int, likeliest)], label_ids=True, **PLAIN)
    assert found.objective.label.ids == (third,)


def test_classes_and_masked_words_form_sets_too(reviewer, tmp_path):
    model, tokenizer = by_hand.load(reviewer, "AutoModelForSequenceClassification")
    bad, middling, good = model(**tokenizer("Hi", return_tensors="pt")).logits[0].tolist()
    found = attnflow.analyze("Hi", reviewer, preset="explain", label=["good", 1])
    expected = torch.tensor([good, middling]).logsumexp(0).item() - bad
    assert found.explained_score == pytest.approx(expected, abs=1e-4)

    folder = save_model(tmp_path / "masked", task=MASKED, edit=unsettle)
    model, tokenizer = by_hand.load(folder, MASKED)
    logits = model(**tokenizer("The [MASK]", return_tensors="pt")).logits[0, 2].detach()
    *ids, sat = tokenizer.convert_tokens_to_ids(["cat", "mat", "sat"])
    for labels in (
        {"label": ["cat", "mat"], "versus": "sat"},
        {"label": ids, "versus": sat, "label_ids": True},
    ):
        found = attnflow.analyze("The [MASK]", folder, preset="explain", **labels)
        expected = float(logits[ids].logsumexp(0) - logits[sat])
        assert found.explained_score == pytest.approx(expected, abs=1e-4)
    with pytest.raises(SentenceError, match="different numbers of masks"):
        attnflow.analyze("The [MASK]", folder, preset="explain", label=["cat", "dog"])


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"label": ["cat", "mat"], "versus": "mat"}, "share a member"),
        ({"label": "[cat,mat]"}, "no JSON list"),
        ({"label": "['cat', 'mat']"}, "no JSON list"),
        ({"label": [f"x{n}" for n in range(10, 43)]}, "at most 32 words"),
        ({"label": "cat", "label_ids": True}, "a number from 0 to"),
        ({"label": 10**6, "label_ids": True}, "a number from 0 to"),
    ],
)
def test_labels_that_have_no_score_are_refused(writer, options, fault):
    with pytest.raises(SentenceError, match=fault):
        attnflow.analyze("The", writer, preset="explain", **options)


def test_a_classifier_takes_no_token_ids_and_no_set_of_all_classes(reviewer):
    with pytest.raises(SettingsError, match="leave out --label-ids"):
        attnflow.analyze("Hi", reviewer, preset="explain", label=1, label_ids=True)
    with pytest.raises(SentenceError, match="all of the model's classes"):
        attnflow.analyze("Hi", reviewer, preset="explain", label=[0, 1, 2])


@pytest.mark.download
def test_gpt2s_indirect_object_is_scored_from_published_ids():
    text = "After Sarah and Peter left the gym Peter handed a towel to"
    options = {"label_field": "right", "versus_field": "wrong", "label_ids": True}
    rows = [{"text": text, "right": 10490, "wrong": 5613}]
    run = attnflow.run(rows, model="openai-community/gpt2", preset="explain", **options)
    (found,) = run.to_pandas("sentences").itertuples()
    assert (found.explained, found.explained_versus) == ("Sarah", "Peter")
    assert found.explained_score == pytest.approx(2.743, abs=1e-3)
