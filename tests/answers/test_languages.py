"""Translators read and write the languages that are asked for, as they do in transformers."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import attnflow
from attnflow import SentenceError, SettingsError
from support.translators import GERMAN, save_translator

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")

TEXT = "The cat sat."
LANGUAGES = {
    "marian": (None, None),
    "m2m100": ("fr", "de"),
    "nllb": ("fra_Latn", "deu_Latn"),
    "mbart50": ("fr_XX", "de_DE"),
    "mbart": ("fr_XX", "de_DE"),
}


@pytest.fixture(scope="module")
def translator_of(tmp_path_factory):
    return functools.cache(lambda family: save_translator(tmp_path_factory.mktemp(family), family))


def loaded(folder, source=None, target=None):
    languages = {"src_lang": source, "tgt_lang": target} if source else {}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder, **languages)


def ids_of(found):
    return found.flows.encodings["id"][0].tolist()


@pytest.mark.parametrize("family", LANGUAGES)
def test_an_answer_has_the_probabilities_that_training_would_give_it(translator_of, family):
    folder, (source, target) = translator_of(family), LANGUAGES[family]
    model, tokenizer = loaded(folder, source, target)
    inputs = tokenizer(TEXT, text_target=GERMAN[0], return_tensors="pt")
    with torch.no_grad():
        chances = model(**inputs).logits[0].softmax(-1).gather(1, inputs.labels.T)[:, 0]
    own = ~torch.isin(inputs.labels[0], torch.tensor(tokenizer(text_target="").input_ids))
    options = {"model": folder, "source_lang": source, "target_lang": target, "preset": "explain"}
    found = attnflow.analyze(TEXT, answer=GERMAN[0], **options)
    assert ids_of(found)[: inputs.input_ids.shape[1]] == inputs.input_ids[0].tolist()
    assert found.answer_probabilities == pytest.approx(chances[own].numpy(), rel=1e-3)
    assert [word.form for word in found.answer_words][2] == "saß"
    run = attnflow.run([{"text": TEXT, "de": GERMAN[0]}], answer_field="de", **options)
    stored = run.to_pandas("answer_word_scores").query("method == 'relevance'").score
    assert stored.to_numpy() == pytest.approx(
        found.answer_word_scores["relevance"].ravel(), abs=1e-4
    )


@pytest.mark.parametrize("family", ["marian", "m2m100", "nllb"])
def test_a_generated_translation_is_transformers_own(translator_of, family):
    folder, (source, target) = translator_of(family), LANGUAGES[family]
    model, tokenizer = loaded(folder, source, target)
    forced = tokenizer(text_target="a").input_ids[0] if target else None
    inputs = tokenizer(TEXT, return_tensors="pt")
    written = model.generate(**inputs, forced_bos_token_id=forced, max_new_tokens=4 + bool(target))
    found = attnflow.analyze(TEXT, folder, generate=4, source_lang=source, target_lang=target)
    assert ids_of(found) == [*inputs.input_ids[0].tolist(), *written[0].tolist()]


@pytest.mark.parametrize("family", ["marian", "m2m100"])
def test_sentencepiece_tokens_know_their_characters(translator_of, family):
    text, options = "  The 猫 ﬁne…  </s>cat sat", {"source_lang": LANGUAGES[family][0], "heads": 0}
    run = attnflow.run([text], model=translator_of(family), **options)
    _, tokenizer = loaded(translator_of(family), *LANGUAGES[family])
    assert ids_of(run.analyze(0)) == tokenizer(text).input_ids
    tokens = run.to_pandas("tokens").dropna(subset="char_start")
    covered = [text[int(token.char_start) : int(token.char_end)] for token in tokens.itertuples()]
    assert "".join(covered).replace(" ", "") == text.replace(" ", "")
    assert {"猫", "</s>"} <= {*covered}
    for given in ({"max_tokens": 4}, {"pair": "Hi"}):
        found = attnflow.analyze(TEXT, translator_of(family), **options, **given)
        cut = {"truncation": True, "max_length": given.get("max_tokens", 96)}
        assert ids_of(found) == tokenizer(TEXT, given.get("pair"), **cut).input_ids


def test_languages_are_never_guessed(translator_of, writer, caplog):
    folder = translator_of("nllb")
    for options, fix in [
        ({"target_lang": "deu_Latn"}, "does not guess; give --source-lang"),
        ({"source_lang": "eng_Latn"}, "does not guess; give --target-lang"),
        ({"source_lang": "eng_Latn", "target_lang": "de"}, "its codes include deu_Latn"),
        ({"model": writer, "source_lang": "en"}, "leave out --source-lang"),
        ({"model": translator_of("marian"), "target_lang": "fr"}, "leave out --target-lang"),
    ]:
        with pytest.raises(SettingsError, match=fix):
            attnflow.analyze(TEXT, **{"model": folder, "generate": 1} | options)
    with pytest.raises(SettingsError, match="does not guess; give --source-lang"):
        attnflow.analyze(TEXT, folder)
    assert attnflow.analyze(TEXT, folder, source_lang="deu_Latn").tokens[0] == "deu_Latn"


def test_the_target_that_a_checkpoint_forces_is_used_and_recorded(translator_of):
    folder = shutil.copytree(translator_of("nllb"), Path("model"))
    _, tokenizer = loaded(folder)
    saved = json.loads((file := folder / "generation_config.json").read_text())
    saved["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids("ron_Latn")
    file.write_text(json.dumps(saved))
    for model in (folder, own := loaded(folder)):
        found = attnflow.analyze(TEXT, model, generate=1, source_lang="FRA_latn")
        assert (found.tokens[0], found.tokens[-2]) == ("fra_Latn", "ron_Latn")
        assert (found.settings.source_lang, found.settings.target_lang) == ("fra_Latn", "ron_Latn")
    assert (own[1].src_lang, own[1].tgt_lang) == ("eng_Latn", None)


def test_a_marian_model_of_several_languages_gets_its_code_once(translator_of):
    folder = translator_of("marian-multi")
    expected = loaded(folder)[1](f">>fra<< {TEXT}").input_ids
    for text, target in [(TEXT, "fra"), (f">>fra<< {TEXT}", None), (f">>fra<< {TEXT}", ">>fra<<")]:
        found = attnflow.analyze(text, folder, generate=1, target_lang=target)
        assert ids_of(found)[:-2] == expected
    for text, target, cause in [(TEXT, None, "name one"), (f">>deu<< {TEXT}", "fra", "another")]:
        with pytest.raises(SentenceError, match=cause):
            attnflow.analyze(text, folder, generate=1, target_lang=target)
