"""What is found out about a model, its tokens and its device, and said."""

from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow.attention import devices
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.checkpoints.model_info import read_info
from attnflow.attention.loading import Checkpoint
from attnflow.attention.sources import cached_checkpoint
from attnflow.core.options.settings import Settings
from attnflow.workers.kinds import flows
from support import oracles
from support.devices import break_device
from support.models import TEXTS, make_tokenizer, save_model

_GEMMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 4}
_XLNET = {"d_model": 16, "d_inner": 16, "n_layer": 2, "n_head": 2}


@pytest.mark.parametrize(
    ("kind", "sizes", "causal"),
    [
        ("xlnet", _XLNET, False),
        ("gemma3_text", _GEMMA | {"use_bidirectional_attention": True}, False),
        ("gemma3_text", _GEMMA, True),
        ("bert", {"hidden_size": 24, "num_hidden_layers": 1, "is_decoder": True}, True),
    ],
)
def test_a_decoder_is_known_by_its_attention_not_its_class(kind, sizes, causal):
    tokenizer = make_tokenizer("bare bytes")
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    (model := transformers.AutoModel.from_config(config)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    assert np.triu(oracles.plain_attention("model", TEXTS[0]), 1).any() != causal
    assert read_info(pin("model", None)).causal == causal
    for given in ("model", (model, tokenizer)):
        if causal:
            assert attnflow.analyze(TEXTS[0], given, scores="rollout-corrected").scores
        else:
            with pytest.raises(attnflow.SettingsError, match="for decoders"):
                attnflow.analyze(TEXTS[0], given, scores="rollout-corrected")


def test_an_added_token_keeps_its_letters():
    (tokenizer := make_tokenizer("bare bytes")).add_tokens(["kočka"])
    save_model("model", "gpt2", vocab_size=len(tokenizer))
    tokenizer.save_pretrained("model")
    assert attnflow.analyze("The kočka", "model").tokens[-1] == "kočka"


def test_doubled_special_tokens_are_pointed_out_and_can_be_avoided(cli, model_of):
    model = model_of("roberta")
    plain = attnflow.analyze("Dogs bark", model)
    assert cli("show", "Dogs bark", "--model", model).err == ""
    for text in ("<s>Dogs bark", "Dogs bark</s>"):
        assert cli("show", text, "--model", model).err.count("--no-special-tokens") == 1
    assert cli("show", "<s>Dogs bark</s>", "--model", model, "--no-special-tokens").err == ""
    run = attnflow.run(["<s>Dogs bark</s>"], model=model, special_tokens=False, max_tokens=9)
    assert run.to_pandas("tokens").token.tolist() == plain.tokens
    assert run.to_pandas("tokens").is_special.tolist() == plain.is_special.tolist()
    assert run.to_pandas().max_flow.to_numpy() == pytest.approx(plain.max_flow)


@pytest.mark.parametrize(("family", "said"), [("t5", True), ("bart", True), ("gpt2", False)])
@pytest.mark.slow
def test_an_encoder_decoder_says_that_only_its_encoder_ran(cli, model_of, family, said):
    run = attnflow.run(TEXTS[:1], model=model_of(family))
    run.report("a.html")
    run.analyze(0).plot("a.svg")
    for text in (
        Path("a.svg").read_text(),
        cli("show", "Hi", "--model", model_of(family), "--json").out,
        cli("show", "Hi", "--model", model_of(family)).err,
        cli("status").out,
        Path("a.html").read_text(),
        str(run.to_pandas("runs").caveat[0]),
    ):
        assert ("Only its encoder" in text) == said


def test_the_callers_lower_precision_changes_no_flow(model_of):
    folder = model_of("bert", "AutoModelForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    given = (model, transformers.AutoTokenizer.from_pretrained(folder))
    for preset in ("heads", "signed"):
        expected = attnflow.analyze(TEXTS[2], given, preset=preset).attention
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast("cpu"):
                assert (
                    attnflow.analyze(TEXTS[2], given, preset=preset).attention == expected
                ).all()
            assert torch.get_float32_matmul_precision() == "medium"
        finally:
            torch.set_float32_matmul_precision("highest")


def test_one_checkpoint_serves_attention_before_and_after_gradients(model_of):
    checkpoint = Checkpoint(pin(model_of("gpt2", "AutoModelForCausalLM"), None), "cpu")
    tokens = [checkpoint.attention.inputs.made_up()]
    before = checkpoint.attention.attend(tokens, [0])
    explainers = {checkpoint.for_weights(Settings(weights=w)) for w in ("gradient", "signed")}
    assert len(explainers) == 1 and checkpoint.attention not in explainers
    assert (checkpoint.attention.attend(tokens, [0]) == before).all()


def test_a_broken_device_stops_a_run_and_blames_no_sentence(tiny, monkeypatch):
    attend, options = flows.attend, {"model": tiny, "name": "mine", "device": "cpu"}
    with monkeypatch.context() as patch, pytest.raises(attnflow.RunStoppedError, match="no longer"):

        def breaking(model, run, batch):
            break_device(model.device, patch.setattr)
            return attend(model, run, batch)

        patch.setattr(flows, "attend", breaking)
        attnflow.run(TEXTS, **options)
    assert attnflow.load("mine").status().failed == 0
    assert attnflow.run(TEXTS, **options).status().done == 6


def test_a_gpu_that_refuses_to_free_its_memory_raises_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", refusal := Mock(side_effect=RuntimeError))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    devices.release_memory(torch.device("cuda:0"))
    assert refusal.called


@pytest.fixture(params=["old driver", "old card", "no CUDA build"])
def cause(request, monkeypatch, tmp_path):
    """A GPU that is there and cannot be used, as PyTorch reports one. Gives the words for it."""
    old_card = request.param == "old card"
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Go")
    for name, answer in {
        "is_available": Mock(return_value=old_card),
        "device_count": Mock(return_value=1),
        "init": Mock(side_effect=None if old_card else too_old),
        "get_arch_list": Mock(return_value=["sm_75", "sm_100", "compute_120"] * old_card),
        "get_device_capability": Mock(return_value=(7, 0)),
        "get_device_name": Mock(return_value="Tesla V100"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch.version, "cuda", None if request.param == "no CUDA build" else "13.0")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_DRIVER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._warn_once.cache_clear(), cached_checkpoint.cache_clear()
    return {"old driver": "driver on your system is too old", "old card": "V100 is too old"}.get(
        request.param, "built without CUDA"
    )


def test_a_gpu_that_cannot_be_used_is_named_with_the_wheel_that_mends_it(cli, tiny, cause):
    fallen, refused = (cli("show", "Hi", "--model", tiny, "--device", d) for d in ("auto", "cuda"))
    assert (fallen.status, refused.status) == (0, 2)
    (checked,) = [line for line in cli("doctor").out.splitlines() if line[6:].startswith("device")]
    assert checked.startswith("FAIL")
    for said in (fallen.err, refused.err, checked):
        assert cause in said and "whl/cu126" in said
