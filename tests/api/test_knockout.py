import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import attnflow
from attnflow import RunConflictError, SettingsError
from attnflow.api import knockout
from attnflow.flow.removals import trials
from support import by_hand
from support.models import TEXTS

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
    found = attnflow.analyze("The cat sat", writer, preset="explain", label="purr")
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


@pytest.mark.parametrize("heads", ["mean", "1,3"])
def test_a_control_is_as_many_real_edges_of_the_same_layers_and_heads(writer, heads):
    found = attnflow.analyze(TEXTS[2], writer, preset="explain", heads=heads)
    (one,), (other,) = (trials(found, "route", 12, seed) for seed in (0, 1))
    assert one.removal.edges[:, :2].tolist() == one.control.edges[:, :2].tolist()
    assert {*one.removal.edges[:, 1]} <= {*found.heads}
    assert len(np.unique([*one.control.edges, *one.removal.edges], axis=0)) == 24
    assert (one.control.edges[:, 2] >= one.control.edges[:, 3]).all()
    assert one.control.edges.tolist() != other.control.edges.tolist()


def test_it_resumes_grows_its_sample_and_never_mixes_two_sizes(reviewer, monkeypatch):
    run, tried, test = attnflow.run(TEXTS, model=reviewer, preset="explain"), [], knockout._test

    def interrupted(database, spec, index, *rest):
        if len(tried) == 4:
            raise KeyboardInterrupt
        tried.append(index)
        return test(database, spec, index, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(knockout, "_test", interrupted)
        run.knockout(sample=2)
        assert run.knockout(sample=3).to_list()[0]["sentences"] == len(tried) == 3
        assert run.knockout(sample=2).to_list()[0]["sentences"] == 2
        with pytest.raises(KeyboardInterrupt):
            run.knockout()
    assert sorted(tried) == run.to_pandas("knockouts").sentence.tolist()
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
    run.report("report.html")
    assert f"{means.mean():.3f} ±" in Path("report.html").read_text()
    attnflow.run(["Hi"], model=tiny, name="headless")
    for arguments, fix in [
        ("headless", "no trained head"),
        ("r --what all", "one of route, cut, heads"),
        ("r --what cut --top 3", "leave out --top"),
        ("r --sample 0", "whole number from 1"),
    ]:
        status, _, err = cli("knockout", *arguments.split())
        assert (status, fix in err) == (2, True), err
