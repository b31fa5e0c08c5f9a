import json
from pathlib import Path

import numpy as np
import pytest
import torch

import attnflow
from attnflow import SentenceError, SettingsError
from support import by_hand
from support.marks import sqlite_only
from support.models import TEXTS, save_model, unsettle

CLASSIFIER, TAGGER = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
MASKED, CAUSAL = "AutoModelForMaskedLM", "AutoModelForCausalLM"
ANSWER = "AutoModelForQuestionAnswering"


def signed(*arguments, **options):
    return attnflow.analyze(*arguments, preset="signed", **options)


def assert_explains(found, score, outputs):
    """Its score, and its weights summed by key, are those of `score` in plain transformers."""
    slopes = torch.autograd.grad(score, outputs.attentions)
    by_key = (torch.cat(outputs.attentions) * torch.cat(slopes)).mean(1).sum((0, 1))
    assert found.explained_score == pytest.approx(score.item(), abs=1e-4)
    assert found.scores["net-attention"].values[0] == pytest.approx(by_key.detach(), abs=1e-4)


def run_plainly(folder, task, *texts):
    model, tokenizer = by_hand.load(folder, task)
    return model(**tokenizer(*texts, return_tensors="pt"), output_attentions=True)


def log_odds(logits, number):
    return logits.softmax(-1)[number].logit()


@pytest.mark.parametrize(
    ("text", "label", "versus", "written"),
    [
        ("The cat sat on", "the", "mat", (" the", " mat")),
        ("The cat sat on", "hasn't", "haven't", (" hasn't", " haven't")),
        ("The cat sat on", "cat", "cats purr", (" cat", " cats purr")),
        ("The cat", ".", " ,", (".", " ,")),
        ("The cat\n", "sat", "猫", ("sat", "猫")),
        ("The cat costs $", "5", "Ġ6", ("5", " 6")),
        ("The cat 2+2=", "4", "5", ("4", "5")),
        ("The cat in 19", "##84", "<|endoftext|>", ("84", "<|endoftext|>")),
    ],
)
def test_a_next_word_is_the_whole_word_as_it_would_be_written(writer, text, label, versus, written):
    model, tokenizer = by_hand.load(writer, CAUSAL)
    length, score, tokens, edges = 1 + len(tokenizer(text).input_ids), 0, 0, 0
    for sign, word in zip((1, -1), written, strict=True):
        ids = [tokenizer.bos_token_id, *tokenizer(text + word).input_ids]
        found = by_hand.forward(model, ids[:-1], linear=True)
        logs = found.logits[length - 1 :].log_softmax(-1)
        part = sign * logs[range(len(logs)), ids[length:]].sum()
        own, read, _ = by_hand.split(found, part)
        score, tokens = score + part.item(), tokens + own[:length]
        edges = edges + read.sum((0, 1, 2))[:length]
    options = {"preset": "explain", "label": label, "versus": versus}
    found = attnflow.analyze(text, writer, **options)
    assert (len(found.tokens), found.explained, found.explained_versus) == (length, label, versus)
    assert found.explained_score == pytest.approx(score, abs=1e-3)
    relevance = found.scores["relevance"].values[0]
    assert relevance[1:] == pytest.approx((tokens + edges)[1:] / 2, abs=1e-3)
    own = attnflow.analyze(text, writer, preset="explain")
    assert (found.prediction, found.probability) == (
        own.prediction,
        pytest.approx(own.probability, rel=1e-4),
    )


def test_a_typed_word_is_never_taken_for_another_in_silence(writer, reviewer, cli):
    clean, padded = (signed("The cat", writer, label=word) for word in ("sat", "sat\u00a0 "))
    assert (padded.explained, padded.explained_score) == ("sat", clean.explained_score)
    with pytest.raises(SentenceError, match="write ##14 for the first, or Ġ14"):
        signed("Pi is 3.", writer, label="14")
    assert signed("Hi", reviewer, label="2.0").explained == "good"
    with pytest.raises(SettingsError, match="give 4:5 for that, or 6:9 for the index"):
        signed("The 2 cat", writer, word="2")
    shown = cli("show", "The 19 cat", "--model", writer, "--preset", "explain", "--word", 19).out
    assert "The target is 1 9, from position 3" in shown
    shown = cli("show", "The", "--model", writer, "--preset", "explain", "--label", "cat").out
    assert "Scored as ' cat'" in shown


@sqlite_only
def test_sentences_with_labels_of_any_length_share_a_batch(writer, db):
    rows = [
        {"Text": TEXTS[2], "Good": "cat", "Bad": "mat"},
        {"Text": "Dogs", "Good": "purr loudly", "Bad": "bark"},
        {"Text": "The cat", "Good": "sat", "Bad": "purrs"},
        {"Text": "The cat", "Good": "sat", "Bad": None},
        {"Text": "The cat", "Good": "sat", "Bad": "sat"},
    ]
    fields = {"label_field": "good", "versus_field": "bad"}
    run = attnflow.run(rows, db, model=writer, preset="explain", store="edges", **fields)
    stored, scores, edges = map(run.to_pandas, ("sentences", "token_scores", "edge_flows"))
    assert stored.error[3:].tolist() == [
        "its Bad is missing",
        "to the model, 'sat' and 'sat' are the same",
    ]
    for n, row in enumerate(rows[:3]):
        alone = attnflow.analyze(
            row["Text"], writer, preset="explain", label=row["Good"], versus=row["Bad"]
        )
        expected = np.concatenate([each.values[0] for each in alone.scores.values()])
        assert scores[scores.sentence == n].score.to_numpy() == pytest.approx(expected, abs=1e-3)
        own, capacities = edges[edges.sentence == n], np.zeros(alone.attention.shape[1:])
        capacities[own.layer, own.query_position, own.key_position] = own.attention
        assert capacities == pytest.approx(alone.attention[0], abs=1e-3)
        assert (stored.explained[n], stored.explained_versus[n]) == (row["Good"], row["Bad"])
        assert stored.explained_score[n] == pytest.approx(alone.explained_score, abs=1e-3)
        assert run.analyze(n).explained_score == pytest.approx(alone.explained_score, abs=1e-3)
    swapped = attnflow.run(
        rows,
        db,
        model=writer,
        preset="explain",
        store="edges",
        label_field="bad",
        versus_field="good",
    )
    assert swapped.name != run.name


def test_a_masked_word_gets_a_mask_for_each_of_its_tokens(model_of):
    folder, text = model_of("bert", MASKED), "The [MASK] sat"
    model, tokenizer = by_hand.load(folder, MASKED)
    cat, mat, x, y = tokenizer.convert_tokens_to_ids(["cat", "mat", "x", "##y"])
    outputs = run_plainly(folder, MASKED, text)
    one = outputs.logits[0, 2]
    assert_explains(signed(text, folder, label="cat", versus="mat"), one[cat] - one[mat], outputs)
    two = model(**tokenizer("The [MASK] [MASK] sat", return_tensors="pt")).logits[0].log_softmax(-1)
    found = signed(text, folder, label="xy", versus="cat")
    expected = two[2, x] + two[3, y] - one.log_softmax(-1)[cat]
    assert found.explained_score == pytest.approx(expected.item(), abs=1e-4)
    assert signed(text, folder, label="xy").prediction == signed(text, folder).prediction


def test_classes_go_by_name_in_any_case_and_versus_alone_takes_the_best_other(reviewer):
    outputs = run_plainly(reviewer, CLASSIFIER, TEXTS[0], TEXTS[1])
    logits, names = outputs.logits[0], ["bad", "so-so", "good"]
    best, second, _ = logits.argsort(descending=True).tolist()
    found = signed(TEXTS[0], reviewer, pair=TEXTS[1], versus=names[best].upper())
    assert (found.prediction, found.explained) == (names[best], names[second])
    assert_explains(found, logits[second] - logits[best], outputs)
    rows = [{"text": "Hi", "gold": gold} for gold in ("Good ", 0, 1.0, "great")]
    stored = attnflow.run(rows, model=reviewer, preset="explain", label_field="gold").to_pandas(
        "sentences"
    )
    assert stored.explained[:3].tolist() == ["good", "bad", "so-so"]
    assert "one of bad, so-so, good" in stored.error[3]


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_outputs_that_do_not_compete_are_explained_as_they_are(tmp_path, problem):
    count = 1 if problem == "regression" else 3
    folder = save_model(tmp_path, task=CLASSIFIER, num_labels=count, problem_type=problem)
    outputs = run_plainly(folder, CLASSIFIER, "Dogs", "bark")
    score, found = outputs.logits.max(), signed("Dogs", folder, pair="bark")
    assert_explains(found, score, outputs)
    if count == 1:
        assert (float(found.prediction), found.probability) == (
            pytest.approx(score.item(), abs=1e-4),
            None,
        )
        stored = attnflow.run(["Hi"], model=folder, preset="explain").to_pandas("sentences")
        assert float(stored.prediction[0]) == pytest.approx(stored.explained_score[0], abs=1e-4)
    else:
        assert found.probability == pytest.approx(score.sigmoid().item(), abs=1e-5)
        outputs = run_plainly(folder, CLASSIFIER, "Dogs")
        assert_explains(signed("Dogs", folder, label=1), outputs.logits[0, 1], outputs)


def test_a_words_tag_is_that_of_its_first_token(tmp_path):
    labels = {0: "O", 1: "PER", 2: "LOC"}
    folder, text = save_model(tmp_path, task=TAGGER, id2label=labels, edit=unsettle), "The Tom sat"
    for word in ("Tom", 1, (4, 7), "4:7"):
        outputs = run_plainly(folder, TAGGER, text)
        found = signed(text, folder, word=word, label="LOC")
        assert found.prediction == labels[outputs.logits[0, 2].argmax().item()]
        assert_explains(found, log_odds(outputs.logits[0, 2], 2), outputs)
    rows = [{"text": text, "word": "tom"}, {"text": "Tom Tom", "word": "Tom"}]
    run = attnflow.run(rows, model=folder, preset="explain", target_field="word", label="LOC")
    stored = run.to_pandas("sentences")
    assert stored.explained_score[0] == pytest.approx(found.explained_score, abs=1e-4)
    assert stored.error[1] == "its word is in its text 2 times; give a span, such as 0:3 or 4:7"
    with pytest.raises(SettingsError, match="say which to explain"):
        signed(text, folder)


def test_an_answer_is_a_span_of_the_context_as_it_was_written(cli, model_of):
    folder, question, context = model_of("distilbert", ANSWER), "The cat?", "Dogs  bark, Tom sat."
    outputs = run_plainly(folder, ANSWER, question, context)
    spans = [None] * 5 + [
        (0, 4),
        (6, 10),
        (10, 11),
        (12, 13),
        (13, 14),
        (14, 15),
        (16, 19),
        (19, 20),
    ]
    allowed = [0, *range(5, 13)]
    starts, ends = outputs.start_logits[0], outputs.end_logits[0]
    first, last = max(
        ((a, b) for a in range(5, 13) for b in range(a, 13)),
        key=lambda s: starts[s[0]] + ends[s[1]],
    )
    found = signed(question, folder, pair=context)
    assert found.prediction == context[spans[first][0] : spans[last][1]]
    score = log_odds(starts[allowed], first - 4) + log_odds(ends[allowed], last - 4)
    assert_explains(found, score, outputs)
    options = ["--preset", "explain", "--label", "tom", "--versus", "Dogs bark", "--json"]
    shown = json.loads(cli("show", question, "--pair", context, "--model", folder, *options).out)
    contrast = starts[8] + ends[10] - starts[5] - ends[6]
    assert shown["explained_score"] == pytest.approx(contrast.item(), abs=1e-4)
    Path("a.txt").write_text(question)
    status, _, err = cli("run", "a.txt", "--model", folder, "--preset", "explain")
    assert (status, "--pair-field" in err) == (2, True)
    with pytest.raises(SentenceError, match="in its context 0 times"):
        signed(question, folder, pair=context, label="cat")


@pytest.mark.parametrize(
    ("family", "text", "options", "cause"),
    [
        ("llama", "The cat ", {"label": "sat"}, "ends in a space"),
        ("llama", "The cat sat on", {"label": "the", "max_tokens": 2}, "give --max-tokens 5"),
        ("llama", "The" + " cat" * 99, {"label": "sat"}, "shorten it"),
        ("llama", "The cat", {"label": "z" * 40}, "at most 32 tokens"),
        ("llama", "The" + " cat" * 93, {"label": "purr"}, "longer than the model's 96"),
        ("bert", "[MASK] cat [MASK]", {"label": "The"}, "several masks"),
        ("bert", "The [MASK]", {"label": "🙂"}, "no token for"),
    ],
)
def test_a_word_that_cannot_stand_there_is_refused(writer, model_of, family, text, options, cause):
    with pytest.raises(SentenceError, match=cause):
        signed(text, writer if family == "llama" else model_of("bert", MASKED), **options)


@pytest.mark.parametrize(
    ("options", "fix"),
    [({"preset": "explain", "label": "good"}, "not both"), ({}, "add --preset explain")],
)
def test_a_label_field_that_would_go_unused_is_refused(reviewer, options, fix):
    with pytest.raises(SettingsError, match=fix):
        attnflow.run([{"text": "Hi", "gold": 1}], model=reviewer, label_field="gold", **options)
