"""Numbers of published checkpoints, whose faults no small random model shows."""

import runpy
from pathlib import Path

import pytest

import attnflow

pytestmark = pytest.mark.download

GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("Who built the mill?", "Ada did."), ("Where is Oslo?", "In Norway."), ("Why?", "No idea")],
)
def test_gpt2s_relevance_adds_up_though_its_logits_lie_near_minus_100(prompt, answer):
    found = attnflow.analyze(prompt, GPT2, answer=answer, preset="explain", scores="relevance")
    steps = found.answer_scores["relevance"][0, :, 0]
    assert steps.sum() == pytest.approx(found.scores["relevance"].values[0, 0], abs=1e-3)


def test_gpt2s_lone_token_counts_only_by_its_edge_in_layer_0():
    found = attnflow.analyze("Hello", GPT2, preset="explain", start_token=False)
    assert found.scores["relevance"].values[0, 0] == pytest.approx(-0.074, abs=1e-3)


def test_gpt2s_circuit_for_indirect_objects_has_the_published_wiring():
    """In Wang et al. (2022), the heads that inhibit the subject steer a head that moves names."""
    ioi = runpy.run_path(str(Path(__file__).parents[1] / "examples/counterfactuals.py"))["ioi"]
    labels = {"label_field": "label", "versus_field": "versus"}
    run = attnflow.run([*ioi(8)], model=GPT2, preset="explain", **labels)
    edges = run.circuit("swapped", edges=325).edges()
    feeding = {x["sender"] for x in edges if (x["receiver"], x["port"]) == ("9.9", "q")}
    assert feeding >= {"7.9", "8.6", "8.10"}
    assert ("9.9", "logits") in [(x["sender"], x["receiver"]) for x in edges[:3]]
