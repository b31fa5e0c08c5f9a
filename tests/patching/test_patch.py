"""Activation patching, beside hooks that are written by hand for one family."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import attnflow
from support.explorer import Site, assert_sql_gives
from support.models import save_model, unsettle
from support.results import assert_same_rows

TEXT, OTHER = "The cat sat on the mat", "The mat sat on the cat"
ROWS = [
    {"text": TEXT, "other": OTHER},
    {"text": "The cat sat", "other": "The mat sat"},
    {"text": "The cat", "other": "The cat"},
]
CAUSAL, CLASSES = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
ASKED = {"preset": "explain", "label": "sat", "versus": "on"}


class ByHand:
    """A Llama's heads at the input of `o_proj`, and its MLPs, with its logit difference."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(folder).double()
        self.encode = AutoTokenizer.from_pretrained(folder).encode

    def score(self, text, edit):
        def heads(n):
            return lambda _, x: edit(n, "head", x[0].unflatten(-1, (4, -1))).flatten(-2)

        def mlp(n):
            return lambda _, __, x: edit(n, "mlp", x[:, :, None])[:, :, 0]

        with ExitStack() as hooks:
            for n, layer in enumerate(self.model.model.layers):
                hooks.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(heads(n)))
                hooks.enter_context(layer.mlp.register_forward_hook(mlp(n)))
            logits = self.model(torch.tensor([self.encode(text)])).logits[0, -1]
        return (logits[self.encode(" sat")] - logits[self.encode(" on")]).item()

    def fall(self, places, amount=1.0):
        """`places` are (layer, head or None, position or None)."""
        theirs = {}
        self.score(OTHER, lambda n, part, x: theirs.setdefault((n, part), x))

        def patch(n, part, ours):
            ours = ours.clone()
            for layer, head, position in places:
                if (layer, head is None) == (n, part == "mlp"):
                    at = 0, slice(None) if position is None else position, head or 0
                    ours[at] = ours[at].lerp(theirs[n, part][at], amount)
            return ours

        return self.score(TEXT, lambda n, part, x: x) - self.score(TEXT, patch)


def places_of(rows):
    columns = rows.reindex(columns=["layer", "head", "position"]).astype(float).to_numpy()
    return [[None if np.isnan(n) else int(n) for n in row] for row in columns]


def test_exact_is_the_fall_under_hooks_and_estimate_is_its_slope(db, writer):
    run, by_hand = attnflow.run(ROWS, db, model=writer, **ASKED), ByHand(writer)
    found = run.patch("Other", exact=15)
    for view, n_rows in {"patches": 15, "token_patches": 15 * 6}.items():
        rows = run.to_pandas(view).query("sentence == 0")
        slopes = [by_hand.fall([place], 1e-3) * 1e3 for place in places_of(rows)]
        assert len(rows) == n_rows and max(map(abs, slopes)) > 0.1
        np.testing.assert_allclose(rows.estimate, slopes, atol=5e-3, rtol=1e-2)
        tested = rows.dropna(subset="exact")
        assert {*tested.index} == {*rows.estimate.abs().nlargest(15).index}
        falls = [by_hand.fall([place]) for place in places_of(tested)]
        np.testing.assert_allclose(tested.exact, falls, atol=1e-4)
    scores = [by_hand.score(text, lambda n, part, x: x) for text in (TEXT, OTHER)]
    stored = run.to_pandas("counterfactuals")[["score", "counterfactual_score"]]
    assert [*stored.iloc[0]] == pytest.approx(scores, abs=1e-4)
    rows = run.to_pandas("patches")
    assert found.correlation == pytest.approx(rows.estimate.corr(rows.exact))
    means = rows.groupby(["part", "layer", "head"], dropna=False).estimate.mean()
    assert abs(found.to_list()[0]["estimate"]) == pytest.approx(means.abs().max())
    assert "In 1 sentence the counterfactual moves" in " ".join(found.notes)


def test_any_parts_of_an_analysis_are_patched_together(writer):
    found, by_hand = attnflow.analyze(TEXT, writer, **ASKED), ByHand(writer)
    for given, places in [
        ({"heads": [(0, 1), (2, 3, 5)], "mlps": [1]}, [(0, 1, None), (2, 3, 5), (1, None, None)]),
        (
            {"heads": [(1, 0)], "mlps": [(0, 1)], "positions": [4, 5]},
            [(1, 0, 4), (1, 0, 5), (0, None, 1)],
        ),
    ]:
        assert found.patch(OTHER, **given).effect == pytest.approx(by_hand.fall(places), abs=1e-4)
    with pytest.raises(attnflow.SentenceError, match=r"The\|cat\|sat\|on\|the\|mat against Hi;"):
        found.patch("Hi", mlps=[0])
    with pytest.raises(attnflow.SentenceError, match="none in 3"):
        found.patch(OTHER, mlps=[3])


@pytest.mark.parametrize(
    ("family", "task", "options", "n_mlps"),
    [
        ("bert", CLASSES, {}, 3),
        ("gpt2", CAUSAL, {"label": "purrs", "versus": "mat"}, 3),
        ("llama", CAUSAL, {"generate": 2, "nodes": "spans"}, 3),
        ("t5", "AutoModelForSeq2SeqLM", {"answer": "Dogs bark"}, 6),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("distilbert", CLASSES, {}, 3),
                ("albert", CLASSES, {}, 3),
                ("lfm2", CAUSAL, {}, 5),
                ("gpt_oss", CAUSAL, {}, 3),
                ("llama", CAUSAL, {"preset": "heads"}, 3),
            ]
        ),
    ],
)
def test_every_family_has_its_parts_and_batches_change_nothing(
    tmp_path, family, task, options, n_mlps
):
    more = {"decoder_start_token_id": 1} if family == "t5" else {}
    model = save_model(tmp_path / "m", family, task=task, edit=unsettle, **more)
    options = {"model": model, "preset": "explain"} | options
    run, alone = attnflow.run(ROWS, **options), attnflow.run(ROWS[1:2], "alone.db", **options)
    assert not run.patch("other", steps=2, exact=2).failures
    alone.patch("other", steps=2, exact=2)
    rows, single = run.to_pandas("token_patches"), alone.to_pandas("token_patches")
    values = rows.query("sentence == 1")[["estimate", "exact"]].astype(float)
    np.testing.assert_allclose(values, single[values.columns].astype(float), atol=1e-4)
    assert single.estimate.abs().max() > 1e-3 > rows.query("sentence == 2").estimate.abs().max()
    assert single.query("part == 'mlp'").layer.nunique() == n_mlps
    first = alone.to_pandas("patches").dropna(subset="exact").iloc[:1]
    ((layer, head, _),) = places_of(first)
    part = {"mlps": [layer]} if head is None else {"heads": [(layer, head)]}
    again = alone.analyze(0).patch(ROWS[1]["other"], **part)
    assert again.effect == pytest.approx(first.exact.item(), abs=1e-4)


def test_many_steps_average_the_gradient_between_the_texts(writer):
    run, by_hand = attnflow.run(ROWS[:1], model=writer, **ASKED), ByHand(writer)
    run.patch("other", steps=3)
    embed, outputs = by_hand.model.model.embed_tokens, []
    ends = [embed(torch.tensor([by_hand.encode(text)])) for text in (TEXT, OTHER)]
    by_hand.model.model.layers[1].mlp.register_forward_hook(lambda *given: outputs.append(given[2]))
    slopes = []
    for amount in (0, 1, 1 / 6, 3 / 6, 5 / 6):
        logits = by_hand.model(inputs_embeds=torch.lerp(*ends, amount)).logits[0, -1]
        score = logits[by_hand.encode(" sat")] - logits[by_hand.encode(" on")]
        slopes += torch.autograd.grad(score, outputs[-1])
    expected = ((outputs[0] - outputs[1]) * sum(slopes[2:]) / 3).sum().item()
    found = run.to_pandas("patches").query("part == 'mlp' and layer == 1").estimate.item()
    assert found == pytest.approx(expected, abs=1e-4) and abs(expected) > 0.01


def test_the_command_resumes_and_says_what_it_leaves_out(cli, writer):
    rows = [*ROWS, {"text": "The cat", "other": TEXT}, {"text": "Hi"}]
    run = attnflow.run(rows, model=writer, name="r", **ASKED)
    assert "other" in cli("patch", "r", "--counterfactual-field", "x").err
    command = "patch", "r", "--counterfactual-field", "other"
    cli(*command, "--sample", 2)
    outcome = cli(*command)
    assert outcome.status == 3 and "over 3 sentences" in outcome.err and "head " in outcome.out
    assert "2 tokens and its counterfactual 6: The|cat against The|cat|sat" in outcome.err
    assert "Sentence 4 is left out: its other is missing" in outcome.err
    refused = cli(*command, "--exact", 2)
    assert refused.status == 2 and "--replace" in refused.err
    assert len(json.loads(cli(*command, "--exact", 2, "--replace", "--json").out)) == 15
    assert run.to_pandas("patches").exact.count() == 6


def test_a_model_whose_parts_cannot_be_found_is_refused(writer, monkeypatch):
    from attnflow.attention.explaining import parts

    run = attnflow.run(ROWS, model=writer, **ASKED)
    monkeypatch.setattr(parts, "_mlps", lambda network: [])
    with pytest.raises(attnflow.ModelError, match="cannot be patched"):
        run.patch("other")


def test_signed_heads_are_their_edges_and_split_over_spans(db, writer):
    rows = [
        {"text": TEXT, "parts": {"subject": "cat", "place": "mat"}},
        {"text": "Hi", "parts": {}},
    ]
    options = {"model": writer, "spans_field": "parts", **ASKED}
    each = attnflow.analyze(TEXT, writer, heads="each", **ASKED)
    residuals = each.flows.residuals - each.flows.opposing.residuals
    by_key = (each.signed_weights.sum(2) - residuals).swapaxes(0, 1)
    for nodes in ("tokens", "spans"):
        run = attnflow.run(rows, db, heads="joint", nodes=nodes, **options)
        whole = run.to_pandas("layer_head_flows").query("sentence == 0").relevance
        np.testing.assert_allclose(whole, by_key.sum(-1).ravel(), atol=1e-4)
        assert whole.min() < 0 < whole.max()
        split = run.to_pandas("layer_head_scores").query("sentence == 0")
        np.testing.assert_allclose(
            split.query("name == 'subject'").score, by_key[..., 1].ravel(), atol=1e-4
        )
        np.testing.assert_allclose(split.groupby(["layer", "head"]).score.sum(), whole, atol=1e-4)
        np.testing.assert_allclose(run.analyze(0).layer_head_scores.ravel(), split.score, atol=1e-4)


def test_chosen_heads_are_knocked_out_of_every_sentence(db, writer):
    run = attnflow.run(ROWS, db, model=writer, **ASKED)
    run.knockout(heads="2.1", sample=2)
    found = run.knockout(heads="2.1, 0.3").to_list()[1:]
    assert [(row["layer"], row["head"], row["sentences"]) for row in found] == [
        (0, 3, 3),
        (2, 1, 3),
    ]
    for row in run.to_pandas("knockouts").itertuples():
        expected = run.analyze(row.sentence).knockout(heads=[(row.layer, row.head)])
        assert row.effect == pytest.approx(expected.effect, abs=1e-4)
    for heads in ("3.0", "2", "", [2.1]):
        with pytest.raises(attnflow.SettingsError, match=r"LAYER\.HEAD"):
            run.knockout(heads=heads)


@pytest.mark.slow
def test_the_maps_show_their_sql_and_lead_to_their_sentences(db, writer):
    run = attnflow.run(ROWS, db, model=writer, name="r", heads="joint", spans="sentences", **ASKED)
    run.patch("other", exact=2)
    site = Site(db)
    for more, name in [
        ("", "patches-head"),
        ("", "patches-mlp"),
        ("", "head-relevance"),
        ("&head_relevance=span0", "head-relevance"),
        *((f"&patches_by={by}", "patches-by") for by in ("position", "from_end", "span")),
    ]:
        for page in ("sentence?run=r&sentence=0", "run?run=r"):
            section = site.sections(page + more)[name]
            assert_sql_gives(db, section, len(section.columns) - 2)
        link = section.picture.split('href="')[-1].split('"')[0].replace("&amp;", "&")
        assert len(site.sections(link)["sentences"].rows) == 3
    listed = site.sections("sentences?run=r&sort=patch&patch=1,2")["sentences"].rows
    rows = run.to_pandas("patches").eval("fall = exact.fillna(estimate)")
    expected, mlps = rows.query("layer == 1 and head == 2").fall, rows.query("part == 'mlp'")
    drawn = [row[3] for row in site.sections("run?run=r")["patches-mlp"].rows]
    assert mlps.exact.count() and drawn == pytest.approx([*mlps.groupby("layer").fall.mean()], 1e-5)
    assert [row[-1] for row in listed] == pytest.approx(sorted(expected, reverse=True))
    run.report("a.html"), run.export("copy.db")
    assert_same_rows(attnflow.load("r", "copy.db"), run)
