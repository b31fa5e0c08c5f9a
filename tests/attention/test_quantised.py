"""A quantised checkpoint computes in the type that its run records, or is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import attnflow
from attnflow import ModelError, SettingsError
from attnflow.attention.sources import open_model
from support.models import TEXTS, save_model

FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def described_as(source, quantised):
    file = shutil.copytree(source, Path("model")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantised}))
    return "model"


def by_name_and_loaded(writer, quantised):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(writer)
    loaded.config.quantization_config = quantised
    own = loaded, transformers.AutoTokenizer.from_pretrained(writer)
    return described_as(writer, quantised), own


@pytest.mark.parametrize(
    ("quantised", "dtype"),
    [
        ({"load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}, "bfloat16"),
        ({"load_in_8bit": True}, "float16"),
        ({"quant_method": "awq", "bits": 4}, "float16"),
        ({"quant_method": "gptq", "bits": 4}, "float16"),
    ],
)
def test_a_type_that_its_kernels_would_ignore_is_refused(writer, quantised, dtype):
    for model in by_name_and_loaded(writer, {"quant_method": "bitsandbytes"} | quantised):
        with pytest.raises(SettingsError, match=f"give --dtype {dtype}"):
            attnflow.analyze("Hi", model)


def test_kernels_that_may_have_no_gradient_explain_nothing(writer):
    for model in by_name_and_loaded(writer, {"quant_method": "gptq", "bits": 4}):
        with pytest.raises(SettingsError, match="no gradient"):
            attnflow.analyze("Hi", model, preset="signed", dtype="float16")


def test_an_unknown_method_is_refused(writer):
    """transformers would skip it, and take the packed numbers for weights."""
    for model in by_name_and_loaded(writer, {"quant_method": "homemade"}):
        with pytest.raises(ModelError, match="quantised with homemade"):
            attnflow.analyze("Hi", model)


def test_a_loaded_model_on_fp8_kernels_is_refused(writer):
    with pytest.raises(ModelError, match="dequantize=True"):
        attnflow.analyze("Hi", by_name_and_loaded(writer, FP8)[1])


def in_fp8(name, weight):
    """The packed weights by name, and the numbers that they stand for."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    packed = (weight * 4).to(torch.float8_e4m3fn)
    scales = torch.full([n // 4 for n in weight.shape], 0.25)
    return {name: packed, f"{name}_scale_inv": scales}, packed.float() / 4


def in_mxfp4(name, weight):
    """Two numbers of 4 bits in each byte, and a power of two for each 32 numbers."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    codes = torch.randint(16, weight.mT.shape, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unflatten(-1, (-1, 16))
    scales = torch.full(blocks.shape[:-1], 127 - 4, dtype=torch.uint8)
    numbers = torch.cat([sizes, -sizes])[codes].mT / 16
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, numbers.contiguous()


@pytest.mark.parametrize(
    ("family", "quantised", "pack"),
    [("llama", FP8, in_fp8), ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4)],
)
def test_fp8_and_mxfp4_are_unpacked_into_the_runs_type(family, quantised, pack):
    plain = save_model("plain", family, task="AutoModelForCausalLM", hidden_size=32)
    model, packed, numbers = described_as(plain, quantised), {}, {}
    for name, weight in load_file("plain/model.safetensors").items():
        parts, numbers[name] = pack(name, weight)
        packed |= parts
    assert packed.keys() != numbers.keys()
    save_file(packed, "model/model.safetensors"), save_file(numbers, "plain/model.safetensors")
    found, expected = (attnflow.analyze(TEXTS[0], m, preset="signed") for m in (model, plain))
    np.testing.assert_allclose(found.signed_weights, expected.signed_weights, atol=1e-5)
    assert "quantised" in found.caveat
    for dtype in ("float32", "float16"):
        with open_model(model, None, "cpu", {"dtype": dtype, "drop": "none"}) as (_, opened):
            matrices = [each for each in opened.network.parameters() if each.ndim > 1]
            assert {each.dtype for each in matrices} == {getattr(torch, dtype)}
