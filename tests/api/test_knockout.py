import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import attnflow
from attnflow import RunConflictError, SettingsError
from attnflow.core.network.removal import Removal
from attnflow.db import rounds
from attnflow.flow.removals import trials
from attnflow.workers.kinds import knockout
from support import by_hand
from support.models import TEXTS
from support.releases import restore
from support.results import assert_same_rows, execute, select
from support.servers import wait_until

CLASSIFIER, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"


def fall(folder, text, remove):
    """In the predicted class's log-odds, with `keep[remove] = 0`."""
    model, tokenizer = by_hand.load(folder, CLASSIFIER)
    ids = tokenizer(text).input_ids
    keep = np.ones((3, 4, len(ids), len(ids)))
    keep[remove] = 0
    before, after = (
        by_hand.forward(model, ids, keep=k).logits[0].softmax(-1) for k in (None, keep)
    )
    return (before.max().logit() - after[before.argmax()].logit()).item()


@pytest.mark.parametrize("preset", ["explain", "heads"])
def test_any_edges_and_heads_are_zeroed_after_the_softmax(reviewer, preset):
    removed = np.zeros((3, 4, 5, 5), bool)
    removed[0, :, 1, 2] = removed[2, 3, 0, 1] = removed[1, 2] = True
    for model in (reviewer, by_hand.load(reviewer, CLASSIFIER)):
        found = attnflow.analyze(TEXTS[1], model, preset=preset)
        result = found.knockout(edges=[(0, 1, 2), (2, 3, 0, 1)], heads=[(1, 2)])
        assert result.effect == pytest.approx(fall(reviewer, TEXTS[1], removed), abs=1e-4)
    assert found.knockout().effect == 0
    for wrong, fix in [
        ({"edges": [(3, 0, 0)]}, "layer must be from 0 to 2"),
        ({"edges": [(0, 0, -1)]}, "key must be from 0 to 4"),
        ({"heads": (1, 2)}, r"list of \(layer, head\)"),
    ]:
        with pytest.raises(SettingsError, match=fix):
            found.knockout(**wrong)


def test_an_edge_into_the_last_position_is_cut_for_every_token_of_a_long_word(writer):
    model, tokenizer = by_hand.load(writer, CAUSAL)
    ids = tokenizer("The cat sat purr").input_ids
    keep = np.ones((3, 4, len(ids), len(ids)))
    keep[1, :, 2:, 1] = keep[2, 0] = 0
    before, after = (
        by_hand.forward(model, ids, keep=k).logits[2:-1].softmax(-1)[range(len(ids) - 3), ids[3:]]
        for k in (None, keep)
    )
    found = attnflow.analyze(
        "The cat sat", writer, preset="explain", label="purr", start_token=False
    )
    expected = (before.logit() - after.logit()).sum().item()
    assert found.knockout([(1, 2, 1)], [(2, 0)]).effect == pytest.approx(expected, abs=1e-3)


def test_a_runs_route_cut_and_heads_are_removed_and_stored(reviewer, db):
    run = attnflow.run(TEXTS[:3], db, model=reviewer, preset="explain")
    for what, top in (("route", 4), ("cut", None), ("heads", 2)):
        run.knockout(what, top=top)
    rows = run.to_pandas("knockouts").query("sentence == 1").set_index(["what", "rank"])
    found = run.analyze(1)
    own = found.attention[0] - found.flows.residuals[0][..., None] * np.eye(5)
    flows = found.edge_flows[0] * own / (found.attention[0] + 1e-30)
    side = found.flow.source_side[0]
    chosen = {
        "route": flows >= np.sort(flows, axis=None)[-4],
        "cut": side[:-1, None] & ~side[1:, :, None] & (own > 1e-12),
    }
    for what, edges in chosen.items():
        expected = fall(reviewer, TEXTS[1], edges[:, None].repeat(4, 1))
        assert rows.effect[what, 0] == pytest.approx(expected, abs=1e-4)
        assert rows.n_edges[what, 0] == edges.sum() > 0
    by_head = attnflow.analyze(TEXTS[1], reviewer, preset="explain", heads="joint").layer_head_flows
    falls = np.array([fall(reviewer, TEXTS[1], head) for head in np.ndindex(3, 4)])
    for rank, number in enumerate(np.argsort(-by_head.flow, axis=None)[:2]):
        row = rows.loc["heads", rank]
        assert (row.layer, row["head"], row.n_edges) == (*divmod(number, 4), 25)
        assert row.effect == pytest.approx(falls[number], abs=1e-4)
        assert abs(falls - row.control).min() < 1e-4
    run.export("copy.db")
    assert len(attnflow.load(run.name, "copy.db").to_pandas("knockouts")) == 3 * 4


def last_of(found):
    return np.arange(len(found.tokens)) == len(found.tokens) - 1


@pytest.mark.parametrize("heads", ["mean", "1,3"])
def test_a_control_is_as_many_real_edges_of_the_same_layers_and_heads(writer, heads):
    found = attnflow.analyze(TEXTS[2], writer, preset="explain", heads=heads)
    (one,) = trials(found.spec, found.flows, "route", 12, last_of(found))
    assert one.removal.edges[:, :2].tolist() == one.control.edges[:, :2].tolist()
    assert {*one.removal.edges[:, 1]} <= {*found.heads}
    assert len(np.unique([*one.control.edges, *one.removal.edges], axis=0)) == 24
    assert (one.control.edges[:, 2] >= one.control.edges[:, 3]).all()


@pytest.mark.parametrize("what", ["route", "cut"])
@pytest.mark.parametrize("preset", ["explain", "abnar"])
@pytest.mark.parametrize("family", ["encoder", "sliding"])
def test_every_edge_of_a_control_is_another_one_that_changes_the_prediction(
    reviewer, model_of, family, preset, what
):
    if family == "encoder":
        found = attnflow.analyze(TEXTS[1], reviewer, preset=preset)
        predicting = last_of(found)[::-1]
    else:
        found = attnflow.analyze(TEXTS[0], model_of(family, CAUSAL), preset=preset, drop="first")
        predicting = last_of(found)
    (trial,) = trials(found.spec, found.flows, what, 10 if what == "route" else None, predicting)
    control, chosen = ({*map(tuple, side.edges)} for side in (trial.control, trial.removal))
    assert len(control) == trial.n_control_edges == trial.n_edges > 0 and not control & chosen
    assert family == "encoder" or trial.control.edges[:, 2:].min() > 0
    alone = found.remove([Removal(edge[None]) for edge in trial.control.edges])
    unchanged = found.remove([Removal()] * len(alone))
    assert all(a.score != b.score for a, b in zip(alone, unchanged, strict=True))


def test_a_heads_control_is_outside_the_top_and_the_corpus_order_changes_no_control(reviewer):
    found = attnflow.analyze(TEXTS[0], reviewer, preset="explain", heads="joint")
    for top in (11, 12):
        tried = trials(found.spec, found.flows, "heads", top, last_of(found))
        pairs = [[(*side.heads[0],) for side in trial[:2]] for trial in tried]
        assert all(a != b for a, b in pairs)
        assert top == 12 or len({b for _, b in pairs} - {a for a, _ in pairs}) == 1
    runs = [attnflow.run(texts, model=reviewer, preset="explain") for texts in (TEXTS, TEXTS[::-1])]
    for run in runs:
        run.knockout()
    forwards, backwards = (run.to_pandas("knockouts").control.to_numpy() for run in runs)
    assert forwards == pytest.approx(backwards[::-1], abs=1e-5)


def test_the_command_says_what_its_means_leave_out(cli, writer):
    run = attnflow.run(TEXTS[:1], model=writer, preset="explain", name="r")
    said, found = cli("knockout", "r", "--what", "cut").err, run.analyze(0)
    side = found.flow.source_side[0]
    residuals = found.flows.residuals[0][side[:-1] & ~side[1:]].sum()
    (share,) = run.to_pandas("knockouts").removed_share
    assert (
        share == pytest.approx(1 - residuals / found.max_flow[0], abs=1e-5) and 0.01 < share < 0.99
    )
    assert f"hold {share:.0%} of the cut's capacity" in said
    assert "cannot be compared" in cli("knockout", "r", "--what", "heads").err
    attnflow.run(["Dogs bark"], model=writer, preset="explain", name="short")
    assert "so the control is smaller" in cli("knockout", "short").err


def test_the_easier_controls_of_an_older_release_are_flagged_and_tested_again(db):
    restore("format-2", db)
    run = attnflow.load("reviews", db)
    run.report("report.html")
    assert (
        "tested 6 sentences against controls that were too easy" in Path("report.html").read_text()
    )
    before = run.to_pandas("knockouts").query("what == 'route'")
    with pytest.raises(attnflow.RunConflictError, match="too easy; give --replace"):
        run.knockout()
    assert run.knockout(replace=True).notes == []
    after = run.to_pandas("knockouts").query("what == 'route'")
    assert after.effect.to_numpy() == pytest.approx(before.effect.to_numpy(), abs=1e-4)
    assert (before.n_control_edges.count(), after.n_control_edges.count()) == (0, 6)


def test_it_resumes_grows_its_sample_and_never_mixes_two_sizes(reviewer, monkeypatch):
    run, tried, test = attnflow.run(TEXTS, model=reviewer, preset="explain"), [], knockout.on_model

    def interrupted(model, spec, batch):
        if len(tried) == 4:
            wait_until(lambda: len(run.to_pandas("knockouts")) == 4)
            raise KeyboardInterrupt
        tried.extend(batch.sentences)
        return test(model, spec, batch)

    with monkeypatch.context() as patch:
        patch.setattr(knockout, "on_model", interrupted)
        patch.setattr(rounds, "LOCAL_BATCH_TOKENS", 1)
        run.knockout(sample=2)
        assert run.knockout(sample=3).to_list()[0]["sentences"] == len(tried) == 3
        assert run.knockout(sample=2).to_list()[0]["sentences"] == 2
        with pytest.raises(KeyboardInterrupt):
            run.knockout()
    assert sorted(tried) == run.to_pandas("knockouts").sentence.tolist()
    assert select("attnflow.db", "SELECT count(*) FROM attnflow_runs") == [(1,)]
    assert run.knockout().to_list()[0]["sentences"] == 6
    with pytest.raises(RunConflictError, match="--top 10"):
        run.knockout(top=3)
    run.knockout(top=3, sample=1, replace=True)
    assert run.to_pandas("knockouts").n_edges.tolist() == [3]


def test_the_command_prints_means_with_intervals_and_names_what_it_leaves_out(cli, model_of, tiny):
    model = model_of("bert", "AutoModelForMaskedLM")
    run = attnflow.run(["[MASK] bark", "Hi", "The [MASK] sat", "A [MASK]"], model=model, name="r")
    status, out, err = cli("knockout", "r", "--what", "heads", "--top", 2, "--json")
    assert (status, "Sentence 1 is left out: it has no mask token" in err) == (3, True)
    whole, *heads = json.loads(out)
    means = run.to_pandas("knockouts").groupby("sentence").effect.mean()
    interval = stats.ttest_1samp(means, 0).confidence_interval()
    assert whole["effect_interval"] == pytest.approx(list(interval))
    assert (whole["sentences"], sum(row["sentences"] for row in heads)) == (3, 6)
    assert f"{means.mean():.3f} ±" in cli("knockout", "r", "--what", "heads", "--top", 2).out
    run.report("knockouts.csv", section="knockouts")
    reported = pd.read_csv("knockouts.csv").iloc[0]
    assert [reported.effect, reported.low, reported.high] == pytest.approx(
        [means.mean(), *whole["difference_interval"]]
    )
    attnflow.run(["Hi"], model=tiny, name="headless")
    for arguments, fix in [
        ("headless", "no trained head"),
        ("r --what all", "one of route, cut, heads"),
        ("r --what cut --top 3", "leave out --top"),
        ("r --sample 0", "whole number from 1"),
    ]:
        status, _, err = cli("knockout", *arguments.split())
        assert (status, fix in err) == (2, True), err


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("reviewer", {"preset": "explain"}),
        ("writer", {"preset": "signed", "label": "purr", "versus": "sat", "heads": "0,2"}),
        ("writer", {"preset": "abnar"}),
        ("translator", {"preset": "explain", "answer": "Dogs bark!"}),
    ],
)
@pytest.mark.slow
def test_a_batch_gives_each_sentence_the_effects_that_it_has_alone(
    request, monkeypatch, model, options
):
    model = request.getfixturevalue(model)
    together, alone = (attnflow.run(TEXTS, model=model, name=name, **options) for name in "ab")
    for run, tokens in ((together, 2048), (alone, 1)):
        monkeypatch.setattr(rounds, "LOCAL_BATCH_TOKENS", tokens)
        for what in ("route", "cut", "heads"):
            assert not run.knockout(what).failures
    assert_same_rows(together, alone, ["knockouts"])


def test_a_sentence_with_no_flow_is_left_out_and_not_counted_as_no_effect(reviewer):
    rows = [{"text": text, "a": "bad", "b": "good"} for text in TEXTS[:2]]
    rows += [{"text": text, "a": "good", "b": "bad"} for text in TEXTS[2:]]
    options = {"label_field": "a", "versus_field": "b", "preset": "explain", "heads": [3]}
    run = attnflow.run(rows, model=reviewer, **options)
    flows = run.to_pandas("head_flows").set_index("sentence").max_flow
    assert 0 < (flows == 0).sum() < len(TEXTS)
    found = run.knockout()
    assert found.to_list()[0]["sentences"] == (flows > 0).sum()
    assert f"Left out: {(flows == 0).sum()} sentence" in found.notes[0]
    joint = attnflow.run(rows, model=reviewer, **options | {"heads": "joint"})
    flowing = (joint.to_pandas("head_flows").max_flow > 0).sum()
    assert joint.knockout("heads").to_list()[0]["sentences"] == flowing < len(TEXTS)


def test_flows_that_are_not_the_stored_ones_are_never_tested(reviewer):
    run = attnflow.run(TEXTS[:2], model=reviewer, preset="explain")
    execute("attnflow.db", "UPDATE attnflow_heads SET max_flow = 99 WHERE sentence = 1")
    assert "not the stored 99" in run.knockout().failures[1]
    assert run.to_pandas("knockouts").sentence.tolist() == [0]
