"""Users' SQL on files: it reads the views, all of them, and nothing else."""

import os
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pyarrow
import pytest

import attnflow
from attnflow.api.doctor import examine
from support.corpora import sentences
from support.files import files_in


@pytest.fixture
def run(tiny, small_files):
    return attnflow.run(sentences(6), name="r", files="flows", model=tiny, batch_tokens=30)


def test_a_query_can_neither_write_nor_read_another_file(run):
    Path("secret.csv").write_text("a\n1\n")
    own = files_in("flows/r/head_flows")[0].resolve()
    before = {path: path.read_bytes() for path in files_in("flows")}
    for statement in [
        f"COPY (SELECT * FROM head_flows LIMIT 1) TO '{own}'",
        f"EXPLAIN ANALYZE COPY (SELECT * FROM head_flows LIMIT 1) TO '{own}'",
        "SELECT 1; SELECT 2",
        "DELETE FROM head_flows",
        "ATTACH 'new.db'",
        "INSTALL httpfs",
        "SET enable_external_access = true",
    ]:
        with pytest.raises(attnflow.QueryError, match="can only read"):
            attnflow.sql(statement)
    for source in [
        "'secret.csv'",
        "read_blob('attnflow.db')",
        "read_text('flows/_attnflow')",
        "glob('*')",
    ]:
        with pytest.raises(attnflow.QueryError, match="only the views"):
            attnflow.sql(f"SELECT * FROM head_flows, {source}")
    assert {path: path.read_bytes() for path in files_in("flows")} == before
    assert not Path("new.db").exists()


def test_a_mistake_is_explained_whether_it_comes_first_or_last(run, cli):
    assert "nowhere" in cli("sql", "SELECT * FROM nowhere").err
    assert "syntax error" in cli("sql", "SELEC 1").err
    assert "empty" in cli("sql", " ").err
    late = "SELECT CASE WHEN n < 3000000 THEN n ELSE error('late') END FROM range(3000001) r(n)"
    with pytest.raises(attnflow.QueryError, match="late"):
        attnflow.sql(late)
    assert "head_flows" not in cli("sql", "EXPLAIN SELECT max(head) FROM head_flows").err


@pytest.mark.parametrize("files", [None, "flows"])
def test_sql_gives_the_same_arrow_table_from_every_store(db, files, tiny):
    attnflow.run(["Hi", "Dogs bark!"], db, name="r", files=files, model=tiny)
    found = attnflow.sql(
        """SELECT run, count(*) AS n, sum(n_tokens) AS n, max(n_tokens) / 2 AS half,
        avg(CASE WHEN head = 0 THEN 1.0 ELSE 0.0 END) AS part FROM Head_Flows
        GROUP BY run; -- all""",
        db=db,
    )
    assert isinstance(found, pyarrow.Table) and found.column_names == [
        "run",
        "n",
        "n",
        "half",
        "part",
    ]
    assert [column[0].as_py() for column in found.columns] == ["r", 8, 32, 2, 0.25]
    assert attnflow.sql("SELECT token FROM tokens WHERE position < 0", db).shape == (0, 1)


def test_ctrl_c_ends_a_long_query(run):
    threading.Timer(1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        attnflow.sql("SELECT sum(a.range * b.range) FROM range(9999999) a, range(9999999) b")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [Path.unlink, flip_a_byte, lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
def test_a_missing_or_damaged_file_is_an_error_that_names_it(run, damage):
    damage(victim := files_in("flows/r/token_flows")[-1])
    for read in (
        lambda: attnflow.sql("SELECT count(*) FROM word_flows"),
        lambda: run.to_pandas("token_flows"),
        lambda: run.export("copy.db"),
        lambda: run.export("copy.db", files="copy"),
    ):
        with pytest.raises(attnflow.FilesError, match=victim.name):
            read()
    assert not [*Path().glob("copy*")]


def test_damage_that_left_a_files_time_alone_is_found_too(run, monkeypatch):
    def finding():
        return next(each for each in examine(None, None, None, None, "cpu") if each.part == "files")

    assert finding().ok
    victim = files_in("flows/r/token_flows")[0]
    before = victim.stat()
    flip_a_byte(victim)
    os.utime(victim, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not finding().ok and victim.name in finding().detail
    with pytest.raises(attnflow.FilesError, match=victim.name):
        attnflow.sql("SELECT count(*) FROM token_flows")
    monkeypatch.setattr("attnflow.db.files.query._ALWAYS_CHECKED_BYTES", 0)
    with pytest.raises(attnflow.FilesError, match=victim.name):
        run.export("copy.db")


def test_division_by_zero_is_null(run):
    (row,) = attnflow.sql(
        "SELECT 1 / 0 AS a, 1.0 / 0 AS b, max(flow / 0) AS c FROM token_flows"
    ).to_pylist()
    assert row == dict.fromkeys("abc")


def test_another_client_is_not_shown_empty_views(run):
    with closing(sqlite3.connect("attnflow.db")) as plain:
        assert plain.execute("SELECT count(mean_max_flow) FROM sentences").fetchall() == [(6,)]
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            plain.execute("SELECT count(*) FROM token_flows")


def test_a_stray_file_shows_no_row(run):
    count = "SELECT count(*) FROM head_flows"
    first = files_in("flows/r/head_flows")[0]
    first.with_name("copy.parquet").write_bytes(first.read_bytes())
    assert attnflow.sql(count)[0].to_pylist() == [24]
