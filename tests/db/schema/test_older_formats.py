"""An older database is read in place, and upgraded safely by its first writer."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psycopg
import pytest
from sqlalchemy import Column, Integer, MetaData, Table

import attnflow
from attnflow.db.database import Database
from attnflow.db.queue import presence
from attnflow.db.schema import formats, tables, views
from support.releases import MODELS, VIEWS, assert_shows, restore
from support.results import assert_same_rows, execute, select


@pytest.fixture
def released_rows(db):
    return restore("format-1", db)


def format_of(db):
    with Database(db) as database:
        return database.format()


def upgrade(db):
    with Database(db) as database:
        database.create()


def test_reading_leaves_it_as_it_is(cli, db, released_rows):
    for command in (
        ["status"],
        ["sql", "SELECT * FROM word_flows"],
        ["report", "reviews", "-o", "a.html"],
        ["export", "reviews", "-o", "a.parquet", "--view", "token_scores"],
        ["export", "reviews-interrupted", "-o", "a.db"],
        ["show", "--run", "treebank", "--sentence", 0],
    ):
        assert cli(*command, "--db", db).status == 0
    copy, original = (attnflow.load("reviews-interrupted", each) for each in ("a.db", db))
    assert_same_rows(copy, original, VIEWS["format-1"][1:])
    assert (format_of(db), format_of("a.db")) == ("0001", formats.REVISIONS[-1])


@pytest.mark.parametrize("folder_mode", [0o555, 0o755])
@pytest.mark.slow
def test_a_file_that_cannot_be_written_is_read(tmp_path, folder_mode):
    (folder := tmp_path / "theirs").mkdir()
    restore("format-1", str(path := folder / "flows.db"))
    before = path.read_bytes()
    path.chmod(0o444), folder.chmod(folder_mode)
    script = """if True:
        import attnflow, os, sys
        assert not os.access(sys.argv[1], os.W_OK)
        run = attnflow.load("reviews-interrupted", sys.argv[1])
        run.export("a.db"), run.export("a.csv"), run.report("a.html")
        print(run.status().done, len(run.to_pandas("token_scores")) > 0)
        run.retry()
    """
    powerless = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    command = [*powerless, sys.executable, "-c", script, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, "is read-only" in done.stderr) == ("4 True\n", True), done.stderr
    assert path.read_bytes() == before


def test_what_a_later_format_adds_reads_as_empty(db, released_rows, monkeypatch):
    later = MetaData()
    for table in tables.metadata.tables.values():
        table.to_metadata(later)
    later.tables["attnflow_sentences"].append_column(Column("stars", Integer))
    Table("attnflow_answers", later, Column("step", Integer))
    monkeypatch.setattr(tables, "metadata", later)
    monkeypatch.setattr(tables, "sentences", later.tables["attnflow_sentences"])
    released = views.view

    def later_view(name, dialect="sqlite"):
        if name == "answers":
            return views.View("step", "step", "attnflow_answers")
        view = released(name, dialect)
        return replace(view, select=f"{view.select}, s.stars") if name == "sentences" else view

    monkeypatch.setattr(views, "view", later_view)
    monkeypatch.setattr(views, "NAMES", (*views.NAMES, "answers"))
    rows = attnflow.load("reviews", db).to_pandas("sentences")
    assert (list(rows)[-1], len(rows), rows.stars.count()) == ("stars", 7, 0)
    with Database(db) as database, database.open().query("SELECT step FROM answers") as cursor:
        assert cursor.fetchall() == []


def test_a_refused_command_does_not_upgrade_it(cli, db, released_rows):
    Path("a.txt").write_text("Hi")
    command = ("run", "a.txt", "--db", db, "--model", MODELS / "bert", "--name")
    assert (cli(*command, "reviews").status, format_of(db)) == (2, "0001")
    assert "Upgraded" in cli(*command, "another").err


def test_it_is_not_upgraded_under_a_working_release(db, released_rows):
    with Database(db) as database, database.write() as connection:
        presence.announce(connection, "old worker", "cpu", 1)
    with pytest.raises(attnflow.DatabaseError, match="older attnflow is working on it"):
        upgrade(db)
    assert format_of(db) == "0001"
    assert_shows(db, released_rows)


def test_an_upgrade_that_is_killed_loses_nothing(db, released_rows):
    script = """if True:
        import os, sys
        from attnflow.db.database import Database
        from attnflow.db.schema import views
        create = views.create_views
        views.create_views = lambda connection: (create(connection), os.kill(os.getpid(), 9))
        Database(sys.argv[1]).create()
    """
    assert subprocess.run([sys.executable, "-c", script, db]).returncode == -signal.SIGKILL
    assert format_of(db) == "0001"
    assert_shows(db, released_rows)
    upgrade(db)
    assert format_of(db) == formats.REVISIONS[-1]


def test_an_upgrade_rewrites_no_stored_flow(db, released_rows):
    if "://" in db:  # A row that is rewritten gets a new place or transaction.
        places = " UNION ALL ".join(
            f"SELECT pg_relation_filenode(tableoid), ctid::text, xmin::text FROM {table.name}"
            for table in (tables.sentences, tables.tokens, tables.words, *tables.RESULTS[:3])
        )
        before = select(db, places)
        upgrade(db)
        assert select(db, places) == before
    else:
        # A table or index takes a page, and the schema's own text takes some.
        trees = "SELECT sum(rootpage > 0) + sum(length(sql)) / 16384 FROM main.sqlite_master"
        before, [(old,)] = np.fromfile(db, "V16384"), select(db, trees)
        upgrade(db)
        after, [(new,)] = np.fromfile(db, "V16384"), select(db, trees)
        assert len(after) <= len(before) + 2 + new - old
        assert (after[: len(before)] != before).sum() <= 5


def test_a_users_own_views_and_grants_outlive_an_upgrade(postgres):
    restore("format-1", db := postgres.new_database())
    execute(db, "CREATE VIEW mine AS SELECT * FROM token_flows; GRANT SELECT ON runs TO PUBLIC")
    upgrade(db)
    with psycopg.connect(db) as connection:
        rights = "SELECT has_table_privilege('public', 'runs', 'SELECT'), count(*) > 0 FROM mine"
        assert connection.execute(rights).fetchall() == [(True, True)]
