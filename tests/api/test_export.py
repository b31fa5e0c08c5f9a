import csv
import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pyarrow.parquet
import pytest

import attnflow
from attnflow.api import parquet
from attnflow.db import measures, memory
from attnflow.db.read import frames
from attnflow.db.schema import tables, views
from attnflow.workers.kinds import flows
from support.corpora import contrasted
from support.images import photo
from support.marks import sqlite_only
from support.models import TEXTS, save_model
from support.results import assert_same_rows, select

CORPUS = [{"text": text, "id": f"00{n}"} for n, text in enumerate([*TEXTS, "=1+1", "", "Café"])]

IN_MEMORY = [
    view
    for view in views.NAMES
    if "summary" not in view and memory.names_in(view) & tables.SERIES.keys()
]


@pytest.fixture
def run(db, tiny, monkeypatch):
    monkeypatch.setattr(frames, "_SENTENCES_AT_ONCE", 4)
    return attnflow.run(CORPUS, db, model=tiny, name="mine", top_edges=2, scores="solo")


def test_every_view_goes_to_typed_parquet_with_the_runs_settings(db, chatter, seeing, monkeypatch):
    monkeypatch.setattr(frames, "_SENTENCES_AT_ONCE", 4)
    options = {"top_edges": 2, "scores": "rollout", "heads": "joint", "chat": True, "generate": 2}
    of_tokens = attnflow.run(CORPUS, db, model=chatter, **options)
    of_tokens.knockout(sample=2)
    rows = [{"text": "The cat sat. Hi", "other": "The mat sat. Hi"}]
    of_spans = attnflow.run(rows, db, model=chatter, preset="cite", **options)
    of_spans.patch("other", exact=2)
    of_circuits = attnflow.run(contrasted(4), db, model=chatter, **options)
    of_circuits.circuit("other", edges=200)
    photo().save("a.png")
    rows = [{"text": "The cat", "image": "a.png"}]
    of_images = attnflow.run(rows, db, model=seeing("llava"), **options)
    for view in views.NAMES:
        run = of_spans if re.search("span|citations|patch|counter|head_scores", view) else of_tokens
        run = of_images if "image" in view else run
        run = of_circuits if "circuit" in view else run
        run.export("out.parquet", view)
        table = pyarrow.parquet.read_table("out.parquet")
        listed = f"SELECT * FROM {view} WHERE run = '{run.name}'"
        expected = select(db, f"{listed} ORDER BY {views.view(view).key}")
        assert table.num_rows == len(expected) > 0
        if view != "runs":  # Its times are text in SQLite.
            found = pd.DataFrame([tuple(row.values()) for row in table.to_pylist()])
            found, expected = found.fillna(math.nan), pd.DataFrame(expected).fillna(math.nan)
            # A word's sum has no fixed order, and so no fixed last digit.
            pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-14, atol=0)
        lists = {"scores": ["rollout"], "template_option": []}
        lists |= {"processor_option": [], "stop_tokens": [*run.settings["stop_tokens"]]}
        assert json.loads(table.schema.metadata[b"attnflow"])["settings"] == run.settings | lists
    of_tokens.export("out.parquet", "token_flows")
    types = {field.name: str(field.type) for field in pyarrow.parquet.read_schema("out.parquet")}
    assert [types[name] for name in ("run", "level", "is_special", "attention")] == [
        "string",
        "int64",
        "bool",
        "double",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "query-to-key", "drop": "special", "scores": "shapley", "store": "edges"},
        {"heads": "1,3", "scores": "pair-flow,solo", "top_edges": 3},
        {"heads": "joint", "preset": "signed", "target": "first", "residual": 0},
        {"store": "heads"},
    ],
)
def test_views_in_memory_have_the_rows_of_those_in_the_database(db, reviewer, monkeypatch, options):
    monkeypatch.setattr(measures, "_NUMBERS_AT_ONCE", 300)
    run = attnflow.run([*CORPUS, {"text": "\u200b"}], db, model=reviewer, **options)
    for view in IN_MEMORY:
        found = run.to_pandas(view)
        shown = select(db, f"SELECT * FROM {view} ORDER BY {views.view(view).key}")
        expected = pd.DataFrame(shown, columns=found.columns).astype(found.dtypes.to_dict())
        pd.testing.assert_frame_equal(found, expected, rtol=1e-14, atol=1e-16, obj=view)


@sqlite_only
def test_a_folder_holds_partitioned_parquet(cli, run, db):
    given = ["export", "mine", "--view", "token_flows", "--db", db, "-o"]
    assert cli(*given, "flows/", "--partition-by", "level,head", "--head", "0,3").status == 0
    assert len(list(Path("flows").glob("level=*/head=[03]/*.parquet"))) == 8
    expected = run.to_pandas("token_flows", head=[0, 3])
    found = pd.read_parquet("flows")[expected.columns].astype(expected.dtypes.to_dict())
    found = found.sort_values(["sentence", "head", "level", "position"], ignore_index=True)
    pd.testing.assert_frame_equal(found, expected)
    assert "already exists" in cli(*given, "flows").err
    assert cli(*given, "twice", "--partition-by", "level", "--partition-by", "head").status == 0
    assert list(Path("twice").glob("level=0/head=3/*.parquet"))
    assert "head, level" in cli(*given, "other", "--partition-by", "token").err
    run.export("texts", "sentences")
    assert len(pd.read_parquet("texts")) == len(CORPUS)


@pytest.mark.slow
def test_hundreds_of_partitions_need_few_open_files_and_get_one_file_each(tmp_path):
    sizes = {"num_hidden_layers": 24, "num_attention_heads": 16, "hidden_size": 32}
    run = attnflow.run(TEXTS, model=save_model(tmp_path / "deep", **sizes), name="deep")
    # Each sentence is read apart, so the rows of every partition come in several parts.
    program = """
import resource
from attnflow.api import parquet
from attnflow.cli import main
from attnflow.db import measures
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
measures._NUMBERS_AT_ONCE, parquet._ROW_GROUP = 1, 5000
main()
"""
    command = "export deep -o flows --view token_flows --partition-by head,level"
    subprocess.run([sys.executable, "-c", program, *command.split()], check=True)
    files = [path for path in Path("flows").rglob("*") if path.is_file()]
    assert len(files) == len({path.parent for path in files}) == 16 * 25
    assert {pyarrow.parquet.read_metadata(path).num_row_groups for path in files} == {1}
    expected = run.to_pandas("token_flows")
    found = pd.read_parquet("flows")[expected.columns].astype(expected.dtypes.to_dict())
    # The sort is stable, so this also checks the order of the rows within each file.
    found, expected = (
        rows.sort_values(["head", "level"], ignore_index=True) for rows in (found, expected)
    )
    pd.testing.assert_frame_equal(found, expected)


def test_a_large_partition_is_divided_among_files_in_order(tiny, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP", 10)
    monkeypatch.setattr(parquet, "_ROW_GROUPS_IN_FILE", 3)
    monkeypatch.setattr(measures, "_NUMBERS_AT_ONCE", 1)
    run = attnflow.run(TEXTS, model=tiny)
    run.export("flows", "token_flows")
    expected = run.to_pandas("token_flows", head=2).drop(columns="head")
    paths = [f"flows/head=2/part-{n}.parquet" for n in range(-(-len(expected) // 30))]
    assert len(paths) == len([*Path("flows/head=2").iterdir()]) > 2
    found = pyarrow.concat_tables(pyarrow.parquet.ParquetFile(path).read() for path in paths)
    pd.testing.assert_frame_equal(found.to_pandas(), expected)


def test_a_folder_keeps_rows_with_no_head_and_the_columns_of_an_empty_view(reviewer):
    run = attnflow.run(TEXTS, model=reviewer, preset="explain")
    run.export("none", "knockouts")
    assert [*pd.read_parquet("none")] == [*run.to_pandas("knockouts")]
    run.knockout("cut")
    run.export("cuts", "knockouts")
    expected = run.to_pandas("knockouts")
    assert expected["head"].isna().any()
    pd.testing.assert_frame_equal(pd.read_parquet("cuts"), expected)


def test_filters_keep_the_rows_of_some_heads_and_levels(cli, run, db):
    whole = run.to_pandas("token_flows")
    expected = whole[whole["head"].isin([0, 3]) & (whole.level == 2)].reset_index(drop=True)
    pd.testing.assert_frame_equal(run.to_pandas("token_flows", head=[0, 3], level=2), expected)
    assert (
        cli(
            "export",
            "mine",
            "-o",
            "a.jsonl",
            "--view",
            "token_flows",
            "--head",
            "0,3",
            "--level",
            2,
            "--db",
            db,
        ).status
        == 0
    )
    found = pd.read_json("a.jsonl", lines=True, precise_float=True)
    pd.testing.assert_frame_equal(found.astype({"role": expected.role.dtype}), expected)
    assert set(run.to_pandas("layer_flows", level=1).layer) == {1}


def test_a_csv_is_safe_for_a_spreadsheet_unless_raw(run):
    for raw, encoding, formula in [(False, "utf-8-sig", "'=1+1"), (True, "utf-8", "=1+1")]:
        run.export("a.csv", "sentences", raw=raw)
        rows = list(csv.DictReader(Path("a.csv").read_text(encoding).splitlines()))
        assert [(row["run"], row["external_id"], row["text"]) for row in rows[6::2]] == [
            ("mine", "006", formula),
            ("mine", "008", "Café"),
        ]


@pytest.mark.slow
def test_a_colleague_can_use_the_sqlite_file_with_every_view_and_command(cli, run, db, tiny):
    attnflow.run(TEXTS, db, model=tiny, name="private")
    Path("out").mkdir()
    assert cli("export", "mine", "-o", "out/copy.db", "--db", db).status == 0
    assert [path.name for path in Path("out").iterdir()] == ["copy.db"]
    (copy,) = attnflow.list_runs("out/copy.db")
    assert_same_rows(copy, run, views.NAMES[1:])
    assert copy.status().limited_by.stage == run.status().limited_by.stage
    # A remedy for the database depends on its kind.
    assert replace(copy.status(), limited_by=None) == replace(run.status(), limited_by=None)
    for command in (
        ["report", "mine", "-o", "a.html"],
        ["show", "--run", "mine", "--sentence", 1],
        ["export", "mine", "-o", "b.db"],
        ["delete", "mine"],
    ):
        assert cli(*command, "--db", "out/copy.db").status == 0


def test_an_unfinished_run_goes_on_in_its_copy(db, tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flows, "attend", Mock(side_effect=KeyboardInterrupt))
        attnflow.run(TEXTS, db, model=tiny, name="half")
    attnflow.load("half", db).export("copy.db")
    assert attnflow.run(TEXTS, "copy.db", model=tiny, name="half").status().done == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o a.xlsx", "must end in"),
        ("-o nowhere/a.csv", "folder that exists"),
        ("-o attnflow.db", "already exists"),
        ("-o a.db --head 0", "whole run"),
        ("-o a.csv --view heads", "no view"),
        ("-o a.csv --view token_scores", "a run with --scores"),
        ("-o a.csv --head 4", "no head 4"),
        ("-o a.csv --head x", "--head"),
        ("-o a.csv --level 0", "no level to filter"),
        ("-o a.csv --view token_flows --level 4", "no level 4"),
    ],
)
def test_a_bad_export_writes_nothing(cli, tiny, arguments, message):
    attnflow.run(TEXTS[:1], model=tiny, name="mine")
    status, _, err = cli("export", "mine", *arguments.split())
    assert (status, message in err, [path.name for path in Path().iterdir()]) == (
        2,
        True,
        ["attnflow.db"],
    ), err
