import csv
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import attnflow
from support.corpora import write_corpus
from support.models import TEXTS
from support.results import select


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "pets.txt", TEXTS)


def test_run_names_its_run_counts_truncations_and_suggests_a_query_that_works(cli, corpus, tiny):
    status, out, err = cli("run", corpus, "--model", tiny, "--max-tokens", 9, "--db", "my flows.db")
    assert (status, out[:5]) == (0, "pets-")
    assert "6 of 6 sentences" in err and "1 sentence truncated" in err
    answer = cli(*shlex.split(err.splitlines()[-1])[1:], "--format", "json")
    assert [row["head"] for row in json.loads(answer.out)] == [0, 1, 2, 3]


def test_failed_sentences_give_status_3_and_their_place(cli, tmp_path, tiny):
    corpus = write_corpus(tmp_path / "masks.txt", ["The [MASK] sat.", "", "No mask."])
    status, out, err = cli("run", corpus, "--model", tiny, "--target", "mask")
    assert status == 3
    assert f"Sentence 1 ({corpus}, line 3) failed: it has no [MASK]" in err
    report = json.loads(cli("status", out.strip(), "--json").out)
    assert (report["state"], report["done"], report["failed"]) == ("done", 1, 1)
    assert json.loads(cli("status", "--json").out) == [report]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing.txt", "missing.txt: No such file"),
        ("run empty.txt", "empty"),
        ("run pets.txt --model no-such-owner/no-such-model", "Cannot find the model"),
        ("run pets.txt --model ./nowhere", "no model in"),
        ("run pets.txt --model {tiny} --heads 4", "no head 4"),
        ("run pets.txt --model {tiny} --db nowhere/flows.db", "no folder"),
        ("run pets.txt --model {tiny} --db /proc/flows.db", "/proc"),
        ("run pets.txt --model {tiny} --db pets.txt", "not a database"),
        ("run pets.txt --model {tiny} --db .", "not a database"),
        ("run pets.txt --store heads --top-edges 3", "--top-edges"),
        ("run pets.txt --top-edges 0", "whole number from 1"),
        ("run pets.txt --name ''", "--name"),
        ("run pets.txt --encoding klingon", "--encoding"),
        ("run pets.txt --residual lots", "not a valid float"),
        ("run", "Missing argument"),
        ("show '' --model {tiny}", "no text"),
        ("show Hi --model {tiny} --head 9", "no head 9"),
        ("status", "no attnflow database"),
        ("sql 'SELECT 1'", "no attnflow database"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_stores_nothing(
    cli, corpus, tiny, arguments, message
):
    Path("empty.txt").touch()
    status, out, err = cli(*shlex.split(arguments.format(tiny=tiny)))
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert message in err
    assert sorted(path.name for path in Path().iterdir()) == ["empty.txt", "pets.txt"]


def test_an_unknown_run_lists_the_known_ones(cli, tiny):
    attnflow.run(TEXTS, model=tiny, name="mine")
    assert cli("status", "yours") == (
        2,
        "",
        "Error: There is no run 'yours'; the latest are mine.\n",
    )


def test_show_prints_attention_beside_flow(cli, tiny):
    analysis = attnflow.analyze("Dogs bark!", tiny)
    out = cli("show", "Dogs bark!", "--model", tiny, "--head", 2).out
    (row,) = [line.split() for line in out.splitlines() if "bark" in line]
    shares = (
        analysis.token_attention[2, 0, 2] / 5,
        analysis.token_flows[2, 0, 2] / analysis.max_flow[2],
    )
    assert row[1:3] == [f"{100 * share:.1f}" for share in shares]
    assert f"{analysis.max_flow[2]:.5f}" in out
    printed = json.loads(cli("show", "Dogs bark!", "--model", tiny, "--head", 2, "--json").out)
    assert printed["heads"] == analysis.to_dict()["heads"][2:3]


def test_text_stays_text_in_a_terminal_and_a_spreadsheet(cli, db, tiny):
    texts = ["\x1b[31m[bold]red", "=1+1", 'a, "b"\nc', "-"]
    attnflow.run(texts, db, model=tiny, name="it's 100%")
    query = "SELECT text, -1 AS n FROM sentences WHERE run LIKE '%s 1%' ORDER BY sentence"

    def column(*flags):
        return [
            row[0]
            for row in csv.reader(
                io.StringIO(cli("sql", query, "--db", db, "--format", "csv", *flags).out)
            )
        ][1:]

    table = cli("sql", query, "--db", db).out
    assert "\\x1b[31m[bold]red" in table and "\x1b" not in table
    assert column() == [texts[0], "'=1+1", *texts[2:]]
    assert column("--raw") == texts
    assert json.loads(cli("sql", query, "--db", db, "--format", "json").out) == [
        {"text": text, "n": -1} for text in texts
    ]
    assert len(attnflow.load("it's 100%", db).to_pandas("sentences")) == 4


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM attnflow_heads",
        "DROP VIEW head_flows",
        "SELECT 1; DELETE FROM attnflow_heads",
        "SELECT 1; COMMIT; DELETE FROM attnflow_heads",
        "EXPLAIN SELECT 1; COMMIT; DELETE FROM attnflow_heads",
        "EXPLAIN ANALYZE DELETE FROM attnflow_heads",
        "WITH gone AS (DELETE FROM attnflow_heads RETURNING 1) SELECT * FROM gone",
        "WITH one AS (SELECT 1) DELETE FROM attnflow_heads",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "PRAGMA journal_mode = off",
        "SELECT * FROM nothing",
        "",
    ],
)
def test_sql_cannot_write(cli, db, tiny, statement):
    attnflow.run(TEXTS[:1], db, model=tiny)
    status, _, err = cli("sql", statement, "--db", db)
    assert (status, err.count("\n")) == (2, 1), err
    assert select(db, "SELECT count(*) FROM head_flows") == [(4,)]
    assert not Path("other.db").exists()


def test_sql_streams_and_stops_quietly_when_its_reader_does(db, tiny):
    attnflow.run(TEXTS[:1], db, model=tiny)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    command = [sys.executable, "-m", "attnflow", "sql", endless, "--db", db, "--format", "csv"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["i\n", "1\n", "2\n"]
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["status"], ["sql", "SELECT * FROM token_flows"]]
)
def test_light_commands_import_nothing_heavy(tiny, arguments):
    attnflow.run(TEXTS[:1], model=tiny)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attnflow", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "numba", "alembic", "celery", "matplotlib"}


def test_help_has_every_command_and_flag_once_and_few_on_top(cli):
    from attnflow.cli import cli as group

    listed = re.findall(r"^  (\w+)  ", cli("--help").out, re.MULTILINE)
    assert listed[:4] == ["show", "run", "explore", "sql"] and sorted(listed) == sorted(
        group.commands
    )
    text = cli("run", "--help").out
    top = text.split("Options:")[1].split("\n\n")[0]
    flags = re.findall(r"^  --([\w-]+)", top, re.MULTILINE)
    assert sorted({*flags} - {"help"}) == ["db", "dry-run", "model", "name", "preset"]
    options = [option.opts[0] for option in group.commands["run"].params[1:]]
    assert [flag for flag in options if text.count(f"\n  {flag} ") != 1] == []
