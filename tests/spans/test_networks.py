"""A network of spans is the network of tokens, summed."""

import logging

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnflow
from attnflow.attention.explaining import model as explaining
from attnflow.attention.forward import blockwise
from attnflow.attention.sources import cached_checkpoint
from support.models import save_model, unsettle

TEXT = "The cat sat on the mat. Dogs bark! A much longer sentence, with a comma. Birds sing."
ANSWER = "Dogs bark. The cat sat. Hi"
CAUSAL, CLASSES = "AutoModelForCausalLM", "AutoModelForSequenceClassification"


@pytest.fixture(autouse=True)
def _as_for_a_long_text(monkeypatch):
    """Several blocks of queries, and layers that are run again."""
    monkeypatch.setattr(blockwise, "_CPU_WEIGHTS", 1)
    monkeypatch.setattr(explaining, "_KEPT_TOKENS", 0)
    cached_checkpoint.cache_clear()


def assert_summed(model, **options):
    tokens = attnflow.analyze(TEXT, model, spans="sentences", **options)
    spans = attnflow.analyze(TEXT, model, nodes="spans", **options)
    members = np.eye(len(tokens.spans))[tokens.encoding["span"]]
    assert len(tokens.tokens) > 16 and len(tokens.spans) >= 5
    for name in ("attention", "signed_weights"):
        if (edges := getattr(tokens, name)) is not None:
            expected = members.T @ edges @ members
            close = 2e-4 * abs(expected).max()
            np.testing.assert_allclose(getattr(spans, name), expected, atol=close, err_msg=name)
    assert (spans.max_flow >= tokens.max_flow * (1 - 1e-4) - 1e-6).all()
    for name in ("span_scores", "answer_span_scores"):
        if (expected := getattr(tokens, name).get("relevance")) is not None:
            close = 2e-4 * abs(expected).max()
            np.testing.assert_allclose(getattr(spans, name)["relevance"], expected, atol=close)
    return tokens, spans


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": "mean", "drop": "first", "residual": 0.25, "target": "last"},
        {"heads": "joint", "drop": "first"},
        {"heads": "1,3", "direction": "query-to-key"},
        {"heads": "mean", "answer": ANSWER, "residual": 0.5},
        {"preset": "explain", "answer": ANSWER},
        {"preset": "explain", "answer": "Hi", "heads": "each", "drop": "first"},
        {"preset": "explain", "heads": "joint", "answer": ANSWER, "start_token": True},
        {"preset": "explain", "generate": 3},
        {"preset": "explain", "label": "purrs", "versus": "mat"},
    ],
    ids=str,
)
def test_each_option_means_what_it_does_between_tokens(writer, options, caplog):
    tokens, spans = assert_summed(writer, **options)
    assert "T x T" not in caplog.text and spans.answer == tokens.answer
    if options.get("heads") == "joint":
        shares = (each.layer_head_flows.attention for each in (tokens, spans))
        if "drop" not in options:
            np.testing.assert_allclose(*shares, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "in_blocks"),
    [
        ("bert", {"task": CLASSES}, True),
        ("gpt2", {}, True),
        ("sliding", {}, True),
        pytest.param("gemma2", {"attn_logit_softcapping": 0.5}, True, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, True, marks=pytest.mark.slow),
        pytest.param("lfm2", {}, True, marks=pytest.mark.slow),
        pytest.param("gemma4_text", {}, True, marks=pytest.mark.slow),
        ("albert", {"task": CLASSES}, False),
        ("mpnet", {"task": CLASSES}, False),
    ],
)
def test_any_family_is_summed_and_says_so_if_it_needs_whole_matrices(
    tmp_path, caplog, family, changes, in_blocks
):
    model = save_model(tmp_path, family, edit=unsettle, **{"task": CAUSAL} | changes)
    with caplog.at_level(logging.WARNING):
        assert_summed(model, heads="mean")
        assert_summed(model, preset="explain")
    assert ("T x T" not in caplog.text) == in_blocks


def test_a_borrowed_model_is_left_as_it_was(writer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(writer)
    assert_summed((network, AutoTokenizer.from_pretrained(writer)), preset="explain", answer=ANSWER)
    assert network.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in network.modules())


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.mark.parametrize("family", ["llama", pytest.param("sliding", marks=pytest.mark.slow)])
def test_no_tensor_is_as_large_as_one_attention_matrix(tmp_path, family):
    model = save_model(tmp_path, family, task=CAUSAL, max_position_embeddings=4096)
    text = "\n\n".join([TEXT * 5] * 5)
    for options in ({"preset": "cite", "generate": 2}, {"nodes": "spans"}):
        with Largest() as largest:
            found = attnflow.analyze(text, model, spans="paragraphs", **options)
            assert found.knockout(spans=[4], edges=[(0, 2, 1)]).effect
        assert len(found.tokens) > 512 and not found.truncated
        assert len(found.tokens) < largest.numbers < len(found.tokens) ** 2 / 3


def test_a_knockout_between_spans_removes_all_their_tokens_edges(writer):
    tokens, spans = assert_summed(writer, preset="explain", answer=ANSWER)
    of, every = tokens.encoding["span"], range(len(tokens.tokens))
    pairs = [(1, q, k) for q in every for k in every if (of[q], of[k]) == (5, 1)]
    reading = [(layer, q, k) for layer in range(3) for q in every for k in every if of[k] == 2]
    for expected, *found in [
        (tokens.knockout(pairs), spans.knockout([(1, 5, 1)])),
        (tokens.knockout(reading), spans.knockout(spans=[2]), tokens.knockout(spans=[2])),
        (tokens.knockout(heads=[(1, 2)]), spans.knockout(heads=[(1, 2)])),
    ]:
        assert abs(expected.effect) > 0.01
        assert [each.effect for each in found] == pytest.approx(
            [expected.effect] * len(found), abs=1e-3
        )


def test_rollout_between_spans_is_a_distribution_and_tokens_are_not_offered(writer):
    found = attnflow.analyze(TEXT, writer, preset="abnar", nodes="spans")
    assert found.span_scores["rollout"][0, :, 3].sum() == pytest.approx(1)
    assert found.word_scores == {}
    with pytest.raises(attnflow.SettingsError, match="span_flows"):
        found.token_flows  # noqa: B018
