import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import attnflow
from attnflow.evaluation.masking import measure
from support.models import TEXTS

CLASSIFIER = "AutoModelForSequenceClassification"


@pytest.fixture(scope="module")
def classifier(model_of):
    return model_of("bert", CLASSIFIER)


@pytest.fixture(scope="module")
def evaluation(classifier):
    return attnflow.evaluate(TEXTS, classifier)


def test_every_measure_is_that_of_a_plain_loop_over_the_stored_scores(classifier, evaluation):
    model = AutoModelForSequenceClassification.from_pretrained(
        classifier, attn_implementation="eager"
    )
    tokenizer, text = AutoTokenizer.from_pretrained(classifier), TEXTS[2]
    ids = tokenizer(text, return_tensors="pt").input_ids
    embedded = model.get_input_embeddings()(ids)
    outputs = model(inputs_embeds=embedded, output_attentions=True)
    chance, predicted = outputs.logits[0].double().softmax(-1).max(-1)
    (slope,) = torch.autograd.grad(chance.logit(), embedded)

    def fall(tokens):
        masked = ids.clone()
        masked[0, np.array(tokens) + 1] = tokenizer.mask_token_id
        return (chance - model(masked).logits[0].double().softmax(-1)[predicted]).item()

    def score(method, preset):
        analysis = attnflow.analyze(text, classifier, preset=preset, heads="mean", scores=method)
        values = analysis.scores[method].values[0]
        return values if values.ndim == 1 else values[:, 0]

    rankings = {
        "last-layer-attention": outputs.attentions[-1][0, :, 0].mean(0).detach().numpy(),
        "gradient-norm": slope[0].norm(dim=-1).numpy(),
        **{
            p: attnflow.analyze(text, classifier, preset=p).token_flows[:, 0].mean(0)
            for p in ("paper", "heads")
        },
        **{m: score(m, "heads") for m in ("shapley", "solo")},
        **{m: score(m, "abnar") for m in ("pair-flow", "rollout")},
        **{m: score(m, "gradient") for m in ("gradient-flow", "gradient-rollout")},
        **{m: score(m, "signed") for m in ("net-flow", "net-attention")},
        **{m: score(m, "explain") for m in ("relevance", "relevance-flow")},
    }
    n = ids.shape[1] - 2
    falls, sizes = [fall([i]) for i in range(n)], [max(1, round(f * n)) for f in (0.1, 0.2, 0.5)]
    for method, scores in rankings.items():
        scores = scores[1:-1].astype(np.float32)
        order = sorted(range(n), key=lambda i, scores=scores: -scores[i])
        expected = [
            np.mean([fall(order[:size]) for size in sizes]),
            np.mean([fall(order[size:]) for size in sizes]),
            stats.spearmanr(scores, falls).statistic,
        ]
        assert evaluation.measures[method][2] == pytest.approx(expected, abs=1e-5), method


def test_intervals_are_students_and_skip_sentences_too_short_to_rank(evaluation):
    values = evaluation.measures["rollout"]
    assert np.isnan(values[:, 2]).tolist() == [text == "Hi" for text in TEXTS]
    for against, base in [(None, 0), ("random", evaluation.measures["random"])]:
        (row,) = (row for row in evaluation.to_list(against) if row["method"] == "rollout")
        for name, column in zip(
            ("comprehensiveness", "sufficiency", "correlation"), (values - base).T, strict=True
        ):
            expected = stats.ttest_1samp(column, 0, nan_policy="omit").confidence_interval()
            assert row[f"{name}_interval"] == pytest.approx(list(expected))
            assert row[name] == pytest.approx(np.nanmean(column))


def test_ties_within_rounding_go_to_the_earlier_token_and_correlate_with_nothing():
    def hiding(maskings):
        chances = np.array([0.2 if 0 in masked else 0.9 for masked in maskings])
        return np.log(chances), chances

    (measures,) = measure({"even": 1 + 1e-15 * np.arange(4)}, hiding).values()
    assert measures == pytest.approx((0.7, 0, 0))


def test_the_command_prints_a_table_or_json_and_names_what_it_leaves_out(
    cli, classifier, evaluation
):
    Path("texts.txt").write_text("\n".join(TEXTS))
    status, out, _ = cli("evaluate", "texts.txt", "--model", classifier, "--json")
    assert (status, json.loads(out)) == (0, evaluation.to_list())
    Path("texts.txt").write_text("Hi\n[SEP]\n")
    status, out, err = cli("evaluate", "texts.txt", "--model", classifier, "--methods", "rollout")
    assert (status, [line.split()[0] for line in out.splitlines()[2:]]) == (3, ["rollout"])
    assert "Sentence 1 is left out: it has only special tokens." in err


@pytest.mark.parametrize(
    ("model", "text", "options", "cause"),
    [
        (("bert",), "Hi", [], "no trained head"),
        (("bert", "AutoModelForMaskedLM"), "Hi", [], "no mask token"),
        (("bert", CLASSIFIER), "Hi", ["--against", "best"], "one of random"),
        (("bert", CLASSIFIER), "Hi", ["--evidence-field", "why"], "no field 'why'"),
        (("bert", CLASSIFIER), "Hi", ["--evidence-field", "a", "--shuffle-words"], "unshuffled"),
        (("bert", CLASSIFIER), "Hi", ["--methods", "best"], "one of random"),
        (("bert", CLASSIFIER), "[SEP]", [], "No sentence could be evaluated"),
        (("bert", CLASSIFIER), "", [], "empty"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_in_one_line(
    cli, model_of, model, text, options, cause
):
    Path("texts.txt").write_text(text)
    status, out, err = cli("evaluate", "texts.txt", "--model", model_of(*model), *options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
