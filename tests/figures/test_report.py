import re
from pathlib import Path

import pytest

import attnflow
from attnflow.db.database import Database
from attnflow.db.read import random_sample
from attnflow.db.runs import require_run
from attnflow.figures.pages import report
from support.corpora import sentences
from support.models import TEXTS
from support.results import select

ATTACK = "</script><script>document.title='owned'</script><img src=x onerror=alert(1)> 'a' %s"


def test_the_page_works_offline_in_a_browser_and_text_stays_text(browser, db, tiny):
    run = attnflow.run(
        [*TEXTS, ATTACK, ATTACK + "\0"], db, model=tiny, name="<b>mine", max_tokens=20
    )
    run.report("report.html")
    page, events = browser.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda what: events.append(what))
    page.on(
        "request", lambda request: request.url.startswith("file:") or events.append(request.url)
    )
    page.goto(Path("report.html").resolve().as_uri())

    assert page.title() == "<b>mine: attention flows"
    assert page.locator("section:visible h2").all_inner_texts()[:3] == [
        "The bottleneck, by layer",
        "Chains of heads",
        "Progress",
    ]
    page.click("#more > summary")
    assert [picture.is_visible() for picture in page.locator("svg").all()] == [True] * 11
    assert page.locator("a, form").count() == 0
    assert ATTACK in page.inner_text("#truncated") and "NUL" in page.inner_text("#failures")
    heads = (
        run.to_pandas()
        .assign(share=lambda rows: rows.max_flow / rows.n_tokens)
        .groupby("head")
        .share.mean()
    )
    assert page.locator("#heads td:nth-child(3)").all_text_contents() == [
        f"{share:.4g}" for share in heads
    ]

    for name, index in {"sentence": 2, "head": 3, "level": 1}.items():
        page.select_option(f"#{name}", index=index)
    nodes = run.to_pandas("token_flows", head=3, level=1).query("sentence == 2")
    for name in ("flow", "attention"):
        shown = page.locator(f"#{name} bdi")
        assert shown.all_text_contents() == nodes.token.tolist()
        shares = [float(token.get_attribute("title")[:-1]) / 100 for token in shown.all()]
        assert shares == pytest.approx(nodes[f"{name}_share"].tolist(), abs=1e-4)
    page.select_option("#level", index=3)
    assert page.inner_text("#attention") == "None on this level."
    assert events == []


def test_a_joint_run_gets_maps_of_its_real_heads(browser, db, tiny):
    run = attnflow.run(TEXTS, db, model=tiny, heads="joint")
    run.report("report.html")
    page = browser.new_page()
    page.goto(Path("report.html").resolve().as_uri())
    page.click("#more > summary")
    maps = page.locator("[id^=real-heads] svg").all()
    assert [picture.is_visible() for picture in maps] == [True] * 2
    assert page.locator("a, form").count() == 0
    assert page.locator("#head option").all_text_contents() == ["joint"]
    rows = run.to_pandas("layer_head_flows")
    rows["share"] = rows.flow / rows.groupby(["sentence", "layer"]).flow.transform("sum")
    means = rows.groupby(["layer", "head"])[["share", "cut_share"]].mean().to_numpy()
    for measure, expected in zip(("flow_share", "cut_share"), means.T, strict=True):
        shown = page.locator(f"#real-heads-{measure} td:nth-child(4)").all_text_contents()
        assert [*map(float, shown)] == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(("weights", "warned"), [("attention", True), ("signed", False)])
def test_only_plain_attention_is_said_to_flow_1_to_a_target(model_of, weights, warned):
    model = model_of("gpt2", "AutoModelForCausalLM")
    attnflow.run(TEXTS, model=model, weights=weights, target="last").report("report.html")
    assert ("a maximum flow of 1" in Path("report.html").read_text()) == warned


def sections(db, name):
    with Database(db) as database:
        with database.read() as connection:
            spec = require_run(connection, name)
        return {each.name: each for each in report.report_page(database, spec).sections}


@pytest.mark.parametrize(("direction", "first"), [("key-to-query", 0), ("query-to-key", 1)])
def test_the_aggregates_are_what_pandas_makes_of_the_views(db, tiny, direction, first):
    run = attnflow.run(TEXTS, db, model=tiny, direction=direction)
    found, layers, nodes = (
        sections(db, run.name),
        run.to_pandas("layer_flows"),
        run.to_pandas("token_flows"),
    )
    marks = nodes[nodes.token.isin(list(".,!"))].groupby("level").flow_share.sum() / 24
    assert [row[1] for row in found["punctuation"].rows] == pytest.approx(
        marks[first : first + 3].tolist()
    )
    lower = (layers.flow_entropy < layers.attention_entropy).groupby(layers.layer).mean()
    assert [row[2] for row in found["layers-concentrated"].rows] == pytest.approx(lower.tolist())
    words = (
        run.to_pandas("word_flows", level=first)
        .groupby("word")
        .filter(lambda rows: len(rows) >= 2 * 4)  # Twice, in each head.
        .groupby("word")[["flow_share", "attention_share"]]
        .sum()
    )
    ratios = words.flow_share / words.attention_share
    assert (found["gain"].rows[0][0], found["lose"].rows[0][0]) == (
        ratios.idxmax(),
        ratios.idxmin(),
    )
    assert found["gain"].rows[0][2] == pytest.approx(ratios.max())


def test_a_large_run_is_taken_whole_with_intervals_and_the_page_says_what_is_not(tiny, monkeypatch):
    monkeypatch.setattr(random_sample, "_SENTENCES", 10)
    (run := attnflow.run(sentences(200), model=tiny)).report("report.html")
    assert (
        "comes from a random sample of 10 of the 200 sentences" in Path("report.html").read_text()
    )
    cuts = run.to_pandas("layer_flows", level=1).groupby("sentence").cut_share.mean()
    _, _, mean, _, high = sections(None, run.name)["layers-cut_share"].rows[1]
    assert (mean, high - mean) == pytest.approx((cuts.mean(), 1.972 * cuts.sem()), rel=1e-3)


def test_a_report_includes_the_sentences_that_are_not_summed_yet(db, tiny, monkeypatch):
    corpus = sentences(40)
    attnflow.run(corpus[:15], db, model=tiny, name="behind")
    with monkeypatch.context() as patch:
        for name in ("add_tally", "update_summaries"):
            patch.setattr(f"attnflow.db.summaries.{name}", lambda *_, **__: None)
        attnflow.run(corpus[15:], db, model=tiny, name="behind", append=True)
    assert select(db, "SELECT done, summed FROM attnflow_runs") == [(40, 15)]
    behind = sections(db, "behind")
    attnflow.load("behind", db).retry()
    assert select(db, "SELECT done, summed FROM attnflow_runs") == [(40, 40)]
    summed = sections(db, "behind")
    for name in ("heads", "lengths", "layers-flow_entropy", "words", "gain", "lose"):
        assert summed[name].rows
        assert behind[name].rows == [pytest.approx(row) for row in summed[name].rows], name


@pytest.mark.parametrize(
    ("corpus", "options", "said"),
    [
        (TEXTS, {"store": "heads", "heads": "mean"}, "kept no flows of words or tokens"),
        ([""], {}, "1 failed"),
    ],
)
def test_a_run_with_little_to_show_still_gets_a_page(tiny, corpus, options, said):
    attnflow.run(corpus, model=tiny, **options).report("report.html")
    assert said in Path("report.html").read_text()


def test_the_charts_label_only_heads_and_layers_that_exist(tiny):
    found = sections(None, attnflow.run(TEXTS, model=tiny, heads="0,3").name)
    assert re.findall(r">chain (\d+)</text>", found["heads"].svg()) == ["0", "3"]
    for name in ("layers-cut_share", "layers-flow_entropy", "punctuation"):
        ticks = re.findall(r'"middle"[^>]*>([-−\d.]+)<', found[name].svg())
        assert ticks == ["0", "1", "2"]


def test_explanations_are_shaded_in_a_browser_and_their_text_stays_text(browser, db, writer):
    rows = [{"text": text, "next": "<i>"} for text in (TEXTS[0], ATTACK[:40])]
    run = attnflow.run(rows, db, model=writer, preset="explain", label_field="next", store="heads")
    run.report("report.html")
    page = browser.new_page()
    page.goto(Path("report.html").resolve().as_uri())
    assert page.locator("#explanations .shaded").all_inner_texts() == [r["text"] for r in rows]
    assert "explaining <i>" in page.inner_text("#explanations")
    scores = run.to_pandas("word_scores").query("method == 'relevance'")
    shown = page.locator("#explanations span").all()
    assert [float(word.get_attribute("title")) for word in shown] == pytest.approx(
        scores.score.tolist(), rel=0.01
    )
    assert page.text_content("#label-0 td") == scores.groupby("word").score.mean().idxmax()
