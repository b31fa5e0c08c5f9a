"""Models that are more than a stack of attention layers over text."""

import json

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow.attention.checkpoints import hybrids
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.checkpoints.model_info import read_info
from support import oracles
from support.models import FAMILIES, HYBRIDS, TEXTS, make_tokenizer, save_model

CAUSAL = "AutoModelForCausalLM"


def assert_flows_and_gradients_are_the_models_own(folder, task):
    model = getattr(transformers, task).from_pretrained(folder, attn_implementation="eager")
    given = (model, transformers.AutoTokenizer.from_pretrained(folder))
    run = attnflow.run(TEXTS[:3], model=folder, start_token=False)
    expected = [
        oracles.lp_value(head.mT)
        for text in TEXTS[:3]
        for head in oracles.attention_of(*given, text)
    ]
    assert run.to_pandas().max_flow.tolist() == pytest.approx(expected, rel=1e-4)
    assert read_info(pin(folder, None)).layout.triangular
    found = attnflow.analyze(TEXTS[2], folder, preset="signed", heads="each", start_token=False)
    weights = oracles.signed_weights_of(*given, TEXTS[2])
    np.testing.assert_allclose(
        found.scores["net-attention"].values, weights.sum((1, 2)), rtol=1e-3, atol=1e-4
    )
    return run


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrids_flows_are_those_of_its_attention_layers(model_of, family):
    run = assert_flows_and_gradients_are_the_models_own(model_of(family, CAUSAL), CAUSAL)
    assert set(run.to_pandas("layer_flows").layer) == {0, 1}
    assert "in only 2 of its 5 layers (1, 3)" in run.status().caveat


def test_the_attention_layers_are_recorded_and_exported(cli, db, model_of, tiny):
    hybrid = attnflow.run(["Hi"], db, model=model_of("lfm2", CAUSAL))
    hybrid.export("copy.db")
    for run in (hybrid, attnflow.load(hybrid.name, "copy.db")):
        (row,) = run.to_pandas("runs").itertuples()
        assert (row.n_layers, json.loads(row.attention_layers)) == (2, [1, 3])
    assert attnflow.run(["Hi"], db, model=tiny).to_pandas("runs").attention_layers.isna().all()
    assert "cannot see" in cli("show", "Hi", "--model", model_of("lfm2", CAUSAL)).err


def test_a_kind_of_layer_that_is_not_known_is_never_taken_for_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(hybrids, "_NO_MATRIX", set())
    with pytest.raises(attnflow.ModelError, match="attention for 2 of its 5 layers"):
        attnflow.analyze("Hi", save_model(tmp_path / "model", "lfm2"))


def test_a_model_with_no_attention_is_refused(tmp_path):
    with pytest.raises(attnflow.ModelError, match="not one stack of attention"):
        attnflow.analyze("Hi", save_model(tmp_path / "model", "lfm2", layer_types=["conv"] * 5))


@pytest.mark.parametrize(
    ("kind", "text_kind", "vision_kind"),
    [("llava", "llama", "clip_vision_model"), ("gemma3", "gemma3_text", "siglip_vision_model")],
)
def test_a_multimodal_checkpoint_gives_the_flows_of_its_text_side(kind, text_kind, vision_kind):
    tokenizer = make_tokenizer("bare bytes")
    text = FAMILIES["llama"][2] | {"vocab_size": len(tokenizer), "head_dim": 6}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text | {"model_type": text_kind},
        vision_config=vision | {"model_type": vision_kind},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    run = assert_flows_and_gradients_are_the_models_own("model", "AutoModelForImageTextToText")
    assert run.status().caveat.startswith("Only its text side runs")
    assert run.settings["max_tokens"] == 96
