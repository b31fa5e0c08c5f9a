"""Prompts that are answered together, beside a model that reads each whole text afresh."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow import SentenceError
from attnflow.attention.sources import open_model
from attnflow.core.text.records import Record
from support.models import save_model, unsettle

CAUSAL, BOTH = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
PROMPTS = ["The cat sat on", "Hi", "Dogs bark", "The cat", "the mat sat on the cat"]
MOST = 3


@pytest.fixture
def rows(monkeypatch):
    """How many rows each call of `generate` had."""
    counts, generate = [], transformers.GenerationMixin.generate

    def counted(network, input_ids, **named):
        counts.append(len(input_ids))
        return generate(network, input_ids, **named)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", counted)
    return counts


@contextmanager
def opened(model, texts=PROMPTS, **options):
    with open_model(model, None, "cpu", {"generate": MOST, **options}) as (reader, network):
        prompts = reader.tokenize([Record(text) for text in texts])
        yield network, [each.encoding for each in prompts if not each.error], reader.settings


def loaded(folder, task=CAUSAL):
    network = getattr(transformers, task).from_pretrained(folder, attn_implementation="eager")
    return network, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def slowly(network, prompt, stops):
    """An answer's ids, and whether it is cut off, with no cache and no padding."""
    ids, opening = (prompt["id"][prompt["decoded"] == side].tolist() for side in (False, True))
    new = []
    while len(new) <= MOST and not set(new) & set(stops):
        given = {"input_ids": ids, "decoder_input_ids": opening + new} if opening else {}
        given = {k: torch.tensor([v]) for k, v in (given or {"input_ids": ids + new}).items()}
        new.append(int(network(**given, use_cache=False).logits[0, -1].argmax()))
    return [n for n in new[:MOST] if n not in stops] or new[:1], new[-1] not in stops


def assert_as_alone(network, model, prompts, settings):
    found = [(each.ids, each.truncated) for each in model.generate(prompts, settings)]
    assert found == [slowly(network, prompt, settings.stop_tokens) for prompt in prompts]


@pytest.mark.parametrize("family", ["gpt2", "sliding", "lfm2", "qwen3_next", "t5", "bart"])
def test_a_group_has_the_answers_of_its_prompts(family, rows):
    task = BOTH if family in ("t5", "bart") else CAUSAL
    more = {"decoder_start_token_id": 2, "tie_word_embeddings": False} if task == BOTH else {}
    more |= {"decoder_attention_heads": 4} if family == "bart" else {}
    folder = save_model("model", family, task=task, edit=unsettle, **more)
    network, _ = loaded(folder, task)
    with opened(folder) as (model, prompts, settings):
        assert_as_alone(network, model, prompts, settings)
        settings = settings.with_options(stop_tokens=(slowly(network, prompts[2], ())[0][1],))
        rows.clear()
        assert_as_alone(network, model, prompts, settings)
    assert rows == [len(prompts)]


def test_a_group_stays_on_one_side_of_longropes_switch(rows):
    folder = save_model("model", "phi3", task=CAUSAL, edit=unsettle)
    texts = [*PROMPTS, "The cat sat on the mat " * 2, "Dogs bark on the mat " * 3]
    with opened(folder, texts) as (model, prompts, settings):
        assert_as_alone(loaded(folder)[0], model, prompts, settings)
    assert max(rows) == len(prompts) - 2 > 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["no mask", "mixed rows"])
def test_a_model_that_a_group_would_change_answers_each_prompt_alone(writer, rows, fault, dtype):
    network, tokenizer = loaded(writer)
    with opened((network, tokenizer), dtype=dtype) as (model, prompts, settings):
        if fault == "no mask":
            model.network.register_forward_pre_hook(
                lambda _, args, named: (args, named | {"attention_mask": None}), with_kwargs=True
            )
        else:
            model.network.model.norm.register_forward_hook(lambda *seen: seen[2] + seen[2].mean(0))
        model.generate(prompts, settings)
        rows.clear()
        assert_as_alone(model.network, model, prompts, settings)
    assert max(rows) == 1


def test_roberta_numbers_its_tokens_as_it_does_in_a_plain_pass():
    folder = save_model("model", "roberta", task=CAUSAL, edit=unsettle, is_decoder=True)
    with opened(folder) as (model, prompts, settings):
        assert_as_alone(loaded(folder)[0], model, prompts, settings)


def test_an_answer_may_cross_longropes_switch():
    folder = save_model("model", "phi3", task=CAUSAL, edit=unsettle)
    texts = ["The" + " cat" * n for n in range(3, 9)]
    with opened(folder, texts) as (model, prompts, settings):
        assert_as_alone(loaded(folder)[0], model, prompts, settings)


def test_a_loaded_models_generation_config_is_ignored_and_left_as_it_was(writer):
    network, tokenizer = loaded(writer)
    own = network.generation_config
    own.update(num_beams=3, min_new_tokens=9, no_repeat_ngram_size=1, forced_eos_token_id=5)
    with opened((network, tokenizer)) as (model, prompts, settings):
        assert_as_alone(network, model, prompts, settings)
    assert network.generation_config is own and own.num_beams == 3


def test_a_near_tie_is_decided_alone(writer):
    network, tokenizer = loaded(writer)

    def tie(module, inputs, logits):
        """Tokens 7 and 8 tie, apart from an error that depends on the number of rows."""
        best = logits.amax(-1) + 1
        logits[..., 7], logits[..., 8] = best, best + (2e-6 if len(logits) > 1 else -2e-6)

    with opened((network, tokenizer)) as (model, prompts, settings):
        model.network.lm_head.register_forward_hook(tie)
        assert [each.ids for each in model.generate(prompts, settings)] == [[7] * MOST] * 5


@pytest.mark.parametrize("room", [2, 1, 0])
def test_a_group_shrinks_until_it_fits_in_memory(writer, room):
    network, tokenizer = loaded(writer)

    def fill(module, inputs, logits):
        if len(logits) > room:
            raise torch.OutOfMemoryError

    with opened((network, tokenizer)) as (model, prompts, settings):
        expected = [model.generate([prompt], settings)[0] for prompt in prompts]
        model.generate(prompts, settings)
        model.network.lm_head.register_forward_hook(fill)
        if room:
            assert model.generate(prompts, settings) == expected
        else:
            with pytest.raises(SentenceError, match="out of memory"):
                model.generate(prompts, settings)


def test_chats_have_the_answers_that_they_have_alone(chatter, rows):
    with opened(chatter, chat=True) as (model, prompts, settings):
        assert_as_alone(loaded(chatter)[0], model, prompts, settings)
    assert max(rows) == len(PROMPTS)


def test_16_bit_prompts_are_answered_together(writer, rows):
    with opened(writer, dtype="bfloat16") as (model, prompts, settings):
        model.generate(prompts, settings)
        rows.clear()
        model.generate(prompts, settings)
    assert rows == [len(prompts)]


def test_a_nan_fails_its_prompt_and_changes_no_other():
    def spoil(model, tokenizer):
        model.transformer.wpe.weight[30] = np.nan

    folder = save_model("model", "gpt2", task=CAUSAL, edit=spoil)
    texts = ["Dogs bark", "The" + " cat" * 28, "Hi"]
    with opened(folder, texts) as (model, prompts, settings):
        with pytest.raises(SentenceError, match="NaN"):
            model.generate(prompts, settings)
        expected = [model.generate([prompt], settings)[0].text for prompt in prompts[::2]]
    found = attnflow.run(texts, model=folder, generate=MOST, heads=0).to_pandas("sentences")
    assert found.state.tolist() == ["done", "failed", "done"]
    assert found.answer[::2].tolist() == expected
    assert [*attnflow.evaluate(texts, folder, generate=MOST, methods=["random"]).failures] == [1]
