"""Pages and files say what they show, and keep what the user chose."""

import csv
import io
import json
import re
import urllib.error
import urllib.request
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet
import pytest
import torch

import attnflow
from attnflow.explorer import comparing
from attnflow.figures.pages import overview
from support.corpora import sentences, write_corpus
from support.explorer import Site, assert_sql_gives
from support.models import save_model
from support.results import execute, select

TEXTS = sentences(40, longest=6)


def test_a_runs_charts_are_its_sqls_even_before_its_last_sentences_are_summed(
    db, tiny, monkeypatch
):
    attnflow.run(TEXTS[:20], db, model=tiny, name="r")
    with monkeypatch.context() as patch:
        patch.setattr("attnflow.db.summaries.add_tally", lambda *given: None)
        patch.setattr("attnflow.db.summaries.update_summaries", lambda *given, **how: None)
        attnflow.run(TEXTS[20:], db, model=tiny, name="r", append=True, overlap="keep")
    assert select(db, "SELECT summed, done FROM attnflow_runs") == [(20, 40)]
    site = Site(db)
    assert_sql_gives(db, site.sections("run?run=r")["heads"], 3)
    monkeypatch.setattr(overview, "_MOST_UNSUMMED", 5)
    heads = site.sections("run?run=r")["heads"]
    assert (
        heads.rows[0][1] == 20 and heads.sql is None and "no SQL is shown" in site.text("run?run=r")
    )


def test_a_sampled_comparison_says_so_and_its_sql_takes_the_sample(db, tiny, monkeypatch):
    for name, residual in {"a": 0, "b": 0.5}.items():
        attnflow.run(TEXTS, db, model=tiny, name=name, residual=residual)
    site, address = Site(db), "compare?run=a&other=b"
    assert "sample of" not in site.text(address) and "not whose attention did" in site.text(address)
    monkeypatch.setattr(comparing, "_QUICK", 30)
    monkeypatch.setattr(comparing, "_SAMPLE", 7)
    found = site.sections(address)
    assert "on a sample of 7" in site.text(address) and "sample" in found["sentences"].title
    assert_sql_gives(db, found["heads-flow_per_token"], 5)


def test_a_long_sentence_can_be_unusual_for_the_trend(db, tiny):
    attnflow.run([" ".join(["cat"] * n) for n in range(1, 40)], db, model=tiny, name="r", heads=0)
    execute(
        db,
        "UPDATE attnflow_sentences SET mean_max_flow = 0.5 * n_tokens + 1 + (sentence & 1) * 0.01",
    )
    execute(db, "UPDATE attnflow_sentences SET mean_max_flow = 15 WHERE sentence = 35")
    section = Site(db).sections("sentences?run=r&sort=unusual")["sentences"]
    assert section.rows[0][0] == 35 and section.rows[0][-1] < -3 < -abs(section.rows[1][-1])
    assert_sql_gives(db, section)


def test_next_follows_the_search_and_the_list_has_state_and_metadata(db, tiny):
    rows = [{"text": text, "label": n % 3} for n, text in enumerate(TEXTS[:9])]
    attnflow.run([*rows, {"text": "", "label": 1}], db, model=tiny, name="r")
    site = Site(db)
    listed = site.sections("sentences?run=r&meta=label=1")["sentences"]
    shown = [dict(zip(listed.columns, row, strict=True)) for row in listed.rows]
    assert [row["state"] for row in shown] == ["done"] * 3 + ["failed"] and not listed.links[3]
    assert json.loads(shown[0]["meta"]) == {"label": 1}
    actions = dict(site.page(f"{listed.links[1]['text']}&shown=9").actions)
    assert "sentence=1&" in actions["Previous match"] and "sentence=7&" in actions["Next match"]
    assert "shown=9" in actions["Next match"]
    assert site.sections(actions["Back to the search"])["sentences"].rows == listed.rows


def test_knockouts_are_offered_only_for_a_prediction_and_give_an_answers_probability(tiny, writer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    attnflow.run(TEXTS[:1], model=tiny, name="plain", store="edges")
    run = attnflow.run(["The cat"], model=writer, name="chat", preset="explain", answer="sat on")
    site = Site("attnflow.db")
    page = site.text("sentence?run=plain&sentence=0")
    assert "edge=" not in page and "Nothing can be knocked out" in page
    ids = torch.tensor(
        [AutoTokenizer.from_pretrained(writer).encode("<|endoftext|>The cat sat on")]
    )
    chances = AutoModelForCausalLM.from_pretrained(writer)(ids).logits[0].softmax(-1)
    section = site.sections("sentence?run=chat&sentence=0&whole=1,1")["knockout"]
    assert section.columns[1] == "probability of the answer" and "prediction" not in section.columns
    assert section.rows[0][1] == pytest.approx(chances[[2, 3], ids[0, 3:]].prod().item(), rel=1e-3)
    assert (
        section.rows[1][1]
        == run.analyze(0).knockout(heads=[(1, 1)]).probability
        != section.rows[0][1]
    )


def test_a_tried_text_is_in_no_link_and_errors_name_the_forms_fields(reviewer):
    attnflow.run(TEXTS[:1], model=reviewer, name="r", preset="explain")
    site, text = Site("attnflow.db"), "+".join(["comma"] * 30)
    page = site.text(f"try?run=r&text={text}")
    links = [unescape(each) for each in re.findall(r'href="(try[^"]*tried[^"]*)"', page)]
    assert (
        text not in page and len(links) > 50 and "The network" in site.text(links[0].split("#")[0])
    )
    assert "The text is empty" in site.text("try?run=r&sent=1", 400)
    assert "paste it again" in site.text("try?run=r&tried=0", 400)
    error = re.findall('"alert">(.*)', site.text("try?run=r&text=Hi&label=odd", 400))[0]
    assert (
        error.startswith("--label is one of") and "--label is the field “Label to explain”" in error
    )


def test_a_download_says_what_it_shows(tiny):
    word = "Supercalifragilisticexpialidocious"
    attnflow.run([word, word], model=tiny, name="r", store="edges")
    site = Site("attnflow.db")
    address = "sentence?run=r&sentence=1&head=2&download=beside"
    (row, *_) = csv.DictReader(io.StringIO(site.text(f"{address}.csv")))
    assert (row["run"], row["sentence"], row["choices"]) == ("r", "1", "Chain: 2, Layer: 0")
    picture = ElementTree.fromstring(site.text(f"{address}.svg"))
    said = " ".join(picture.itertext())
    assert "Sentence 1 of r" in said and "Chain: 2" in said and torch.__version__ in said
    assert "sentence?run=r&sentence=1&head=2" in said and "localhost" not in said
    assert not any(each.get("href") for each in picture.iter())
    labels = ElementTree.fromstring(site.text("run?run=r&download=words.svg")).findall(
        "./{*}svg/{*}text"
    )
    assert word in [each.text for each in labels]


def test_every_file_carries_the_command_and_the_versions(cli, db, tiny):
    from PIL import Image

    write_corpus(Path("a.txt"), TEXTS[:3])
    cli("run", "a.txt", "--model", tiny, "--name", "r", "--db", db)
    run = attnflow.run(Path("a.txt"), db, model=tiny, name="r")
    typed, called = run.provenance["commands"]
    assert typed.startswith("attnflow run a.txt --model") and called.startswith(
        "attnflow.run('a.txt', "
    )
    assert "://" not in str(db) or ":***@" in typed
    (software,) = run.provenance["computed_with"]
    assert (software["torch"], software["attnflow"]) == (torch.__version__, attnflow.__version__)
    (
        run.report("a.html"),
        run.export("a.parquet"),
        run.export("copy.db"),
        run.analyze(0).plot("a.png"),
    )
    for text in (
        Path("a.html").read_text(),
        pyarrow.parquet.read_schema("a.parquet").metadata[b"attnflow"].decode(),
        select("copy.db", "SELECT provenance FROM runs")[0][0],
        Image.open("a.png").info["Description"],
    ):
        assert "attnflow run a.txt" in text and software["transformers"] in text and "cpu (" in text


def test_a_trend_has_each_runs_means_on_the_same_sentences(cli, db, tmp_path):
    runs = [
        attnflow.run(TEXTS[: 30 - n], db, model=save_model(tmp_path / f"{n}", seed=n), name=f"s{n}")
        for n in range(3)
    ]
    trend = attnflow.compare(runs)
    rows = trend.to_pandas("heads").set_index(["head", "run"])
    flows = [
        run.to_pandas().query("sentence < 28 and head == 2").eval("max_flow / n_tokens")
        for run in runs
    ]
    for run, values in zip(runs, flows, strict=True):
        row = rows.loc[2, run.name]
        assert (row["n"], row["mean"]) == (28, pytest.approx(values.mean()))
        assert row["change"] == pytest.approx(values.mean() - flows[0].mean())
        assert np.ptp(row["mean_interval"]) / 2 == pytest.approx(2.0518 * values.sem(), rel=1e-3)
    assert {row["run"] for row in trend.words} == {"s0", "s1", "s2"}
    outcome = cli("compare", "s0", "s1", "s2", "--db", db, "-o", "a.html", "--sample", 9)
    through_three_runs = r'<path d="M[\d.,]+ [\d.,]+ [\d.,]+" fill="none" stroke="#0072b2"'
    assert "same 9 sentences" in outcome.out
    assert re.search(through_three_runs, Path("a.html").read_text())
    shown = Site(db).sections("compare?run=s0&other=s1&more=s2")["heads-flow_per_token"]
    assert [row[3] for row in shown.rows] == pytest.approx([*rows["mean"]])
    assert cli("compare", "s0", "s1", "s0", "--db", db).status == 2


def test_in_a_notebook_it_serves_in_the_background_under_a_secret_path(tiny):
    def status(url, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(url, headers=headers)).status
        except urllib.error.HTTPError as error:
            return error.code

    attnflow.run(TEXTS[:1], model=tiny, name="r")
    explorer = attnflow.explore(block=False, url_prefix="user/a/")
    root = f"http://127.0.0.1:{explorer.port}"
    framed = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}
    try:
        assert explorer.url.startswith(f"{root}/user/a/") and explorer.url in explorer._repr_html_()
        for url in (explorer.url, explorer.url[:-1], explorer.url.replace("/user/a", "")):
            assert status(url, **framed) == 200
        assert (
            status(f"{explorer.url}static/explorer.js") == status(f"{explorer.url}run?run=r") == 200
        )
        assert status(f"{root}/user/a/") == status(f"{root}/run?run=r") == 404
        assert status(explorer.url, Host="other.example") == 403
        assert status(explorer.url, Origin="http://other.example") == 403
    finally:
        explorer.stop()
    with pytest.raises(urllib.error.URLError):
        status(explorer.url)
    assert Site("attnflow.db").client.get("/", headers=framed).status_code == 403
    with pytest.raises(attnflow.SettingsError, match="--url-prefix"):
        attnflow.explore(url_prefix="/a/../b?")
