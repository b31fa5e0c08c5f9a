import json
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation, IntegratedGradients

import attnflow
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.sources import open_model
from attnflow.core.text.records import Record
from attnflow.evaluation.rankings import RANKINGS, Case
from support import by_hand
from support.models import TEXTS, save_model

CLASSIFIER, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
TEXT = TEXTS[0]


@pytest.fixture(params=["reviewer", "writer"])
def case(request):
    """Our `Case`, with the plain model, its tokens, and the two outputs that are compared."""
    folder, causal = request.getfixturevalue(request.param), request.param == "writer"
    model, tokenizer = by_hand.load(folder, CAUSAL if causal else CLASSIFIER)
    labels = ["cat", "mat"] if causal else [2, 0]
    options = {"weights": "gradient", "label": labels[0], "versus": labels[1], "start_token": False}
    labels = tokenizer(" cat mat").input_ids if causal else labels
    with open_model(folder, None, "cpu", options) as (reader, network):
        ours = Case(reader.tokenize([Record(TEXT)])[0], reader.settings, network)
        yield ours, model, tokenizer, labels


def test_integrated_gradients_and_occlusion_are_captums(case):
    ours, model, tokenizer, (label, versus) = case
    table = model.get_input_embeddings().weight.detach()
    embedded = table[tokenizer(TEXT).input_ids][None]
    hidden = embedded.clone()
    hidden[0, ours.ordinary] = (
        table[tokenizer.mask_token_id] if tokenizer.mask_token else table.mean(0)
    )

    def score(inputs):
        logits = model(inputs_embeds=inputs).logits
        logits = logits[:, -1] if logits.ndim == 3 else logits
        return logits[:, label] - logits[:, versus]

    by_token = torch.arange(embedded.shape[1])[None, :, None]
    expected = {
        "integrated-gradients": IntegratedGradients(score)
        .attribute(embedded, hidden, n_steps=16)
        .sum(-1),
        "occlusion": FeatureAblation(score).attribute(embedded, hidden, feature_mask=by_token)[
            ..., 0
        ],
    }
    for name, values in expected.items():
        found, values = RANKINGS[name].rank(ours), values[0].detach().numpy()
        assert found[ours.ordinary] == pytest.approx(values[ours.ordinary], abs=1e-3), name


def test_alti_is_that_of_blocks_split_by_hand(case):
    ours, model, tokenizer, _ = case
    layers = []
    for parts, outputs in by_hand.forward(model, tokenizer(TEXT).input_ids).parts:
        weights = np.array(
            [
                [max(0, (y.norm(1) - (y - part).norm(1)).item()) for part in row]
                for row, y in zip(parts, outputs, strict=True)
            ]
        )
        layers.append(weights / weights.sum(1, keepdims=True))
    expected = reduce(np.matmul, layers[::-1])[0 if tokenizer.mask_token else -1]
    assert RANKINGS["alti"].rank(ours) == pytest.approx(expected, abs=1e-4)


def test_gold_words_are_ranked_among_words_and_each_method_has_its_cost(cli, writer):
    rows = [
        (TEXTS[2], "cat", "purrs", "comma"),
        ("The cat purrs on", "the", "mat", "PURRS"),
        ("Dogs bark on the", "mat", "cat", "1"),
        ("Dogs bark", "on", "sat", "cats"),
    ]
    Path("a.tsv").write_text("\n".join(map("\t".join, [("text", "good", "bad", "why"), *rows])))
    fields = ["--label-field", "good", "--versus-field", "bad", "--evidence-field", "why"]
    command = ["evaluate", "a.tsv", "--model", writer, *fields, "--methods", "relevance,occlusion"]
    status, out, err = cli(*command, "--json")
    assert (status, "its evidence, 'cats', is not in its text" in err) == (3, True)
    ranks, sizes = [], []
    for (text, good, bad, _), gold in zip(rows, (7, 2, 1), strict=False):
        found = attnflow.analyze(text, writer, preset="explain", label=good, versus=bad)
        scores = found.word_scores["relevance"][0]
        ranks.append((scores >= scores[gold]).sum())
        sizes.append((~found.is_special).sum())
    relevance, occlusion = json.loads(out)
    assert relevance["reciprocal_rank"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert (relevance["passes"], relevance["backward_passes"]) == (1, 1)
    assert (occlusion["passes"], occlusion["correlation"]) == pytest.approx((np.mean(sizes) + 1, 1))
    less = relevance["reciprocal_rank"] - occlusion["reciprocal_rank"]
    (line,) = (x for x in cli(*command, "--against", "occlusion").out.splitlines() if "back" in x)
    assert f"{less:.3f} ±" in line and line.endswith("1 + 1 back")


def test_a_method_that_does_not_suit_the_model_is_left_out_unless_it_was_named(tmp_path, caplog):
    folder = save_model(tmp_path, "lfm2", task=CAUSAL)
    assert {*RANKINGS} - {*attnflow.evaluate(["Dogs bark"], folder).measures} == {"alti"}
    assert "Leaving out alti" in caplog.text
    with pytest.raises(attnflow.ModelError, match="leave alti out of --methods"):
        attnflow.evaluate(["Dogs bark"], folder, methods="alti")


def test_the_order_of_the_corpus_changes_no_method_and_no_number(reviewer, monkeypatch):
    real = Linearised.check

    def fail_on_three_tokens(self, wholes, tokens, dtype):
        real(self, wholes + (tokens.shape[1] == 3), tokens, dtype)

    monkeypatch.setattr(Linearised, "check", fail_on_three_tokens)
    texts = ["Hi", "Dogs bark!", "The cat sat on the mat."]
    forwards, backwards = (attnflow.evaluate(each, reviewer) for each in (texts, texts[::-1]))
    assert ([*forwards.failures], [*backwards.failures]) == ([0], [2])
    assert [*forwards.measures] == [*backwards.measures] == [*RANKINGS]
    for method, measures in forwards.measures.items():
        np.testing.assert_allclose(measures, backwards.measures[method][::-1], err_msg=method)


def test_truncated_sentences_are_counted_and_max_tokens_cuts_none(reviewer, caplog):
    found = attnflow.evaluate(["Hi", TEXTS[0]], reviewer, methods="random", max_tokens=5)
    assert "give --max-tokens 9" in found.failures[1] and "1 sentence" not in caplog.text
    attnflow.evaluate(["Hi", TEXTS[0] * 20], reviewer, methods="random")
    assert "1 sentence longer than the model can read" in caplog.text


def test_plain_attention_is_ranked_without_the_sink_as_a_run_stores_it(writer):
    with open_model(writer, None, "cpu", {"weights": "gradient"}) as (reader, network):
        case = Case(reader.tokenize([Record(TEXT)])[0], reader.settings, network)
        rollout, flows = (RANKINGS[name].rank(case) for name in ("rollout", "heads"))
    abnar = attnflow.analyze(TEXT, writer, preset="abnar")
    assert rollout == pytest.approx(abnar.scores["rollout"].values[0, :, -1], abs=1e-5)
    assert flows == pytest.approx(
        attnflow.analyze(TEXT, writer).token_flows[:, 0].mean(0), abs=1e-5
    )


def test_plain_attention_of_a_decoder_is_not_ranked_in_float16(writer):
    for method in ("heads", "paper", "rollout"):
        with pytest.raises(attnflow.ModelError, match="float16 rounds away"):
            attnflow.evaluate([TEXT], writer, methods=method, dtype="float16")
