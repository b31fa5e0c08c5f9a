"""A program written against the second release: each name, flag, column and route that it added.

It changes only by an upgrade step of CHANGELOG.md, and it imports nothing private.
"""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

import attnflow
from support.releases import MODELS

BERT, GPT2, CHAT = (str(MODELS / name) for name in ("bert", "gpt2", "chat"))
TEXTS = ["Dogs bark!", "The cat sat.", "Birds sing."]
MESSAGES = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Dogs bark!"}]
RELEASED = json.loads(Path(__file__).with_name("second_release.json").read_text())


def test_every_command_keeps_its_flags(cli):
    for command, flags in RELEASED["flags"].items():
        assert {*flags.split()} <= {*re.findall(r"--([a-z-]+)", cli(command, "--help").out)}


def test_every_view_keeps_its_columns():
    run = attnflow.run(TEXTS[:1], model=BERT)
    for view, columns in RELEASED["columns"].items():
        assert list(run.to_pandas(view))[: len(columns.split())] == columns.split()


def test_an_explanation():
    found = attnflow.analyze(
        TEXTS[0], BERT, pair="Hi", word=None, preset="explain", heads="joint", label=0, versus=1,
        dtype="float32", special_tokens=True, base_model=None, base_revision=None,
    )  # fmt: skip
    assert (found.explained, found.explained_versus, found.caveat) == ("LABEL_0", "LABEL_1", None)
    assert [word.form for word in found.words] == ["Dogs", "bark", "!", "Hi"]
    assert found.word_scores["relevance"].shape == (1, 4)
    assert found.signed_weights.shape == found.attended_flows.shape == (1, 3, 7, 7)
    shared = found.layer_head_flows
    assert shared.attention.shape == shared.flow.shape == shared.cut_share.shape == (3, 2)
    (route,) = found.routes(most=1, head=None)
    assert len(route.positions) == len(route.layers) + 1 and 0 < route.share <= 1
    without = found.knockout(edges=[(2, 0, 1), (0, 1, 0, 2)], heads=[(1, 1)])
    assert isinstance(without, attnflow.Knockout)
    effect, score, prediction, probability = without
    assert effect == pytest.approx(found.explained_score - score, abs=1e-5)
    assert prediction in ("LABEL_0", "LABEL_1") and 0.5 <= probability <= 1
    figure = found.plot(panels="matrices", layers=[0, 2], size=(4, 4), title="")
    assert figure.get_size_inches().tolist() == [4, 4]


def test_an_answer():
    found = attnflow.analyze(MESSAGES, CHAT, chat=True, answer="Birds sing.", preset="explain")
    assert (found.answer, found.answer_tokens[-1]) == ("Birds sing.", ".")
    assert [word.form for word in found.answer_words] == ["Birds", "sing", "."]
    assert {*found.roles} == {"template", "system", "user", "assistant"}
    steps = len(found.answer_probabilities)
    assert found.answer_scores["relevance"].shape == (1, steps, len(found.tokens))
    assert found.answer_word_scores["relevance"].shape == (1, 3, 4)
    plain = found.to_dict()
    assert {*plain} >= {*RELEASED["json"]} and {*plain["heads"][0]} >= {*RELEASED["head json"]}


def test_knockouts_comparisons_and_export(cli):
    rows = [
        {"text": text, "good": 0, "bad": 1, "group": group, "item": item}
        for item, text in enumerate(TEXTS)
        for group in "ab"
    ]
    options = {"model": BERT, "preset": "explain", "label_field": "good", "versus_field": "bad"}
    run = attnflow.run(rows, name="a", **options)
    shuffled = attnflow.run(rows, name="b", shuffle_words=True, seed=1, **options)
    assert (run.status().heads_solved, run.status().caveat) == (0, None)

    found = run.knockout(what="heads", top=2, sample=3, seed=1, replace=True, device="cpu")
    assert isinstance(found, attnflow.Knockouts) and found.failures == {}
    assert len(run.to_pandas("knockouts")) == 6
    printed = cli("knockout", "a", "--what", "cut", "--json").out
    for row in (found.to_list()[0], *json.loads(printed)):
        assert {*row} >= {"what", "layer", "head", "sentences", "n_edges", "effect", "control"}
        assert {*row} >= {"difference", "effect_interval", "difference_interval"}

    compared = attnflow.compare(run, shuffled, sample=4, seed=1, progress=False)
    assert (
        isinstance(compared, attnflow.Comparison)
        and "flow_per_token" in compared.to_pandas("overall").measure.tolist()
    )
    parts = "overall agreement heads layers real_heads words sentences notes"
    assert {*compared.to_dict()} >= {*parts.split()}
    groups = attnflow.compare("a", db="attnflow.db", by="group", groups="a,b", pair_by="item")
    assert groups.overall[0].items() >= {"n_a": 3, "n_b": 3}.items()
    assert groups.overall[0]["difference"] == pytest.approx(0, abs=1e-6)
    groups.report("groups.html")
    with pytest.raises(attnflow.ComparisonError):
        attnflow.compare(run, run)

    run.export("folder", "token_flows", partition_by="head,level")
    assert len(pd.read_parquet("folder")) == len(run.to_pandas("token_flows"))


def test_evaluation():
    corpus = [{"text": text, "word": text.split()[0]} for text in TEXTS]
    found = attnflow.evaluate(corpus, GPT2, evidence_field="word", label="mat", versus="cat")
    added = "relevance relevance-flow integrated-gradients occlusion alti"
    assert {*found.measures} >= {*added.split()} and found.names[-1] == "reciprocal_rank"
    assert {*found.to_list()[0]} >= {"passes", "backward_passes", "reciprocal_rank_interval"}
