"""An embedding model's similarity, explained over both texts."""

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
READING, POOLING = "sentence_bert_config.json", "Pooling/config.json"
WHOLE = "config_sentence_transformers.json"


def embedder(folder, pooling="mean_tokens", more=("Normalize",), saved=None, **model):
    """`saved` adds to the model's own files."""
    save_model(folder, edit=unsettle, **model)
    modules = [
        {"type": f"models.{name}", "path": name} for name in ("Transformer", "Pooling", *more)
    ]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "Pooling").mkdir()
    modes = (*POOLINGS, "max_tokens", "lasttoken")
    files = {
        READING: {"max_seq_length": 12},
        POOLING: {f"pooling_mode_{name}": name == pooling for name in modes},
        WHOLE: {},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content | (saved or {}).get(name, {})))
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


def states_of(model, *texts):
    from transformers import AutoModel, AutoTokenizer

    network, reader = AutoModel.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    with torch.no_grad():
        return [network(**reader(text, return_tensors="pt")).last_hidden_state[0] for text in texts]


def cosine(a, b):
    return a @ b / a.norm() / b.norm()


SHORT = "The cat sat.", "Dogs bark!"
ASKING = {"prompts": {"query": "Hi: ", "document": ""}}


@pytest.mark.parametrize(
    ("saved", "read", "score"),
    [
        ({READING: {"do_lower_case": True}}, ("the cat sat.", "dogs bark!"), cosine),
        ({WHOLE: {"truncate_dim": 5}}, SHORT, lambda a, b: cosine(a[:5], b[:5])),
        ({WHOLE: {"similarity_fn_name": "dot"}}, SHORT, torch.dot),
        ({WHOLE: {"similarity_fn_name": "euclidean"}}, SHORT, lambda a, b: -(a - b).norm()),
        ({WHOLE: {"similarity_fn_name": "manhattan"}}, SHORT, lambda a, b: -(a - b).abs().sum()),
        ({WHOLE: ASKING}, ("Hi: The cat sat.", SHORT[1]), cosine),
        ({WHOLE: {"prompts": {"passage": "A: "}}}, (SHORT[0], "A: Dogs bark!"), cosine),
        (
            {WHOLE: {"prompts": {"a": "Hi: "}, "default_prompt_name": "a"}},
            ("Hi: The cat sat.", "Hi: Dogs bark!"),
            cosine,
        ),
    ],
)
def test_the_models_own_files_say_how_it_reads_and_compares(tmp_path, saved, read, score):
    model = embedder(tmp_path, more=(), saved=saved)
    expected = score(*(each.mean(0) for each in states_of(model, *read))).item()
    plain = cosine(*(each.mean(0) for each in states_of(model, *SHORT))).item()
    assert abs(expected - plain) > 1e-3
    for preset in ("explain", "signed"):
        found = attnflow.analyze(SHORT[0], model, pair=SHORT[1], preset=preset)
        assert found.explained_score == pytest.approx(expected, abs=1e-4)
        owned = {found.words[n].form for n in found.word_indices if n is not None}
        assert owned == {"The", "cat", "sat", ".", "Dogs", "bark", "!"}


def test_an_embedding_is_normalised_before_it_is_shortened(tmp_path):
    model = embedder(tmp_path, saved={WHOLE: {"truncate_dim": 5, "similarity_fn_name": "dot"}})
    a, b = (each.mean(0) / each.mean(0).norm() for each in states_of(model, *SHORT))
    found = attnflow.analyze(SHORT[0], model, pair=SHORT[1], preset="explain")
    assert (found.explained, found.explained_score) == ("dot product", pytest.approx(a[:5] @ b[:5]))


@pytest.mark.parametrize("typed", ["", "Hi: "])
def test_a_prompt_is_read_once_and_may_be_left_out_of_the_pooling(tmp_path, typed):
    model = embedder(tmp_path / "m", saved={WHOLE: ASKING, POOLING: {"include_prompt": False}})
    query, document = states_of(model, f"Hi: {SHORT[0]}", SHORT[1])
    rows = [{"text": typed + SHORT[0], "doc": SHORT[1]}]
    run = attnflow.run(rows, model=model, pair_field="doc", preset="explain")
    expected = cosine(query[len(["[CLS]", "Hi", ":"]) :].mean(0), document.mean(0)).item()
    assert run.to_pandas("sentences").explained_score.item() == pytest.approx(expected, abs=1e-5)
    assert run.to_pandas("tokens").is_special[:4].tolist() == [True, not typed, not typed, False]


def test_an_embedder_that_was_a_language_model_gives_its_similarity(tmp_path):
    model = embedder(tmp_path, "lasttoken", family="llama", task="AutoModelForCausalLM")
    found = attnflow.analyze(SHORT[0], model, pair=SHORT[1], preset="explain")
    expected = cosine(*(each[-1] for each in states_of(model, *SHORT))).item()
    assert found.explained_score == pytest.approx(expected, abs=1e-5) and found.tokens[0] == "The"


@pytest.mark.parametrize(
    "how",
    [
        {"pooling": "max_tokens"},
        {"more": ["Dense"]},
        {"more": ["Dense"], "family": "llama", "task": "AutoModelForCausalLM"},
        {"saved": {POOLING: {"pooling_mode_cls_token": True}}},
        {"saved": {WHOLE: {"similarity_fn_name": "maxsim"}}},
    ],
)
def test_another_pooling_is_refused(tmp_path, how):
    with pytest.raises(attnflow.ModelError, match="mean, first-token or last-token"):
        attnflow.analyze("Hi", embedder(tmp_path, **how), pair="Hi", preset="explain")
