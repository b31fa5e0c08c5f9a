"""The explorer's pages, beside the SQL that they show and what Python makes of the views."""

import csv
import io
import re
from html import unescape
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import attnflow
from attnflow.db.schema.sums import MEASURES
from attnflow.explorer import sentences as listing
from attnflow.flow.routes import paths_through
from support.corpora import TREEBANK, sentences
from support.explorer import Site, assert_sql_gives
from support.models import TEXTS, save_model
from support.releases import restore
from support.results import execute, select

ODD = ["Été 100% a_b", "ÉTÉ it's <b>", "=cmd() \x1b \uffff"]
ROWS = [
    {"text": text, "label": n % 2, "fine": n % 3 == 0, "item": n // 2}
    for n, text in enumerate([*sentences(27, longest=5), *ODD, ""])
]


def test_a_runs_figures_are_those_of_their_sql_summed_or_not(db, reviewer):
    attnflow.run(ROWS, db, model=reviewer, name="a/b 'c'", heads="joint", preset="explain")
    site, address = Site(db), "run?run=a/b 'c'"
    for _ in range(2):
        found = site.sections(address)
        for name in ("heads", "lengths", "layers", "words", "gain", "lose"):
            assert_sql_gives(db, found[name], 3)
        for measure in MEASURES["layer"]:
            assert_sql_gives(db, site.sections(f"{address}&layers={measure}")["layers"], 3)
        length = found["lengths"].rows[2][0]
        listed = site.sections(found["lengths"].links[2]["n_tokens"])["sentences"].rows
        assert [row[2] for row in listed].count(length) == found["lengths"].rows[2][1]
        assert listed[0][2] == length
        assert_sql_gives(db, found["real-heads"], 4)
        assert_sql_gives(db, found["failures"]), assert_sql_gives(db, found["progress"])
        other = site.sections(f"{address}&measure=flow_share&order=asc&least=4&layers=flow_entropy")
        assert_sql_gives(db, other["words"], 3), assert_sql_gives(db, other["layers"], 3)
        ((_, n, mean, sd),) = select(db, found["heads"].sql)
        assert found["heads"].rows[0][-1] == pytest.approx(mean + 2.04523 * sd / n**0.5)
        execute(db, "DELETE FROM attnflow_sums")
        for table in ("runs", "sentences"):
            execute(db, f"UPDATE attnflow_{table} SET summed = NULL")


def test_searches_filters_and_sorts_give_what_pandas_and_their_sql_do(db, reviewer, monkeypatch):
    run = attnflow.run(ROWS, db, model=reviewer, name="a", weights="gradient")
    site, rows, heads = Site(db), run.to_pandas("sentences"), run.to_pandas("head_flows")
    flow = heads.eval("max_flow / n_tokens").groupby(heads.sentence).mean()
    x, unusual = 1 / rows.n_tokens[flow.index], flow * np.nan
    for n, own in enumerate(ends := sorted({*x})):
        near = x.isin(ends[max(n - 8, 0) : n + 9])
        errors = flow[near] - np.polyval(np.polyfit(x[near], flow[near], 1), x[near])
        unusual[x == own] = errors.abs() / errors.std(ddof=0)
    third = heads.query("head == 3").set_index("sentence")
    for asked, expected in {
        "text=THE mat": rows.text.str.contains("(?is)(?=.*the)(?=.*mat)"),
        "text=éTé": rows.text.isin(ODD[:2]),
        "text=%25": rows.text == ODD[0],
        "text=t_": rows.text == "none",
        "text=it's": rows.text == ODD[1],
        "word=The": rows.text.str.contains(r"\bThe\b"),
        "meta=Label = 1": rows.sentence % 2 == 1,
        "meta=fine=true&state=done": (rows.sentence % 3 == 0) & (rows.state == "done"),
        f"prediction={rows.prediction[0].upper()}": rows.prediction == rows.prediction[0],
        "state=failed": rows.text == "",
        "bottleneck=1": rows.sentence.isin(heads.query("bottleneck_layer == 1").sentence),
        "bottleneck=1&head=3": rows.sentence.isin(third.query("bottleneck_layer == 1").index),
    }.items():
        section = site.sections(f"sentences?run=a&{asked}")["sentences"]
        assert [row[0] for row in section.rows] == rows.sentence[expected].tolist(), asked
        assert [row[0] for row in select(db, section.sql)] == [row[0] for row in section.rows]
    for asked, key in {
        "sort=flow_per_token": -flow,
        "sort=flow_per_token&head=3&order=asc": third.eval("max_flow / n_tokens"),
        "sort=probability": -rows.probability,
        "sort=unusual": -unusual,
    }.items():
        section = site.sections(f"sentences?run=a&{asked}")["sentences"]
        keys = key.reindex([row[0] for row in section.rows]).fillna(9).round(6)
        assert len(keys) >= 30 and keys.is_monotonic_increasing, asked
        assert_sql_gives(db, section)

    monkeypatch.setattr(listing, "_PAGE", 20)
    second = site.sections("sentences?run=a&start=20")["sentences"]
    assert (second.note, second.actions) == (
        "21 to 31 of 31 sentences.",
        [("Previous", "sentences?run=a")],
    )
    saved = site.text("sentences?run=a&start=20&download=sentences.csv").lstrip("\ufeff")
    assert [row["text"] for row in csv.DictReader(io.StringIO(saved))] == [
        "'" * text.startswith("=") + text for text in rows.text
    ]


def test_tags_and_real_heads_lead_to_their_sentences(db, tiny, monkeypatch):
    Path("a.conllu").write_text(TREEBANK, encoding="utf-8")
    run, site = attnflow.run("a.conllu", db, model=tiny, name="a", heads="joint"), Site(db)
    for tag, expected in {
        "aux": [0],
        "UPOS=DET": [1],
        "Number=Sing": [0, 1],
        "Number=Sin": [],
    }.items():
        section = site.sections(f"sentences?run=a&tag={tag}")["sentences"]
        assert [[row[0] for row in rows] for rows in (section.rows, select(db, section.sql))] == [
            expected
        ] * 2
    address = site.sections("run?run=a")["real-heads"].links[6]["head"]
    flows = run.to_pandas("layer_head_flows", head=2, level=1).flow / run.to_pandas().max_flow
    shares = [row[-1] for row in site.sections(address)["sentences"].rows]
    assert shares == pytest.approx(sorted(flows, reverse=True))
    monkeypatch.setattr(listing, "_RANKED_HEADS", 12)
    assert "Only the run's first 1 are ranked" in site.sections(address)["sentences"].note
    assert len(site.sections(f"{address}&all=1")["sentences"].rows) == 2


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("reviewer", {"heads": "1,3", "store": "edges", "scores": "rollout"}),
        ("reviewer", {"preset": "paper"}),
        ("chatter", {"preset": "explain", "chat": True, "answer": "Dogs bark!"}),
        ("translator", {"preset": "abnar", "generate": 3, "heads": "joint"}),
    ],
)
@pytest.mark.slow
def test_a_tried_text_shows_what_a_stored_one_does_and_every_link_works(request, model, options):
    attnflow.run(TEXTS[:2], model=request.getfixturevalue(model), name="a", **options)
    site, before = Site("attnflow.db"), Path("attnflow.db").read_bytes()
    chosen = f"run=a&layer=1&token=2&{'head=3' if model == 'reviewer' else 'answer_word=0'}"
    stored = site.sections(f"sentence?{chosen}&sentence=0&model=1")
    tried = site.sections(f"try?{chosen}&text={TEXTS[0]}")
    assert tried.keys() - stored.keys() == {"try"} and stored.keys() - tried.keys() == {"about"}
    for name in stored.keys() - {"about", "network", "layer"}:  # Edges that tie may change places.
        assert [[*row] for row in tried[name].rows] == [
            pytest.approx([*row], abs=1e-4) for row in stored[name].rows
        ]
        if stored[name].sql:
            assert_sql_gives("attnflow.db", stored[name])
    assert site.crawl(f"sentence?{chosen}&sentence=0") > 25
    site.database.close()
    assert Path("attnflow.db").read_bytes() == before


def test_the_model_loads_only_when_asked_for(tmp_path):
    folder = save_model(tmp_path / "model", seed=7)
    for store in ("tokens", "edges"):
        attnflow.run(TEXTS, model=folder, name=store, store=store)
    Path(folder).rename("elsewhere")
    site = Site("attnflow.db")
    assert "Load the model and compute it" in site.text("sentence?run=tokens")
    assert "Loads the model" in site.text("try?run=tokens")
    assert "across the minimum cut" in site.text("sentence?run=edges")
    assert folder in site.text("sentence?run=tokens&model=1", 400)


def test_an_edge_that_is_chosen_is_the_one_that_is_knocked_out(reviewer):
    run = attnflow.run(TEXTS, model=reviewer, name="a", store="edges")
    site, found = Site("attnflow.db"), run.analyze(0)
    network = site.sections("sentence?run=a&head=2")["network"]
    between = found.edge_flows[2] * (1 - np.eye(len(found.tokens)))
    layer, query, key = np.unravel_index(between.argmax(), between.shape)
    assert [network.rows[0][n] for n in (0, 1, 3)] == [layer, query, key]
    tip = f"Layer {layer}: {found.tokens[key]} → {found.tokens[query]}, flow {between.max():.3g}"
    (drawn,) = re.findall(f'<a href="([^"]*)"[^>]*><title>{re.escape(tip)}', network.picture)
    assert unescape(drawn) == network.links[0]["test"]
    address = network.links[0]["test"].replace("#", "&whole=0,1#")
    expected = found.knockout([(layer, 2, query, key)], [(0, 1)])
    assert expected.effect != 0
    assert site.sections(address)["knockout"].rows[1][1:] == pytest.approx(
        [expected.prediction, expected.probability, expected.score, -expected.effect], abs=1e-5
    )


def test_lit_paths_add_up_to_the_flow_and_pass_through_their_node():
    flow = attnflow.max_flow(np.random.default_rng(0).random((4, 5, 5)) ** 4)
    for level in range(5):
        each = np.array([paths_through(flow.edges, level, [n]) for n in range(5)])
        np.testing.assert_allclose(each.sum(0), flow.edges, atol=1e-6)
        np.testing.assert_allclose(each.sum((2, 3)).T, [flow.nodes[level]] * 4, atol=1e-6)


def test_a_long_text_keeps_few_rows_and_any_of_them_opens(tiny):
    attnflow.run([" ".join(TEXTS * 2)], model=tiny, name="a", store="edges", heads=0)
    site = Site("attnflow.db")
    picture = site.sections("sentence?run=a")["network"].picture
    rows = re.findall(r'href="([^"]*)"><title>(Open these|Light the)', picture)
    assert 20 < len(rows) < 42
    merged = next(unescape(address) for address, verb in rows if verb == "Open these")
    first = parse_qs(urlsplit(merged).query)["token"][0].split(":")[0]
    assert f" {first}</text>" not in picture
    assert f" {first}</text>" in site.sections(merged)["network"].picture


def test_a_comparisons_figures_are_those_of_their_sql(db, tiny):
    for name, residual in (("a", 0), ("b", 0.3)):
        attnflow.run(
            ROWS, db, model=tiny, name=name, heads="joint", residual=residual, scores="solo"
        )
    site = Site(db)
    for asked in ("other=b", "by=label&pair_by=item"):
        found = site.sections(f"compare?run=a&{asked}")
        for name, keys in {"layers-cut_share": 1, "real_heads-flow_share": 2}.items():
            assert_sql_gives(db, found[name], keys + 4)
    words = site.sections("compare?run=a&other=b")["words-solo"]
    given = {row[0]: row[1:5] for row in select(db, words.sql)}
    assert [row[1:5] for row in words.rows] == [pytest.approx(given[row[0]]) for row in words.rows]
    unpaired = site.sections("compare?run=a&by=fine")["overall"]
    assert [row[3] for row in select(db, unpaired.sql)] == pytest.approx(unpaired.rows[0][3:5])
    assert "Sentences of a" in site.text(
        site.sections("compare?run=a&by=fine")["words-solo"].links[0]["word"]
    )
    pair = site.sections(site.sections("compare?run=a&other=b")["sentences"].links[0]["text"])
    assert_sql_gives(db, pair["a"]), assert_sql_gives(db, pair["b"])
    a, b = ([row[2] for row in pair[side].rows] for side in "ab")
    assert all(f"deepest is {max(a + b):.3g}" in pair[side].picture for side in "ab")
    assert sorted(row[-1] for row in pair["changes"].rows) == pytest.approx(
        sorted(np.subtract(b, a)), abs=1e-6
    )


def test_scores_for_different_labels_are_not_mixed_in_silence(cli, reviewer):
    mixed = attnflow.run(ROWS, model=reviewer, name="a", preset="explain")
    labels = mixed.to_pandas("sentences").prediction.dropna().unique()
    attnflow.run(ROWS, model=reviewer, name="b", preset="explain", label=labels[0])
    site = Site("attnflow.db")
    assert len(labels) > 1
    for page in ("run?", "compare?by=label&"):
        assert ["a mean mixes" in site.text(f"{page}run={run}") for run in "ab"] == [True, False]
    overall = site.sections("compare?run=a&other=b")["overall"]
    given = {row[0]: row[1:5] for row in select("attnflow.db", overall.sql)}
    assert given == {row[0]: pytest.approx(row[1:5], abs=1e-6) for row in overall.rows}
    assert eval(overall.python)[2]["difference"] == overall.rows[2][4]
    assert "confidence" in cli("sql", f"-- Pasted, with a comment.\n{overall.sql}").out


def test_a_lit_edge_tells_its_part_from_its_whole(reviewer):
    run = attnflow.run(TEXTS, model=reviewer, name="a", store="edges", heads=0)
    network = Site("attnflow.db").sections("sentence?run=a&token=1:3")["network"]
    edge = dict(zip(network.columns, network.rows[0], strict=True))
    lit = paths_through(run.analyze(0).flow.edges[0], 0, [1, 2])
    part = lit[edge["layer"], edge["key_position"], edge["query_position"]]
    assert edge["on_chosen_paths"] == pytest.approx(part)
    assert f"flow {part:.3g} of its {edge['flow']:.3g} on these paths" in network.picture


def test_a_first_releases_database_is_explored_as_it_is(db):
    restore("format-1", db)
    site = Site(db)
    for page in (
        "run?",
        "sentences?sort=unusual&tag=NOUN&",
        "sentence?",
        "compare?by=record&groups=0,1&",
    ):
        assert "<tbody>" in site.text(f"{page}run=treebank")
    assert site.database.format() == "0001"


def test_bad_addresses_and_empty_states_say_what_is_wrong(tiny):
    attnflow.run(["Hi", ""], model=tiny, name="a", store="heads")
    attnflow.run(["Hi"], model=tiny, name="waiting")
    execute("attnflow.db", "UPDATE attnflow_sentences SET state = 'pending' WHERE run_id = 2")
    execute("attnflow.db", "UPDATE attnflow_runs SET done = 0, finished_at = NULL WHERE id = 2")
    site = Site("attnflow.db")
    for address, (status, words) in {
        "nowhere": (404, "no such page"),
        "run?run=b": (404, "There is no run"),
        "run?run=a": (200, "kept no flows of words"),
        "run?run=waiting": (200, "No process is working on it"),
        "run?run=a&download=heads.exe": (404, "no such download"),
        "sentence?run=a": (200, "kept no flows of words"),
        "sentence?run=waiting": (400, "not solved yet"),
        "sentence?run=a&sentence=1": (400, "failed: it has no text"),
        "sentence?run=a&sentence=2": (400, "from 0 to 1"),
        "sentence?run=a&head=x": (400, "The head is from 0 to 3"),
        "sentence?run=a&edge=0,9,9": (
            400,
            "The edge (layer, any head, query, key) is from 0 to 2, then",
        ),
        "sentence?run=a&whole=0,0": (400, "trained head"),
        "sentences?run=a&text=zebra": (200, "No sentence matches"),
        "sentences?run=a&text=%00": (400, "NUL"),
        "sentences?run=a&meta=label": (400, "NAME=VALUE"),
        "sentences?run=a&sort=probability": (400, "The sort is one of"),
        "sentences?run=a&meta=lable=1": (200, "it has no metadata"),
        "compare?run=a&other=waiting&by=id": (400, "Groups are of one run"),
        "compare?run=a&other=a": (400, "Both runs are a"),
    }.items():
        assert words in site.text(address, status), address
    assert site.client.post("/").status_code == 405
