"""Architectures that do something unusual are right, or refused with the cause."""

import numpy as np
import pytest
import transformers

import attnflow
from attnflow import SentenceError, SettingsError
from attnflow.attention.sources import open_model
from attnflow.core.text.records import Record
from attnflow.evaluation.rankings import Case
from support import oracles
from support.models import TEXTS, enlarge_logits, save_model, unsettle

CAUSAL = "AutoModelForCausalLM"
BARE = {"start_token": False, "drop": "none"}  # As the oracles read a text.


def saved(folder, family, **more):
    return save_model(folder, family, **{"task": CAUSAL, "edit": unsettle} | more)


def loaded(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def score_without_the_first(model, text):
    with open_model(model, None, "cpu", {"weights": "gradient", "label": "sat"}) as (
        reader,
        network,
    ):
        case = Case(reader.tokenize([Record(text)])[0], reader.settings, network)
        return case.hiding([frozenset([0])])[0][0]


def test_large_logits_leave_relevance_precise(tmp_path):
    """A model this small needs logits near -2,000 to round as badly as GPT-2 does at -100."""

    def enlarge(model, tokenizer):
        enlarge_logits(model, tokenizer)
        model.transformer.ln_f.bias[0] = -400

    model, tokenizer = loaded(folder := saved(tmp_path, "gpt2", edit=enlarge, vocab_size=50_000))
    for text in TEXTS:
        assert attnflow.analyze(text, folder, preset="explain", answer="Dogs bark!").max_flow > 0
    weights = attnflow.analyze(TEXTS[0], folder, preset="signed", heads="each", residual=0, **BARE)
    expected = oracles.signed_weights_of(model.double(), tokenizer, TEXTS[0])
    expected /= abs(expected).sum((1, 2, 3), keepdims=True) / 3 / len(weights.tokens)
    np.testing.assert_allclose(weights.signed_weights, expected, atol=2e-4)


def test_a_soft_cap_on_the_logits_is_not_disturbed(tmp_path):
    def shift(model, tokenizer):
        model.lm_head.weight += 0.5

    model, tokenizer = loaded(folder := saved(tmp_path, "gemma2", edit=shift))
    chances = model(tokenizer(TEXTS[0], return_tensors="pt").input_ids).logits[0, -1].softmax(-1)
    found = attnflow.analyze(TEXTS[0], folder, preset="explain", **BARE)
    assert found.probability == pytest.approx(chances.max().item(), rel=1e-4)


def test_a_mask_token_that_a_decoder_never_learned_hides_nothing(writer):
    model, tokenizer = loaded(writer)
    expected = score_without_the_first((model, tokenizer), "The cat")
    tokenizer.mask_token = "#"
    assert score_without_the_first((model, tokenizer), "The cat") == expected


def test_a_hidden_token_does_not_leak_through_per_layer_embeddings(tmp_path):
    folder = saved(tmp_path, "gemma4_text")
    first, second = (score_without_the_first(folder, f"{word} cat") for word in ("The", "Dogs"))
    assert first == pytest.approx(second, abs=1e-5)


def test_per_layer_embeddings_are_part_of_their_tokens_relevance(tmp_path):
    """The model has no bias, so its tokens' parts must add up to all that reaches the top."""
    folder = saved(tmp_path, "gemma4_text")
    found = attnflow.analyze(TEXTS[0], folder, preset="explain", label="sat", versus="mat")
    assert found.signed_weights[0, 0].sum() == pytest.approx(found.explained_score, abs=1e-4)


def test_attention_sinks_get_a_caveat_and_are_never_scaled_away(tmp_path):
    found = attnflow.analyze(TEXTS[0], folder := saved(tmp_path, "gpt_oss"), **BARE)
    assert "attention sinks" in found.caveat and found.attention.sum(-1).min() < 0.99
    np.testing.assert_allclose(
        found.attention, oracles.attention_of(*loaded(folder), TEXTS[0]), atol=1e-5
    )
    with pytest.raises(SettingsError, match="would scale away"):
        attnflow.analyze(TEXTS[0], folder, drop="first")


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_gated_delta_rule_conserves_relevance_in_either_precision(tmp_path, family):
    options = {
        "model": saved(tmp_path, family),
        "preset": "explain",
        "label": "sat",
        "versus": "mat",
    }
    wide, narrow = (attnflow.analyze(TEXTS[2], dtype=t, **options) for t in ("float32", "bfloat16"))
    assert wide.signed_weights[0, 0].sum() == pytest.approx(wide.explained_score, abs=1e-4)
    assert np.corrcoef(*(x.scores["relevance"].values[0] for x in (wide, narrow)))[0, 1] > 0.95


def test_under_longrope_a_sentence_does_not_depend_on_its_batch(tmp_path):
    folder = saved(tmp_path, "phi3")
    run = attnflow.run(TEXTS, model=folder, store="edges", **BARE)
    for index, text in enumerate(TEXTS):
        expected = oracles.attention_of(*loaded(folder), text)
        np.testing.assert_allclose(run.analyze(index).attention, expected, atol=1e-5)
    for crossing in ({"answer": "Birds sing."}, {"preset": "explain", "label": "purr"}):
        with pytest.raises(SentenceError, match=r"\(LongRoPE\) above 8 tokens"):
            attnflow.analyze(TEXTS[0], folder, **crossing, **BARE)


def with_experts(model, tokenizer):
    """Llama 4 leaves its experts' weights unset."""
    unsettle(model, tokenizer)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.normal_(std=0.3)


@pytest.mark.parametrize("family", ["llama4_text", "phimoe", "olmo"])
def test_routers_that_return_tuples_and_clipped_values_give_the_models_own_numbers(
    tmp_path, family
):
    model, tokenizer = loaded(folder := saved(tmp_path, family, edit=with_experts))
    options = {"model": folder, **BARE}
    plain = attnflow.analyze(TEXTS[0], **options)
    expected = oracles.attention_of(model, tokenizer, TEXTS[0])
    np.testing.assert_allclose(plain.attention, expected, atol=1e-5)
    signed = attnflow.analyze(TEXTS[0], preset="signed", heads="each", residual=0, **options)
    expected = oracles.signed_weights_of(model, tokenizer, TEXTS[0])
    expected /= abs(expected).sum((1, 2, 3), keepdims=True) / 3 / len(signed.tokens)
    np.testing.assert_allclose(signed.signed_weights, expected, atol=1e-3)
    found = attnflow.analyze(TEXTS[0], preset="explain", label=" sat", versus=" mat", **options)
    logits = model(tokenizer(TEXTS[0], return_tensors="pt").input_ids).logits[0, -1].tolist()
    sat, mat = (logits[n] for n in tokenizer(" sat mat").input_ids)
    assert found.explained_score == pytest.approx(sat - mat, abs=1e-4)
    if family != "phimoe":  # The others have no bias, so all the score reaches the tokens.
        assert found.signed_weights[0, 0].sum() == pytest.approx(sat - mat, abs=1e-4)


def test_a_model_may_change_a_linear_layers_output_in_place(tmp_path):
    """Gemma 3n does, which broke the gradients of oneDNN's layers."""
    folder = saved(tmp_path, "gemma3n_text")
    found = attnflow.analyze(TEXTS[0], folder, preset="signed", heads="each", residual=0, **BARE)
    expected = oracles.signed_weights_of(*loaded(folder), TEXTS[0])
    expected /= abs(expected).sum((1, 2, 3), keepdims=True) / 3 / len(found.tokens)
    np.testing.assert_allclose(found.signed_weights, expected, atol=1e-3)
