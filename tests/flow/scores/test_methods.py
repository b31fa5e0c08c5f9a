import json
from functools import reduce

import numpy as np
import pytest

import attnflow
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.settings import Settings
from attnflow.db.queue.grouping import Limits, group_by_length
from attnflow.db.runs import RunSpec
from support import oracles
from support.models import TEXTS, save_model

TEXT = "The cat sat on the [MASK]."  # [CLS] The cat sat on the [MASK] . [SEP]
PLAIN = "shapley,leave-one-out,solo,pair-flow,rollout"


def pair_flow(capacities, i, j):
    alone = capacities.copy()
    alone[0, np.arange(len(alone[0])) != i] = 0
    return oracles.lp_value(alone, np.arange(len(alone[0])) == j)


@pytest.mark.parametrize(("family", "target"), [("bert", 0), ("gpt2", -1)])
def test_abnar_ends_at_the_first_token_or_a_decoders_last(model_of, family, target):
    layers = oracles.plain_attention(model_of(family), TEXTS[0]).mean(1)
    n_tokens = layers.shape[-1]
    layers, target = (layers + np.eye(n_tokens)) / 2, target % n_tokens
    analysis = attnflow.analyze(TEXTS[0], model_of(family), preset="abnar", start_token=False)
    assert analysis.settings.target == ("last" if target else "first")
    assert list(analysis.scores) == ["pair-flow", "rollout"]
    flows = np.array([pair_flow(layers.mT, i, target) for i in range(n_tokens)])
    rolled = reduce(np.matmul, layers[::-1])[target]
    for scores, expected in zip(
        analysis.scores.values(), [flows / flows.sum(), rolled], strict=True
    ):
        assert np.flatnonzero(scores.targets[0]).tolist() == [target]
        assert scores.values[0, :, target] == pytest.approx(expected, abs=1e-6)


def test_the_games_scores_follow_the_direction_the_drop_and_the_target(tiny):
    for options in ({"preset": "paper"}, {"drop": "special", "target": "mask"}):
        analysis = attnflow.analyze(TEXT, tiny, scores="shapley", heads=[1, 3], **options)
        capacities = analysis.attention if "preset" in options else analysis.attention.mT
        targets = None if "preset" in options else np.arange(9) == 6
        expected = attnflow.shapley(capacities, targets).values
        assert analysis.scores["shapley"].values == pytest.approx(expected)
        assert expected.sum(-1) == pytest.approx(analysis.max_flow)
    assert not analysis.scores["shapley"].values[:, [0, 8]].any()


@pytest.mark.parametrize("drop", ["none", "first"])
def test_a_decoder_that_attends_evenly_gets_even_corrected_scores(tmp_path, drop):
    def flatten(model, tokenizer):
        for block in model.h:
            block.attn.c_attn.weight.zero_()

    folder = save_model(tmp_path, "gpt2", edit=flatten)
    scores = "pair-flow,rollout,pair-flow-corrected,rollout-corrected"
    analysis = attnflow.analyze(
        TEXTS[0], folder, preset="abnar", target=4, scores=scores, drop=drop
    )
    seen = (np.arange(len(analysis.tokens)) <= 4) * 1.0
    seen[0] = drop == "none"
    for method, (values, _, _) in analysis.scores.items():
        is_even = values[0, :, 4] == pytest.approx(seen / seen.sum(), abs=1e-6)
        assert is_even == method.endswith("corrected")


def test_a_run_stores_what_show_prints(cli, tiny, db):
    texts = [TEXTS[2], "[MASK] cat [MASK]", "No mask", "Dogs [MASK] !", TEXTS[2] + " [MASK]"]
    options = {"scores": PLAIN, "target": "mask", "heads": "0,2", "samples": 20}
    stored = attnflow.run(texts, db, model=tiny, **options).to_pandas("token_scores")
    assert set(stored.sentence) == {1, 3, 4}
    flags = [f"--{name}={value}" for name, value in options.items()]
    for sentence, rows in stored.groupby("sentence"):
        shown = json.loads(cli("show", texts[sentence], "--model", tiny, "--json", *flags).out)
        expected = {
            (head["head"], r["method"], r["target"], r["position"], r["token"]): (
                r["score"],
                r["error"],
            )
            for head in shown["heads"]
            for r in head["scores"]
        }
        n_masks = texts[sentence].count("[MASK]")
        assert len(rows) == len(expected) == 2 * len(shown["tokens"]) * (3 + 2 * n_masks)
        for r in rows.astype(object).where(rows.notna(), None).itertuples():
            key = (r.head, r.method, r.target, r.position, r.token)
            assert (r.score, r.error) == pytest.approx(expected[key], abs=2e-5)
    assert set(stored[stored.error > 0][["sentence", "method"]].itertuples(False)) == {
        (4, "shapley")
    }


def test_target_all_gives_a_row_for_every_pair(tiny):
    rows = attnflow.run([TEXT], model=tiny, preset="abnar", target="all").to_pandas("token_scores")
    assert len(rows) == 2 * 9 * 9
    assert rows.groupby(["method", "target"]).score.sum().to_numpy() == pytest.approx(1, abs=1e-4)
    third = attnflow.analyze(TEXT, tiny, preset="abnar", target=3).scores["pair-flow"].values
    stored = rows.query("method == 'pair-flow' and target == 3").score.to_numpy()
    assert stored == pytest.approx(third[0, :, 3], abs=1e-5)


def test_show_prints_every_score_within_the_terminals_width(cli, tiny):
    out = cli("show", TEXTS[2], "--model", tiny, "--scores", PLAIN, "--head", 1).out
    analysis = attnflow.analyze(TEXTS[2], tiny, scores=PLAIN, heads=1)
    values, errors, _ = analysis.scores["shapley"]
    assert f"{values[0, 2]:.4f} ± {errors[0, 2]:.4f}" in out
    assert f"rollout →{len(analysis.tokens) - 1}" in out
    assert "…" not in out


def test_a_run_records_dinic_and_stores_its_flow(tiny):
    run = attnflow.run([TEXT], model=tiny, solver="dinic", preset="paper")
    assert json.loads(run.to_pandas("runs").settings[0])["solver"] == "dinic"
    closest = attnflow.analyze(TEXT, tiny, preset="paper")
    assert run.to_pandas("head_flows").max_flow.to_numpy() == pytest.approx(closest.max_flow)
    assert abs(run.to_pandas("token_flows").flow - closest.token_flows.ravel()).max() > 0.1


@pytest.mark.parametrize("preset", PRESETS)
def test_settings_survive_json(preset):
    settings = Settings.from_options(preset=preset)
    assert Settings.from_options(**json.loads(json.dumps(settings.to_dict()))) == settings


def test_options_override_a_preset_and_the_order_of_scores_is_immaterial():
    plain = Settings.from_options(preset="abnar", scores="none", residual=0, target="all")
    assert plain == Settings(heads="mean", drop=None, start_token=None)
    both = Settings.from_options(preset="abnar", scores="rollout, pair-flow,rollout")
    assert both == Settings.from_options(preset="abnar")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("--scores shapely", "one of shapley, leave-one-out"),
        ("--scores rollout --preset paper", "--direction key-to-query"),
        ("--scores gradient-flow", "--weights gradient"),
        ("--scores rollout-corrected", "for decoders"),
        ("--preset gradient --solver dinic", "leave out --solver"),
        ("--preset abnar --drop first", "removes the target"),
        ("--preset abnar --drop special", "is a special token"),
        ("--samples 50", "--scores shapley"),
        ("--scores shapley --samples 1", "from 10"),
        ("--label good", "--weights gradient"),
        ("--solver simplex", "closest, dinic"),
    ],
)
def test_options_that_cannot_work_are_refused_in_one_line(cli, tiny, options, fix):
    status, out, err = cli("show", TEXT, "--model", tiny, *options.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert fix in err


def test_costly_scores_make_smaller_batches():
    def largest(length, **options):
        run = RunSpec(1, "run", Settings.from_options(heads="mean", **options), 6, 12, 1)
        groups = list(
            group_by_length(dict.fromkeys(range(999), length), Limits.of(run, 8192, 1 << 30))
        )
        assert sum(map(len, groups)) == 999
        return max(map(len, groups))

    assert largest(30) == largest(30, scores="rollout") > 10 * largest(30, scores="shapley")
    assert largest(30, scores="shapley") > 5 * largest(30, scores="shapley", samples=2000)
    assert largest(60, scores="pair-flow", target=0) > 10 * largest(60, scores="pair-flow")
    assert largest(300, scores="shapley") == 1
