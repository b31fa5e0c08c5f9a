"""A database with files shows what one with tables does, and everything works on it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas
import pytest

import attnflow
from attnflow.db.files import filing, rows
from attnflow.db.read import search
from attnflow.db.schema import views
from support.corpora import TREEBANK, sentences
from support.explorer import Site, assert_sql_gives
from support.files import assert_holds_exactly, assert_same_views, files_in, rows_of
from support.results import EVERYTHING, RESULT_VIEWS, assert_same_rows, assert_summarised

RECORDS = [
    *({"text": text, "label": n % 2, "a/b": "x"} for n, text in enumerate(sentences(7))),
    {"text": None},
]
QUESTIONS = [{"passages": [first, "The cat sat."]} for first in ("Dogs bark!", "Birds sing.", "Hi")]
CITING = {"prompt": "{passages}", "answer": "Hi! Dogs bark.", "store": "edges"}
PAIRS = [{"text": f"The cat {verb}.", "other": f"The mat {verb}."} for verb in ("sat", "sing")]
# The corpus, the model's fixture, the options, and views that must have rows.
KINDS = {
    "plain": (RECORDS, "tiny", EVERYTHING, {"edge_flows", "word_scores", "word_summary"}),
    "treebank": (Path("a.conllu"), "tiny", {"preset": "paper", "heads": "1,3"}, {"word_flows"}),
    "cited": (
        QUESTIONS,
        "writer",
        CITING | {"preset": "cite", "heads": "joint"},
        {"span_edge_flows", "layer_head_scores", "layer_head_flows", "answer_span_scores"},
    ),
    "answered": (
        QUESTIONS,
        "writer",
        {"prompt": "{passages}", "preset": "explain", "generate": 3, "spans": "sentences"},
        {"answer_scores", "answer_word_scores", "answer_spans", "span_flows", "span_scores"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_view_has_the_same_rows_before_and_after_filing_and_moving(
    kind, request, monkeypatch
):
    corpus, model, options, filled = KINDS[kind]
    options = options | {"model": request.getfixturevalue(model), "name": "r", "batch_tokens": 30}
    Path("a.conllu").write_text(TREEBANK, encoding="utf-8")
    plain = attnflow.run(corpus, "plain.db", **options)
    with monkeypatch.context() as patch:
        patch.setattr(filing, "claim", lambda *_, **__: [])
        run = attnflow.run(corpus, "files.db", files="flows", **options)
    assert run.status().state == "running" and not Path("flows/r").exists()
    assert filled <= assert_same_views("files.db", "plain.db", "r")
    monkeypatch.setattr(rows, "NUMBERS_AT_ONCE", 500)  # Several row groups in a file.
    run.retry()
    assert_holds_exactly("flows", run)
    assert not files_in("flows/_incoming")
    assert_same_views("files.db", "plain.db", "r")
    plain.export("there.db", files="there")
    attnflow.load("r", "there.db").export("back.db")
    assert_holds_exactly("there", attnflow.load("r", "there.db"))
    assert_same_views("back.db", "plain.db", "r")
    assert rows_of("back.db", "runs", "r") == rows_of("plain.db", "runs", "r")


def test_the_steps_of_an_answer_too_long_to_send_are_filed_too(writer, monkeypatch):
    monkeypatch.setattr("attnflow.core.network.spec._ANSWER_BYTES", 0)
    options = {"model": writer, "name": "r", "preset": "explain", "answer": "Dogs bark!"}
    attnflow.run(["Hi", "The cat"], "plain.db", **options)
    attnflow.run(["Hi", "The cat"], "files.db", files="flows", **options)
    assert "answer_scores" in assert_same_views("files.db", "plain.db", "r", ["answer_scores"])


def test_a_run_is_appended_to_compared_exported_and_deleted(db, tiny, small_files, monkeypatch):
    monkeypatch.setattr("attnflow.db.files.merging._SMALL_BYTES", 0)  # It stays in several files.
    corpus, options = sentences(12), {"model": tiny, "batch_tokens": 40, **EVERYTHING}
    attnflow.run(corpus[:8], db, name="a", files="flows", **options)
    grown = attnflow.run(corpus[8:], db, name="a", append=True, **options)  # It remembers.
    other = attnflow.run(corpus, db, name="b", residual=0.5, **options)
    plain = [
        attnflow.run(corpus, "plain.db", name=name, residual=share, **options)
        for name, share in (("a", 0), ("b", 0.5))
    ]
    assert len(files_in("flows/a/token_flows")) > 2
    assert_holds_exactly("flows", grown)
    assert_same_rows(grown, plain[0])
    assert_summarised(grown)
    assert grown.analyze(9).edge_flows == pytest.approx(plain[0].analyze(9).edge_flows, abs=1e-4)
    found, expected = (attnflow.compare(*each).to_dict() for each in ((grown, other), plain))
    assert len(found["heads"]) == 4
    for row, right in zip(found["heads"], expected["heads"], strict=True):
        assert row["difference_interval"] == pytest.approx(right["difference_interval"], abs=1e-4)
    grown.export("flows.csv", "word_flows", level=0, head=1)
    assert len(pandas.read_csv("flows.csv")) == len(plain[0].to_pandas("words"))
    grown.delete()
    assert {path.name for path in Path("flows").iterdir()} == {"_attnflow", "_incoming", "b"}
    assert attnflow.sql("SELECT DISTINCT run FROM token_flows", db)[0].to_pylist() == ["b"]


def test_knockouts_and_patches_are_the_same(writer):
    for db, files in (("plain.db", None), ("files.db", "flows")):
        run = attnflow.run(PAIRS, db, files=files, name="r", model=writer, preset="explain")
        run.knockout(), run.patch("other", exact=2)
        run.report("report.html")
    experiments = ["knockouts", "counterfactuals", "patches", "token_patches"]
    assert assert_same_views("files.db", "plain.db", "r", experiments) == {*experiments}


@pytest.mark.slow
def test_the_explorer_shows_the_same_and_its_sql_runs(tiny):
    for db, files in (("plain.db", None), ("files.db", "flows")):
        attnflow.run(RECORDS, db, files=files, name="r", model=tiny, **EVERYTHING)
    plain, site = Site("plain.db"), Site("files.db")
    searches = ["text=THE", "meta=label%3D1", "meta=a/b%3Dx", "head=1&sort=flow_per_token"]
    searches += ["sort=unusual", "bottleneck=0", "word=cat", "state=failed"]
    addresses = [f"sentences?run=r&{each}" for each in searches]
    for address in [*addresses, "sentence?run=r&sentence=2", "run?run=r"]:
        expected = plain.sections(address)
        for name, section in site.sections(address).items():
            if name != "settings":
                for row, right in zip(section.rows, expected[name].rows, strict=True):
                    assert [*row] == pytest.approx([*right], abs=1e-5), (address, name)
            if section.sql and address.startswith("sentences"):
                assert_sql_gives("files.db", section)


def test_a_search_leaves_many_pending_sentences_in_the_database(tiny, monkeypatch):
    monkeypatch.setattr(filing, "claim", lambda *_, **__: [])
    attnflow.run(RECORDS, "files.db", files="flows", name="r", model=tiny)
    monkeypatch.setattr(search, "_MOST_PENDING", -1)
    monkeypatch.setattr(search, "query", None)
    (*_, found) = Site("files.db").sections("sentences?run=r&meta=label%3D1").values()
    assert [row[0] for row in found.rows] == [1, 3, 5]
    assert "The flow of the last 7 sentences is still to come." in found.note


@pytest.mark.parametrize("files", [None, "flows"])
@pytest.mark.parametrize("direction", ["key-to-query", "query-to-key"])
def test_store_inputs_keeps_level_0_and_nothing_less(files, direction, tiny):
    options = {"model": tiny, "name": "r", "direction": direction, "spans": "sentences"}
    attnflow.run(RECORDS, "all.db", **options)
    run = attnflow.run(RECORDS, "inputs.db", store="inputs", files=files, **options)
    by_level = [view for view in RESULT_VIEWS if "level" in views.view(view).columns]
    assert_same_views("inputs.db", "all.db", "r", {*RESULT_VIEWS} - {*by_level})
    for view in by_level:
        expected = attnflow.load("r", "all.db").to_pandas(view, level=0)
        assert len(expected) and run.to_pandas(view).flow.to_numpy() == pytest.approx(expected.flow)
    with pytest.raises(attnflow.SettingsError, match="no level 1"):
        run.to_pandas("token_flows", level=1)
    run.report("report.html")
    assert (
        "--store inputs"
        in Site("inputs.db").sections("sentence?run=r&sentence=0&layer=1")["beside"].empty
    )


def test_other_programs_read_the_folder(tiny):
    attnflow.run(RECORDS, "files.db", files="flows", name="r", model=tiny)
    query = "SELECT token, avg(flow_share) AS share FROM {} WHERE level = 0 GROUP BY token"
    expected = dict(
        zip(
            *attnflow.sql(query.format("token_flows"), "files.db").to_pydict().values(), strict=True
        )
    )
    pattern = "flows/r/token_flows/*.parquet"
    assert dict(duckdb.sql(query.format(f"'{pattern}'")).fetchall()) == pytest.approx(expected)
    # In a process of its own, since importing Polars changes how signals arrive.
    script = f"""if True:
        import json, polars
        groups = polars.scan_parquet("{pattern}").filter(level=0).group_by("token")
        print(json.dumps(groups.agg(polars.mean("flow_share")).collect().rows()))"""
    rows = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert dict(rows) == pytest.approx(expected)


def test_the_folder_and_its_database_move_together_or_apart(tiny, monkeypatch):
    Path("here").mkdir()
    attnflow.run(RECORDS, "here/files.db", files="here/it's [1]", name="r", model=tiny)
    before = rows_of("here/files.db", "token_flows", "r")
    shutil.copytree("here", "there", copy_function=shutil.copyfile)  # The files' times change.
    shutil.rmtree("here")
    assert rows_of("there/files.db", "token_flows", "r") == before
    Path("there/it's [1]").rename("apart")
    with pytest.raises(attnflow.FilesError, match=r"it's \[1\].*ATTNFLOW_FILES"):
        rows_of("there/files.db", "token_flows", "r")
    monkeypatch.setenv("ATTNFLOW_FILES", "apart")
    assert rows_of("there/files.db", "token_flows", "r") == before
    assert_holds_exactly("apart", attnflow.run(["Hi"], "there/files.db", name="s", model=tiny))


@pytest.mark.parametrize("name", ["..", "a/b", "_incoming", "猫" * 100])
def test_any_name_stays_inside_the_folder(name, tiny):
    run = attnflow.run(["Hi"], "files.db", files="flows", name=name, model=tiny)
    (own,) = {path.parents[1] for path in Path().rglob("*.parquet")}
    assert own.parent == Path("flows") and not own.name.startswith((".", "_"))
    assert len(run.to_pandas()) == 4


def test_a_choice_that_would_mix_or_overwrite_is_refused_before_any_work(tiny, cli):
    attnflow.run(["Hi"], "plain.db", name="r", model=tiny)
    attnflow.run(["Hi"], "files.db", files="flows", model=tiny)
    for db, files, why in [
        ("plain.db", "new", "holds its results itself"),
        ("files.db", "new", "is not that folder"),
        ("new.db", "flows", "already holds something"),
        ("new.db", "no/such/parent", "Cannot make"),
        ("new.db", "s3://bucket", "not a URL"),
    ]:
        with pytest.raises(attnflow.FilesError, match=why):
            attnflow.run(["Hi"], db, files=files, model="never loaded")
    kept = files_in("flows")
    assert (
        "already holds"
        in cli("export", "r", "--db", "plain.db", "-o", "new.db", "--files", "flows").err
    )
    assert (
        "ends in .db" in cli("export", "r", "--db", "plain.db", "-o", "a.csv", "--files", "new").err
    )
    assert files_in("flows") == kept and not (Path("new").exists() or Path("new.db").exists())
