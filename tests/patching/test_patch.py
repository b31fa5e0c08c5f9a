"""Activation patching, beside hooks that are written by hand for one family."""

import json
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import attnflow
from support.explorer import Site, assert_sql_gives
from support.models import save_model, unsettle
from support.results import assert_same_rows, execute

START = "<|endoftext|>"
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
            logits = self.model(torch.tensor([self.encode(START + text)])).logits[0, -1]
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
    found = run.patch("Other")
    for view, n_rows in {"patches": 15, "token_patches": 15 * 7}.items():
        rows = run.to_pandas(view).query("sentence == 0")
        slopes = np.array([by_hand.fall([place], 1e-3) * 1e3 for place in places_of(rows)])
        assert len(rows) == n_rows and abs(slopes).max() > 0.1
        expected = np.where((rows.part == "mlp") & rows.exact.notna(), rows.exact, slopes)
        np.testing.assert_allclose(rows.estimate, expected, atol=5e-3, rtol=1e-2)
        tested, wanted = rows.dropna(subset="exact"), {*rows.index[np.argsort(-abs(slopes))[:15]]}
        if view == "token_patches":
            wanted |= {*rows.query("part == 'mlp' and layer == 0 and position in (2, 6)").index}
        assert {*tested.index} == wanted
        falls = [by_hand.fall([place]) for place in places_of(tested)]
        np.testing.assert_allclose(tested.exact, falls, atol=1e-4)
    scores = [by_hand.score(text, lambda n, part, x: x) for text in (TEXT, OTHER)]
    stored = run.to_pandas("counterfactuals")[["score", "counterfactual_score"]]
    assert [*stored.iloc[0]] == pytest.approx(scores, abs=1e-4)
    rows = run.to_pandas("patches")
    heads = rows.query("part == 'head'")
    assert found.correlation == pytest.approx(heads.estimate.corr(heads.exact))
    assert found.score_name == "the log-probability of 'sat', less that of 'on'"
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
    with pytest.raises(attnflow.SentenceError, match=r"The\|cat\|sat\|on\|the\|mat against .*Hi;"):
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
    ends = [embed(torch.tensor([by_hand.encode(START + text)])) for text in (TEXT, OTHER)]
    projection = by_hand.model.model.layers[1].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, given: outputs.append(given[0]))
    slopes = []
    for amount in (0, 1, 1 / 6, 3 / 6, 5 / 6):
        logits = by_hand.model(inputs_embeds=torch.lerp(*ends, amount)).logits[0, -1]
        score = logits[by_hand.encode(" sat")] - logits[by_hand.encode(" on")]
        slopes += torch.autograd.grad(score, outputs[-1])
    expected = ((outputs[0] - outputs[1]) * sum(slopes[2:]) / 3).sum().item()
    found = run.to_pandas("patches").query("part == 'head' and layer == 1").estimate.sum()
    assert found == pytest.approx(expected, abs=1e-4) and abs(expected) > 0.01


def test_the_command_resumes_and_says_what_it_leaves_out(cli, writer):
    rows = [*ROWS, {"text": "The cat", "other": TEXT}, {"text": "Hi"}]
    run = attnflow.run(rows, model=writer, name="r", **ASKED)
    assert "other" in cli("patch", "r", "--counterfactual-field", "x").err
    command = "patch", "r", "--counterfactual-field", "other"
    cli(*command, "--sample", 2)
    outcome = cli(*command)
    assert outcome.status == 3 and "over 3 sentences" in outcome.err and "head " in outcome.out
    assert (
        f"3 tokens and its counterfactual 7: {START}|The|cat against {START}|The|cat|sat"
        in outcome.err
    )
    assert "Sentence 4 is left out: its other is missing" in outcome.err
    refused = cli(*command, "--exact", 2)
    assert refused.status == 2 and "--replace" in refused.err
    assert len(json.loads(cli(*command, "--exact", 2, "--replace", "--json").out)) == 15
    assert run.to_pandas("patches").exact.count() == 3 * (2 + 3)


def test_the_heads_that_are_printed_were_patched_in_every_sentence(cli, db, writer):
    rows = [*ROWS[:2], {"text": "The mat sat on the cat", "other": "The cat sat on the cat"}]
    run = attnflow.run(rows, db, model=writer, name="r", **ASKED)
    command = "patch", "r", "--db", db, "--counterfactual-field", "other", "--exact", 3
    cli(*command, "--sample", 1)
    means = run.patch("other", exact=3).to_list()
    heads = [row for row in means if row["part"] == "head"]
    assert all(row["exact_sentences"] == 3 for row in heads[:3])
    assert {row["exact_sentences"] for row in means if row["part"] == "mlp"} == {3}
    last = heads[-1]
    assert last["exact_sentences"] < 3
    outcome = cli(*command, "--heads", "{layer}.{head}".format(**last))
    printed = re.findall(r"(?m)^(head|mlp) (\d)\.?(\d?) +(\S+) ±", outcome.out)
    assert ("head", str(last["layer"]), str(last["head"])) in {each[:3] for each in printed}
    assert len(printed) >= 3 + 1 + 3 and "less that of 'on'" in outcome.err
    analyses = [run.analyze(n) for n in range(3)]
    for part, layer, head, fall in printed:
        place = {"mlps": [int(layer)]} if part == "mlp" else {"heads": [(int(layer), int(head))]}
        falls = [
            a.patch(row["other"], **place).effect for a, row in zip(analyses, rows, strict=True)
        ]
        assert float(fall) == pytest.approx(np.mean(falls), abs=1e-3)


@pytest.mark.download
def test_the_first_mlp_of_gpt2_works_for_the_indirect_object():
    template = "When {} and {} got to the park, {} threw a ball to"
    rows = [
        {"text": template.format(a, b, b), "other": template.format(*others), "a": a, "b": b}
        for a, b, *others in [("Mary", "John", "Tom", "Anna", "Paul")]
    ]
    options = {"preset": "explain", "label_field": "a", "versus_field": "b"}
    run = attnflow.run(rows, model="openai-community/gpt2", **options)
    first = run.patch("other", exact=0).to_list()[0]
    assert (first["part"], first["layer"]) == ("mlp", 0) and first["estimate"] == first["exact"] > 2
    names = run.to_pandas("token_patches").query("part == 'mlp' and layer == 0 and estimate > 1")
    assert "Mary" in {*names.token}


@pytest.mark.parametrize("kind", ["patches", "knockouts"])
def test_a_command_whose_results_are_replaced_meanwhile_still_finishes(writer, monkeypatch, kind):
    from attnflow.api.experiment import Experiment

    run, run_here = attnflow.run(ROWS, model=writer, **ASKED), Experiment._run_here

    def then_lose_one(*arguments):
        monkeypatch.setattr(Experiment, "_run_here", run_here)
        failures = run_here(*arguments)
        execute("attnflow.db", f"DELETE FROM attnflow_{kind} WHERE sentence = 0")
        return failures

    monkeypatch.setattr(Experiment, "_run_here", then_lose_one)
    found = run.patch("other", replace=True) if kind == "patches" else run.knockout(replace=True)
    assert (found.pending, run.to_pandas(kind).sentence.nunique()) == (0, 3)


def test_a_shuffled_sentences_counterfactual_is_shuffled_alike(writer):
    rows = [{"text": TEXT, "other": OTHER}, {"text": TEXT, "other": "The cat"}]
    run = attnflow.run(rows, model=writer, shuffle_words=True, **ASKED)
    assert "cannot be shuffled alike" in run.patch("other").failures[1]
    text = run.to_pandas("sentences").text[0]
    swapped = " ".join({"cat": "mat", "mat": "cat"}.get(word, word) for word in text.split())
    expected = attnflow.analyze(swapped, writer, **ASKED).explained_score
    assert text != TEXT
    assert run.to_pandas("counterfactuals").counterfactual_score[0] == pytest.approx(expected, 1e-4)


def test_a_counterfactual_that_max_tokens_would_cut_fails(writer):
    rows = [{"text": "The cat sat", "other": OTHER}, ROWS[1]]
    failures = attnflow.run(rows, model=writer, max_tokens=4).patch("other").failures
    assert [*failures] == [0] and "counterfactual, it has 7 tokens" in failures[0]


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "options", "system"),
    [
        ({"text": TEXT, "other": OTHER, "rules": "Hi"}, {"system_field": "rules"}, "Hi"),
        ({"text": TEXT, "other": OTHER, "tools": [{"name": "a"}]}, {"ignore_field": "tools"}, None),
        (
            {"body": {"system": "Hi", "messages": said(TEXT)}, "other": said(OTHER)},
            {"text_field": "body.messages"},
            "Hi",
        ),
    ],
)
def test_a_counterfactual_gets_its_sentences_system_prompt(chatter, row, options, system):
    asked = {"model": chatter, "chat": True, "preset": "explain", "answer": "cat"}
    found = attnflow.run([row], **asked, **options).patch("other", exact=0)
    expected = attnflow.analyze({"system": system, "messages": said(OTHER)}, **asked)
    assert found.scores[1, 0] == pytest.approx(expected.explained_score, abs=1e-4)


def test_one_text_field_may_be_the_others_counterfactual(writer):
    both = attnflow.run(ROWS, model=writer, text_field=["text", "other"], **ASKED)
    found, alone = both.patch("Other"), attnflow.run(ROWS, model=writer, **ASKED).patch("other")
    assert not found.failures and both.to_pandas("counterfactuals").sentence.tolist() == [0, 2, 4]
    np.testing.assert_allclose(found.scores, alone.scores, atol=1e-4)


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
            split.query("name == 'subject'").score, by_key[..., 2].ravel(), atol=1e-4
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
        link = section.svg().split('href="')[-1].split('"')[0].replace("&amp;", "&")
        assert len(site.sections(link)["sentences"].rows) == 3
    rows, shown = run.to_pandas("patches"), site.sections("run?run=r")
    means = rows.groupby(["part", "layer", "head"], dropna=False).exact.mean().dropna()
    assert [row[3] for row in shown["patches-head"].rows] == pytest.approx([*means["head"]], 1e-5)
    assert [row[2] for row in shown["patches-mlp"].rows] == pytest.approx([*means["mlp"]], 1e-5)
    assert len(means["head"]) == 2 and min(row[4] for row in shown["patches-by"].rows) >= 0
    layer, head = map(int, means["head"].index[0])
    listed = site.sections(f"sentences?run=r&sort=patch&patch={layer},{head}")["sentences"].rows
    expected = rows.query(f"layer == {layer} and head == {head}").exact
    assert [row[-1] for row in listed] == pytest.approx(sorted(expected, reverse=True))
    run.report("a.html"), run.export("copy.db")
    assert_same_rows(attnflow.load("r", "copy.db"), run)
