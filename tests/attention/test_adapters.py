import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import peft
import pytest
import torch
import transformers

import attnflow
from attnflow.attention.checkpoints import adapters
from attnflow.attention.checkpoints.hub import Pin, pin
from attnflow.attention.loading import Checkpoint
from attnflow.core.network.layout import Layout
from attnflow.core.options.settings import Settings
from attnflow.workers.cluster.checkpoints import Checkpoints
from support import oracles
from support.marks import sqlite_only
from support.models import TEXTS, save_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"


def save_adapter(base, task=CAUSAL, loading=None, words=(), **options):
    """Into the folder `adapter`. Returns the adapted model, and its tokenizer."""
    torch.manual_seed(1)
    kind, tokenizer = getattr(transformers, task), transformers.AutoTokenizer.from_pretrained(base)
    model = kind.from_pretrained(base, attn_implementation="eager", **loading or {})
    if words:
        tokenizer.add_tokens(list(words))
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained("adapter")
    options = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | options
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():  # As training would.
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return adapted, tokenizer


def change_adapter(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "saved_as", "options"),
    [
        ("llama", CAUSAL, {}),
        ("gpt2", CAUSAL, {}),
        ("llama", CAUSAL, {"use_dora": True}),
        ("llama", CAUSAL, {"words": ["much longer"]}),
        ("llama", CAUSAL, {"words": ["much longer"], "modules_to_save": ["embed_tokens"]}),
        ("llama", CAUSAL, {"init_lora_weights": "pissa"}),
        ("llama", CAUSAL, {"task": "AutoModel", "task_type": None}),
        (
            "bert",
            "AutoModel",
            {"task": CLASSIFIER, "task_type": "SEQ_CLS", "loading": {"num_labels": 3}},
        ),
    ],
)
def test_an_adapter_gives_the_attention_and_gradients_that_peft_does(
    model_of, family, saved_as, options
):
    base, text = model_of(family, saved_as), TEXTS[2]
    given = save_adapter(base, **options)
    expected = oracles.attention_of(*given, text)
    for model in ("adapter", given):
        found = attnflow.analyze(text, model, start_token=False)
        np.testing.assert_allclose(found.attention, expected, atol=5e-5)
    plain = attnflow.analyze(TEXTS[0], base, start_token=False).attention
    assert abs(plain - oracles.attention_of(*given, TEXTS[0])).max() > 0.01
    if options.get("task") != "AutoModel":
        found = attnflow.analyze(text, "adapter", preset="signed", heads="each", start_token=False)
        weights = oracles.signed_weights_of(*given, text).sum((1, 2))
        np.testing.assert_allclose(
            found.scores["net-attention"].values, weights, rtol=2e-3, atol=2e-4
        )


@sqlite_only
def test_a_run_pins_the_adapter_and_its_base(tmp_path, db):
    base = save_model(tmp_path / "base", "llama", task=CAUSAL)
    given, pinned = save_adapter(base), pin(base, None)
    run = attnflow.run(TEXTS[:2], db, model="adapter", name="mine", start_token=False)
    stored = json.loads(run.to_pandas("runs").settings[0])
    assert (stored["base_model"], stored["base_revision"]) == (base, pinned.revision)
    assert stored["revision"] == pin("adapter", None).revision != pinned.revision
    settings = Settings.from_options(**stored)
    worker = Checkpoints().model_for(settings)
    tokens = run.analyze(0).flows.encodings[0]
    (found,) = Layout(worker.info.n_layers).sentences(worker.attend([tokens], range(4)), [tokens])
    np.testing.assert_allclose(found, oracles.attention_of(*given, TEXTS[0]), atol=5e-5)

    save_model(base, "llama", task=CAUSAL, seed=1)
    with pytest.raises(attnflow.RunConflictError, match="--base-revision sha256:"):
        attnflow.run(TEXTS[:2], db, model="adapter", name="mine", start_token=False)
    with pytest.raises(attnflow.ModelError, match="base have changed"):
        Checkpoint(Pin.of(settings))
    change_adapter(lora_alpha=3)
    assert pin("adapter", None).revision != stored["revision"]


def test_an_adapter_from_the_hub_is_pinned_to_both_commits(tmp_path, model_of, monkeypatch):
    given = save_adapter(base := model_of("llama", CAUSAL))
    change_adapter(base_model_name_or_path="lab/base")
    commits = {"base": "a" * 40, "lora": "b" * 40}
    for name, folder in (("base", base), ("lora", "adapter")):  # As a first use leaves the cache.
        cached, commit = tmp_path / "hub" / f"models--lab--{name}", commits[name]
        shutil.copytree(folder, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(commit)
    (absent := cached / ".no_exist" / commit).mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (absent / name).touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    found = attnflow.analyze(TEXTS[0], "lab/lora", start_token=False)
    assert Pin.of(found.settings) == Pin("lab/lora", "b" * 40, Pin("lab/base", "a" * 40))
    np.testing.assert_allclose(found.attention, oracles.attention_of(*given, TEXTS[0]), atol=5e-5)


def test_a_base_that_has_moved_can_be_named(cli, tmp_path, model_of):
    given = save_adapter(base := model_of("llama", CAUSAL))
    change_adapter(base_model_name_or_path=str(tmp_path / "gone"))
    assert "--base-model can name" in cli("show", "Hi", "--model", "adapter").err
    options = "--base-model", base, "--no-start-token", "--json", "--head", 1
    shown = cli("show", TEXTS[0], "--model", "adapter", *options)
    expected = oracles.lp_value(oracles.attention_of(*given, TEXTS[0])[1].mT)
    assert json.loads(shown.out)["heads"][0]["max_flow"] == pytest.approx(expected, rel=1e-4)
    assert "is no adapter" in cli("show", "Hi", "--model", base, "--base-model", base).err


def test_an_adapter_runs_in_half_precision(model_of):
    expected = oracles.attention_of(*save_adapter(model_of("llama", CAUSAL)), TEXTS[0])
    found = attnflow.analyze(TEXTS[0], "adapter", dtype="float16", start_token=False).attention
    assert 1e-6 < abs(found - expected).mean() < 2e-3


def other_base(**changes):
    change_adapter(base_model_name_or_path=save_model("other", "llama", task=CAUSAL, **changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: other_base(num_hidden_layers=2), "only one of them has model.layers.2"),
        (lambda: other_base(num_hidden_layers=4), "only one of them has model.layers.3"),
        (lambda: other_base(intermediate_size=8), "does not fit .* size mismatch"),
        (lambda: change_adapter(task_type="FEATURE_EXTRACTION"), "does not fit"),
        (lambda: change_adapter(peft_type="PREFIX_TUNING"), "reads only LoRA"),
        (lambda: change_adapter(alora_invocation_tokens=[1]), "activated LoRA"),
        (lambda: change_adapter(init_lora_weights="pissa_niter_4"), "cannot be repeated"),
        (lambda: change_adapter(init_lora_weights="loftq"), "Save the merged model"),
        (lambda: change_adapter(base_model_name_or_path=None), "names none"),
        (lambda: change_adapter(base_model_name_or_path="adapter"), "an adapter too"),
        (lambda: Path("adapter/adapter_config.json").write_text("{"), "Cannot read"),
        (lambda: Path("adapter/adapter_model.safetensors").unlink(), "no adapter_model"),
        (lambda: save_model("adapter", "llama"), "both a whole model and an adapter"),
    ],
)
def test_an_adapter_that_would_not_do_all_its_work_is_refused(model_of, damage, message):
    save_adapter(model_of("llama", CAUSAL))
    damage()
    with pytest.raises(attnflow.ModelError, match=message):
        attnflow.analyze("Hi", "adapter")


def test_without_peft_the_error_names_it(model_of, monkeypatch):
    save_adapter(model_of("gpt2", CAUSAL), lora_alpha=5)
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    with pytest.raises(attnflow.ModelError, match="pip install peft"):
        attnflow.analyze("Hi", "adapter")
