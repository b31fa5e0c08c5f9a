import json
import pickle

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import attnflow
from support import oracles

TEXT = "The cat sat on the [MASK]."  # [CLS] The cat sat on the [MASK] . [SEP]


@pytest.fixture(scope="module")
def attention(tiny):
    return oracles.plain_attention(tiny, TEXT)


def without(attention, dropped):
    kept = np.delete(np.delete(attention, dropped, axis=-1), dropped, axis=-2)
    return kept / kept.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("options", "network", "target"),
    [
        ({"heads": 1}, lambda a: a[:, 1].mT, None),
        ({"heads": "3", "preset": "paper"}, lambda a: a[:, 3], None),
        (
            {"heads": [2], "preset": "paper", "direction": "key-to-query"},
            lambda a: a[:, 2].mT,
            None,
        ),
        ({"heads": "mean"}, lambda a: a.mean(1).mT, None),
        ({"heads": 0, "residual": 0.25}, lambda a: 0.75 * a[:, 0].mT + 0.25 * np.eye(9), None),
        ({"heads": 0, "drop": "special"}, lambda a: without(a[:, 0], [0, 8]).mT, None),
        ({"heads": 0, "drop": "first", "preset": "paper"}, lambda a: without(a[:, 0], [0]), None),
        ({"heads": 0, "target": "first"}, lambda a: a[:, 0].mT, 0),
        ({"heads": 0, "target": "last"}, lambda a: a[:, 0].mT, 8),
        ({"heads": 0, "target": "3"}, lambda a: a[:, 0].mT, 3),
        (
            {"heads": "mean", "drop": "special", "residual": 0.5, "target": "mask"},
            lambda a: 0.5 * without(a.mean(1), [0, 8]).mT + 0.5 * np.eye(7),
            5,
        ),
    ],
)
def test_each_option_builds_the_network_that_the_docs_define(
    tiny, attention, options, network, target
):
    capacities = network(attention)
    targets = None if target is None else np.arange(capacities.shape[1]) == target
    analysis = attnflow.analyze(TEXT, tiny, **options)
    dropped = {"special": [0, 8], "first": [0]}.get(options.get("drop"), [])
    assert analysis.max_flow[0] == pytest.approx(oracles.lp_value(capacities, targets), rel=1e-5)
    expected = attnflow.max_flow(capacities, targets).nodes
    assert np.delete(analysis.token_flows[0], dropped, axis=1) == pytest.approx(expected, abs=1e-5)
    assert not analysis.token_flows[0][:, dropped].any()


def test_several_masks_share_the_sink(tiny):
    ends = attnflow.analyze("[MASK] cat [MASK]", tiny, target="mask").token_flows[:, -1]
    assert (ends > 0).tolist() == [[False, True, False, True, False]] * 4


def test_long_text_is_cut_and_marked(tiny):
    analysis = attnflow.analyze(TEXT, tiny, max_tokens=5)
    assert (analysis.tokens, analysis.truncated) == (["[CLS]", "The", "cat", "sat", "[SEP]"], True)
    assert not attnflow.analyze(TEXT, tiny, max_tokens=9).truncated


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loaded_model_gives_the_same_flows_and_is_left_as_it_was(model_of, dtype):
    folder = model_of("bert", "AutoModelForMaskedLM")
    model = AutoModelForMaskedLM.from_pretrained(
        folder, attn_implementation="sdpa", dtype=dtype
    ).train()
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    expected = attnflow.analyze(TEXT, folder, max_tokens=6).token_flows
    assert attnflow.analyze(
        TEXT, model, tokenizer=tokenizer, max_tokens=6
    ).token_flows == pytest.approx(expected, abs=1e-5)
    assert attnflow.analyze(TEXT, (model, tokenizer), max_tokens=6).token_flows == pytest.approx(
        expected, abs=1e-5
    )
    assert (model.training, model.dtype, model.config._attn_implementation) == (True, dtype, "sdpa")
    assert tokenizer.truncation_side == "left"
    with pytest.raises(attnflow.ModelError, match="needs its tokenizer"):
        attnflow.analyze(TEXT, model)


def test_the_dict_is_strict_json(tiny):
    result = json.loads(json.dumps(attnflow.analyze(TEXT, tiny).to_dict(), allow_nan=False))
    assert result["heads"][2]["attention"][-1] == [None] * 9
    assert sum(result["heads"][2]["flow"][0]) == pytest.approx(result["heads"][2]["max_flow"])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" ", {}, "no text"),
        (7, {}, "type int"),
        ("a\0b", {}, "NUL"),
        ("\ud800", {}, "surrogate"),
        ("\u200b", {}, "no token"),
        ("cat", {"target": "mask"}, r"no \[MASK\]"),
        ("cat", {"target": 3}, "no position 3"),
        ("cat", {"target": 2, "drop": "special"}, "removes its target"),
    ],
)
def test_a_sentence_without_a_network_is_refused(tiny, text, options, message):
    with pytest.raises(attnflow.SentenceError, match=message):
        attnflow.analyze(text, tiny, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": "0,4"}, "no head 4; choose from 0 to 3"),
        ({"heads": -1}, "--heads is"),
        ({"heads": []}, "--heads is"),
        ({"heads": True}, "--heads is"),
        ({"preset": "nope"}, "--preset is one of"),
        ({"residual": 1.5}, "from 0 to 1"),
        ({"residual": float("nan")}, "from 0 to 1"),
        ({"target": -1}, "--target is"),
        ({"target": 500}, "past the limit"),
        ({"target": "first", "preset": "paper"}, "Query-to-key"),
        ({"target": "first", "drop": "first"}, "removes the target"),
        ({"target": "last", "drop": "special"}, "is a special token"),
        ({"max_tokens": 2}, "adds 2 tokens"),
        ({"max_tokens": 97}, "at most 96"),
        ({"device": "tpu"}, "--device is"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"residuals": 0.5}, "no option 'residuals'"),
    ],
)
def test_bad_options_are_refused(tiny, options, message):
    with pytest.raises(attnflow.SettingsError, match=message):
        attnflow.analyze(TEXT, tiny, **options)


def test_an_analysis_can_be_pickled(writer):
    found = attnflow.analyze(
        "The cat sat.", writer, preset="explain", spans="sentences", answer="Hi"
    )
    assert pickle.loads(pickle.dumps(found)).to_dict() == found.to_dict()
