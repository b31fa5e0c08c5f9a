import json

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.core.options.settings import Settings
from attnflow.workers.cluster.checkpoints import Checkpoints
from support.marks import sqlite_only
from support.models import TEXTS

halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


@halves
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_attention_is_what_transformers_gives_in_that_type_with_whole_rows(model_of, family, dtype):
    folder = model_of(family)
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager", dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stack = model.get_encoder() if family == "t5" else model
    with torch.no_grad():
        layers = stack(**tokenizer(TEXTS[2], return_tensors="pt"), output_attentions=True)
    rounded = torch.cat(layers.attentions).transpose(0, 1).double().numpy()
    assert abs(rounded.sum(-1) - 1).max() > 1e-4
    wide = transformers.AutoModel.from_pretrained(folder)
    for given in (folder, (model, tokenizer), *[(wide, tokenizer)] * (family != "t5")):
        found = attnflow.analyze(
            TEXTS[2], given, dtype=dtype, device="cpu", start_token=False
        ).attention
        np.testing.assert_allclose(found, rounded / rounded.sum(-1, keepdims=True), atol=1e-6)
    assert wide.dtype == torch.float32


@halves
@sqlite_only
def test_a_run_records_its_type_and_is_never_resumed_in_another(cli, tiny, db, dtype):
    wide, half = (attnflow.run(TEXTS, db, model=tiny, dtype=each) for each in (None, dtype))
    assert json.loads(half.to_pandas("runs").settings[0])["dtype"] == dtype
    assert 1e-5 < abs(half.to_pandas().max_flow / wide.to_pandas().max_flow - 1).max() < 0.1
    shown = cli("show", "--run", half.name, "--sentence", 2, "--db", db, "--json").out
    assert shown == cli("show", TEXTS[2], "--model", tiny, "--dtype", dtype, "--json").out
    with pytest.raises(attnflow.RunConflictError, match=f"--dtype {dtype}, not float32"):
        attnflow.run(TEXTS, db, model=tiny, name=half.name)


def test_float16_with_a_drop_is_refused(cli, tiny):
    for dtype, drop in (("float16", "first"), ("float16", "none"), ("bfloat16", "first")):
        status = cli("show", "Hi", "--model", tiny, "--dtype", dtype, "--drop", drop).status
        assert (status == 2) == ((dtype, drop) == ("float16", "first"))


def test_a_worker_keeps_a_model_apart_for_each_type(tiny):
    loaded, revision = Checkpoints(), pin(tiny, None).revision
    for dtype in ("bfloat16", "float32", "bfloat16"):
        model = loaded.model_for(Settings(tiny, revision, dtype=dtype))
        assert model.dtype == getattr(torch, dtype)


def test_evaluate_takes_a_type(model_of):
    model = model_of("bert", "AutoModelForSequenceClassification")
    wide, half = (
        attnflow.evaluate(TEXTS[:1], model, methods="random", dtype=dtype).to_list()[0]
        for dtype in ("float32", "float16")
    )
    assert 0 < abs(wide["comprehensiveness"] - half["comprehensiveness"]) < 0.01
