import json
from pathlib import Path

import pytest
import torch
from transformers import BertModel

import attnflow
from attnflow.attention import devices
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.loading import Checkpoint
from support.marks import sqlite_only
from support.models import TEXTS, save_model
from support.results import assert_same_rows


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remove_tokenizer(folder):
    for path in [*Path(folder).glob("tokenizer*"), *Path(folder).glob("vocab*")]:
        path.unlink()


def need_remote_code(folder):
    Path(folder, "custom.py").write_text("raise SystemExit('the model ran its own code')")
    change_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: change_config(folder, num_hidden_layers=4), "would be random"),
        (
            lambda folder: change_config(folder, model_type="vit"),
            "reads images, and there are none",
        ),
        (
            lambda folder: change_config(folder, model_type="clip"),
            "reads images, and there are none",
        ),
        (lambda folder: Path(folder, "model.safetensors").write_bytes(b"cut short"), "Cannot load"),
        (lambda folder: Path(folder, "config.json").unlink(), "no config.json"),
        (remove_tokenizer, "no tokenizer files"),
        (need_remote_code, "never runs"),
    ],
)
def test_a_damaged_model_is_refused_and_nothing_is_stored(tmp_path, damage, message):
    folder = save_model(tmp_path / "model")
    damage(folder)
    with pytest.raises(attnflow.ModelError, match=message):
        attnflow.run(TEXTS, "flows.db", model=folder)
    assert not Path("flows.db").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layers: layers[1:], "attention for 2 of its 3 layers"),
        (lambda layers: (None, *layers[1:]), "attention for 2 of its 3 layers"),
        (lambda layers: (), "attention for 0 of its 3 layers"),
        (lambda layers: [layer[..., :2] for layer in layers], "attention of shape"),
        (lambda layers: [layer.log() for layer in layers], "not a distribution"),
    ],
)
def test_attention_that_is_missing_or_misshapen_is_refused(tiny, monkeypatch, spoil, message):
    forward = BertModel.forward

    def spoiled(self, **inputs):
        outputs = forward(self, **inputs)
        outputs.attentions = spoil(outputs.attentions)
        return outputs

    monkeypatch.setattr(BertModel, "forward", spoiled)
    with pytest.raises(attnflow.ModelError, match=message):
        attnflow.run(TEXTS, model=tiny)


def test_a_model_that_padding_disturbs_is_run_without_padding(tiny, monkeypatch):
    reference = attnflow.run(TEXTS, "reference.db", model=tiny)
    forward = BertModel.forward
    monkeypatch.setattr(
        BertModel, "forward", lambda self, attention_mask, **inputs: forward(self, **inputs)
    )
    assert_same_rows(attnflow.run(TEXTS, model=tiny), reference)


@sqlite_only
def test_nan_attention_fails_its_sentence_alone(tmp_path, db):
    def poison(model, tokenizer):
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("Dogs")] = torch.nan

    run = attnflow.run(TEXTS, db, model=save_model(tmp_path / "model", edit=poison), store="edges")
    (failure,) = run.status().failures
    assert (failure.sentence, "NaN" in failure.error) == (1, True)
    for view in ("head_flows", "layer_flows", "token_flows", "edge_flows"):
        assert set(run.to_pandas(view).sentence) == {0, 2, 3, 4, 5}


@pytest.mark.slow
def test_a_sentence_that_exhausts_memory_fails_alone(tiny, monkeypatch):
    forward = BertModel.forward

    def small_device(self, input_ids, **inputs):
        if input_ids.shape[1] > 12:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, input_ids=input_ids, **inputs)

    monkeypatch.setattr(BertModel, "forward", small_device)
    status = attnflow.run(TEXTS * 3, model=tiny, device="cpu").status()
    assert (status.state, status.done) == ("done", 15)
    assert [(f.sentence, f.error) for f in status.failures] == [
        (i, "cpu ran out of memory (tried 3 times alone)") for i in (2, 8, 14)
    ]


def test_a_folder_that_changed_is_noticed(tmp_path):
    folder = save_model(tmp_path / "model")
    pinned = pin(folder, None)
    attnflow.run(TEXTS, model=folder, name="first")
    save_model(folder, seed=1)
    with pytest.raises(attnflow.RunConflictError, match="--revision sha256:"):
        attnflow.run(TEXTS, model=folder, name="first")
    with pytest.raises(attnflow.ModelError, match="have changed"):
        Checkpoint(pinned)


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(devices.choose_device("auto")) == chosen
