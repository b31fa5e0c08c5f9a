"""An embedding model's cosine similarity, explained over both texts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import attnflow
from support.models import save_model, unsettle
from support.results import assert_same_rows

PAIR = "The cat sat on the mat.", "Dogs bark! Birds sing."
POOLINGS = {"mean_tokens": lambda states: states.mean(0), "cls_token": lambda states: states[0]}


def embedder(folder, pooling="mean_tokens", more=("Normalize",)):
    save_model(folder, edit=unsettle)
    modules = [
        {"type": f"models.{name}", "path": name} for name in ("Transformer", "Pooling", *more)
    ]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    Path(folder, "Pooling").mkdir()
    saved = {f"pooling_mode_{name}": name == pooling for name in (*POOLINGS, "max_tokens")}
    Path(folder, "Pooling/config.json").write_text(json.dumps(saved | {"include_prompt": True}))
    return str(folder)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_the_score_and_gradients_are_those_of_two_separate_passes(tmp_path, pooling):
    from transformers import AutoModel, AutoTokenizer

    model = embedder(tmp_path, pooling)
    network = AutoModel.from_pretrained(model, attn_implementation="eager")
    reader = AutoTokenizer.from_pretrained(model)
    outputs = [
        network(**reader(text, return_tensors="pt"), output_attentions=True) for text in PAIR
    ]
    cosine = torch.cosine_similarity(
        *(POOLINGS[pooling](x.last_hidden_state[0]) for x in outputs), 0
    )
    found = attnflow.analyze(PAIR[0], model, pair=PAIR[1], preset="signed", residual=0)
    assert found.explained_score == pytest.approx(cosine.item(), abs=1e-5)
    keys = []
    for each in outputs:
        slopes = torch.autograd.grad(cosine, each.attentions, retain_graph=True)
        keys += sum(
            (a * g)[0].mean(0).sum(0) for a, g in zip(each.attentions, slopes, strict=True)
        ).tolist()
    np.testing.assert_allclose(found.scores["net-attention"].values[0], keys, atol=1e-5)
    explained = attnflow.analyze(PAIR[0], model, pair=PAIR[1], preset="explain")
    first = len(reader.encode(PAIR[0]))
    assert not explained.attention[..., :first, first:].any()
    # In the last layer, each text holds half of the similarity.
    last = explained.signed_weights[0, -1].sum(1)
    assert [last[:first].sum(), last[first:].sum()] == pytest.approx(
        [cosine.item() / 2] * 2, abs=1e-4
    )


def test_pairs_run_in_batches_and_each_text_is_cut_where_the_model_cuts_it(tmp_path):
    rows = [{"text": a, "doc": b} for a, b in (PAIR, ("Hi", PAIR[0] * 3), PAIR[::-1], ("Hi", ""))]
    options = {"model": embedder(tmp_path / "m"), "pair_field": "doc", "preset": "explain"}
    run = attnflow.run(rows, spans="sentences", **options)
    assert_same_rows(run, attnflow.run(rows, "b.db", spans="sentences", batch_tokens=1, **options))
    sentences = run.to_pandas("sentences")
    assert sentences.n_tokens[1] == 3 + 12 and sentences.truncated[1]
    assert sentences.explained_score[0] == pytest.approx(sentences.explained_score[2], abs=1e-5)
    assert "needs a pair" in sentences.error[3]
    pooled = attnflow.run(rows, **options | {"preset": "cite", "scores": "relevance"})
    scores = (
        each.to_pandas("span_scores").query("method == 'relevance'").score for each in (run, pooled)
    )
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert run.knockout("spans").to_list()[0]["sentences"] == 3
    judged = attnflow.evaluate(rows[:1], options["model"], pair_field="doc").measures
    assert {"relevance", "occlusion"} <= judged.keys() and "rollout" not in judged


@pytest.mark.parametrize("how", [{"pooling": "max_tokens"}, {"more": ["Dense"]}])
def test_another_pooling_is_refused(tmp_path, how):
    with pytest.raises(attnflow.ModelError, match="mean, first-token or last-token"):
        attnflow.analyze("Hi", embedder(tmp_path, **how), pair="Hi", preset="explain")
