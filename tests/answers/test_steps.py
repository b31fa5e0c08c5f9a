"""A decoder's answer, beside a loop that explains each of its tokens afresh."""

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow import ModelError, SentenceError, SettingsError
from attnflow.api import analysis as analysing
from attnflow.attention.explaining.generation import as_answer
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.speedups import onednn
from attnflow.attention.tokenizing.token_texts import TokenTexts
from support.models import FAMILIES, enlarge_logits, make_tokenizer, save_model, unsettle

CAUSAL, BOTH = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
START = "<|endoftext|>"
PROMPT, WORDS = "Dogs bark! The cat", ["sat", "on", "the", "mat"]


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "explain"},
        {"preset": "explain", "heads": "joint", "scores": "relevance", "drop": "first"},
        {"preset": "gradient", "heads": "1,3", "scores": "gradient-flow,gradient-rollout"},
        {"preset": "signed"},
        {"preset": "abnar", "scores": "pair-flow,rollout,rollout-corrected"},
    ],
)
def test_each_step_has_the_scores_of_its_own_prediction(writer, options):
    found = attnflow.analyze(PROMPT, writer, answer=" ".join(WORDS), **options)
    assert found.answer_tokens == WORDS == [word.form for word in found.answer_words]
    assert found.answer_scores.keys() == found.scores.keys()
    explains = options["preset"] != "abnar"
    for step, word in enumerate(WORDS):
        text = " ".join([PROMPT, *WORDS[:step]])
        alone = attnflow.analyze(text, writer, label=word if explains else None, **options)
        for method, scores in alone.scores.items():
            expected = scores.values if scores.targets is None else scores.values[..., -1]
            read, later = np.split(found.answer_scores[method][:, step], [len(alone.tokens)], -1)
            assert read == pytest.approx(expected, abs=2e-4)
            assert np.isnan(later).all() and later.size
            by_word = alone.word_scores[method]
            by_word = by_word if scores.targets is None else by_word[..., -1]
            assert found.answer_word_scores[method][:, step] == pytest.approx(
                by_word[:, :5], abs=4e-4
            )


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi", "hidden head"])
def test_steps_that_share_a_pass_through_the_output_matrix_keep_their_scores(family, monkeypatch):
    """GPT-2's matrix is centred, Gemma's logits are capped, and Phi's matrix has a bias."""
    monkeypatch.setitem(FAMILIES, "phi", ("phi", *FAMILIES["llama"][1:]))
    monkeypatch.setitem(FAMILIES, "hidden head", FAMILIES["llama"])
    more = {"partial_rotary_factor": 1.0} if family == "phi" else {}
    edit = enlarge_logits if family == "gpt2" else unsettle
    folder = save_model("model", family, task=CAUSAL, edit=edit, **more)
    if family == "hidden head":
        monkeypatch.setattr(transformers.LlamaForCausalLM, "get_output_embeddings", lambda _: None)
    found = attnflow.analyze(PROMPT, folder, answer=" ".join(WORDS), preset="explain")
    for step, word in enumerate(WORDS):
        text = " ".join([PROMPT, *WORDS[:step]])
        alone = attnflow.analyze(text, folder, label=word, preset="explain")
        for method, scores in alone.scores.items():
            read = found.answer_scores[method][:, step, : len(alone.tokens)]
            assert read == pytest.approx(scores.values, abs=2e-4)


def test_steps_have_the_same_scores_on_any_number_of_cores(writer, monkeypatch):
    found = []
    for cores in (1, 3, 8):
        monkeypatch.setattr(analysing, "usable_cores", lambda cores=cores: cores)
        analysis = attnflow.analyze(PROMPT, writer, answer=" ".join(WORDS), preset="signed")
        found.append(analysis.answer_scores)
        np.testing.assert_equal(found[-1], found[0])


@pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [[], [0], [39], [3, 20], [*range(30)], [*range(40)]])
@pytest.mark.parametrize("stray", [0.0, 1.0, np.nan])
def test_a_packed_layer_skips_only_the_rows_with_no_gradient(rows, stray):
    torch.manual_seed(0)
    weight, inputs = torch.randn(5, 7), torch.randn(40, 7, requires_grad=True)
    gradient = torch.zeros(40, 5)
    gradient[rows] = torch.randn(len(rows), 5)
    gradient[35, 2] += stray
    (found,) = torch.autograd.grad(onednn._PackedLinear(weight, None)(inputs), inputs, gradient)
    torch.testing.assert_close(found, gradient @ weight, equal_nan=True)


@pytest.mark.parametrize("preset", ["explain", "abnar"])
def test_the_whole_answer_takes_one_forward_pass_and_is_the_sum_of_its_steps(
    writer, monkeypatch, preset
):
    options = {"answer": " ".join(WORDS), "preset": preset}
    attnflow.analyze(PROMPT, writer, **options)
    calls, trace = [], GradientModel.trace
    monkeypatch.setattr(GradientModel, "trace", lambda *a, **k: calls.append(1) or trace(*a, **k))
    found = attnflow.analyze(PROMPT, writer, **options)
    assert len(calls) == 1
    ids = transformers.AutoTokenizer.from_pretrained(writer)(
        f"{START}{PROMPT} {found.answer}"
    ).input_ids
    model = getattr(transformers, CAUSAL).from_pretrained(writer)
    chances = model(torch.tensor([ids])).logits[0, -5:-1].softmax(-1)[range(4), ids[-4:]].detach()
    assert found.answer_probabilities == pytest.approx(chances.numpy(), rel=1e-3)
    assert found.explained_score == pytest.approx(chances.logit().sum().item(), abs=1e-3)
    method, share = ("relevance", 1) if preset == "explain" else ("rollout", 1 / 4)
    steps = np.nansum(found.answer_scores[method], 1)
    assert found.scores[method].values == pytest.approx(share * steps, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "sliding", "lfm2", "t5", "bart"])
def test_a_model_answers_as_transformers_would_greedily(family):
    both = family in ("t5", "bart")
    more = {"decoder_start_token_id": 2, "tie_word_embeddings": False} if both else {}
    more |= {"decoder_attention_heads": 4} if family == "bart" else {}
    folder = save_model("model", family, task=BOTH if both else CAUSAL, **more)
    model = getattr(transformers, BOTH if both else CAUSAL).from_pretrained(folder)
    given = transformers.AutoTokenizer.from_pretrained(folder)(
        [START * (not both) + PROMPT], return_tensors="pt"
    )
    opening = {"decoder_input_ids": torch.tensor([[2, 0]])} if both else {}
    expected = model.generate(given.input_ids, max_new_tokens=7, do_sample=False, **opening)[0]
    model.generation_config.update(do_sample=True, repetition_penalty=9.0, temperature=5.0)
    model.generation_config.save_pretrained(folder)
    found = attnflow.analyze(PROMPT, folder, generate=6, preset="abnar")
    assert found.written.ids == expected[-7:-1].tolist()
    assert found.prediction == found.answer


def test_an_answer_ends_at_any_of_the_models_stops(writer):
    model = getattr(transformers, CAUSAL).from_pretrained(writer)
    loaded = model, transformers.AutoTokenizer.from_pretrained(writer)
    ids = attnflow.analyze(PROMPT, loaded, generate=6, start_token=False).written.ids
    assert ids[3] not in ids[:3]
    model.generation_config.eos_token_id = [0, ids[3]]
    assert attnflow.analyze(PROMPT, loaded, generate=6, start_token=False).written.ids == ids[:3]
    model.generation_config.eos_token_id = ids[0]
    silent = attnflow.analyze(PROMPT, loaded, generate=6, start_token=False, preset="explain")
    assert (silent.answer, silent.written.ids, silent.written.spans) == ("", ids[:1], [None])
    assert silent.to_dict()["heads"][0]["answer_word_scores"] == []


def test_the_parts_of_a_written_character_each_have_all_of_it():
    tokenizer = make_tokenizer("bare bytes")
    ids = tokenizer(" cat 猫!").input_ids
    answer = as_answer([*ids, ids[2]], TokenTexts(tokenizer), {0})
    assert answer.text == " cat 猫!\ufffd"
    assert answer.tokens == ["cat", " ", "猫", "猫", "猫", "!", "\ufffd"]
    assert answer.spans == [(1, 4), (4, 5), (5, 6), (5, 6), (5, 6), (6, 7), (7, 8)]
    assert answer.word_indices == [0, None, 1, 1, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "error", "fix"),
    [
        ({"generate": 3, "answer": "sat"}, SettingsError, "but not both"),
        ({"generate": 0}, SettingsError, "--generate"),
        ({"answer": " "}, SettingsError, "has no text"),
        ({"generate": 3, "target": "last"}, SettingsError, "no other target"),
        ({"generate": 3, "preset": "explain", "label": "a"}, SettingsError, "leave out --label"),
        ({"generate": 3, "preset": "paper"}, SettingsError, "key-to-query"),
        ({"preset": "explain", "top_scores": 3}, SettingsError, "give --generate"),
        ({"generate": 4, "max_tokens": 8}, SentenceError, "never cut; give --max-tokens 11"),
        ({"answer": "sat " * 99}, SentenceError, "never cut; shorten it"),
        ({"chat": True}, ModelError, "no chat template"),
    ],
)
def test_what_cannot_be_answered_is_refused(writer, options, error, fix):
    with pytest.raises(error, match=fix):
        attnflow.analyze(PROMPT, writer, **options)


def test_a_model_that_writes_nothing_is_refused(reviewer, model_of):
    for model in (reviewer, model_of("bart")):
        with pytest.raises(ModelError, match="cannot write an answer"):
            attnflow.analyze(PROMPT, model, generate=2)


def test_a_space_at_a_prompts_end_joins_the_answer_as_in_one_text(writer):
    spaced, plain = (
        attnflow.analyze(prompt, writer, answer="sat", preset="explain")
        for prompt in ("The cat ", "The cat")
    )
    assert spaced.tokens == plain.tokens == [START, "The", "cat", "sat"]
    assert spaced.edge_flows.tolist() == plain.edge_flows.tolist()
