import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

import attnflow
from attnflow.db.database import Database
from attnflow.db.schema import formats, tables
from support.results import execute, select
from support.servers import PASSWORD, free_port


def create(db):
    with Database(db) as database:
        return database.create().uuid


def test_the_migrations_make_the_tables_with_their_columns_in_order(db):
    with Database(db) as database, database.create().read() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": formats.VERSION_TABLE, "compare_type": False}
        )
        differences = [(how, what.name) for how, what in compare_metadata(context, tables.metadata)]
        # Alembic does not see that this index is for SQLite alone.
        assert differences == ([("add_index", "attnflow_heads_summary")] if "://" in db else [])
        for name, table in tables.metadata.tables.items():
            assert [
                column["name"] for column in inspect(connection).get_columns(name)
            ] == table.c.keys()
    scripts = ScriptDirectory(str(Path(formats.__file__).parents[1] / "migrations"))
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == formats.REVISIONS


@pytest.mark.slow
def test_five_processes_can_create_a_database_together(db):
    script = """if True:
        import sys, alembic.command
        from attnflow.db.database import Database
        print(flush=True)
        input()
        print(Database(sys.argv[1]).create().uuid)
    """
    starters = [
        subprocess.Popen(
            [sys.executable, "-c", script, db], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for _ in range(5)
    ]
    for starter in starters:
        starter.stdout.readline()
    for starter in starters:
        starter.stdin.write(b"\n")
        starter.stdin.flush()
    assert {starter.communicate()[0].decode().strip() for starter in starters} == {create(db)}


def test_a_newer_database_is_refused(db):
    create(db)
    execute(db, "UPDATE attnflow_version SET version_num = '9999'")
    before = None if "://" in db else Path(db).read_bytes()
    for use in (lambda: create(db), lambda: attnflow.load("any", db)):
        with pytest.raises(attnflow.DatabaseError, match="newer attnflow"):
            use()
    assert before is None or Path(db).read_bytes() == before


def _foreign(path, journal):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE thesis (x)")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: _foreign(path, "delete"),
        lambda path: _foreign(path, "wal"),
        lambda path: path.write_text("my notes\n" * 200),
        lambda path: path.write_text("hi"),
        lambda path: path.write_text("x"),
    ],
)
def test_a_file_that_is_not_ours_is_left_untouched(tmp_path, make):
    path = tmp_path / "theirs.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(attnflow.DatabaseError, match=r"not an? (attnflow )?database"):
        create(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_server_database_may_hold_other_tables_but_not_our_names(postgres):
    shared, clashing = postgres.new_database(), postgres.new_database()
    execute(shared, "CREATE TABLE labels (x int)")
    execute(clashing, "CREATE TABLE sentences (x int)")
    assert create(shared)
    with pytest.raises(attnflow.DatabaseError, match="holds 'sentences'"):
        create(clashing)


def test_readers_create_nothing(tmp_path):
    with pytest.raises(attnflow.DatabaseError, match="no attnflow database"):
        attnflow.load("any")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file_system", "journal"),
    [("ext4", "wal"), ("nfs4", "delete"), ("lustre", "delete"), ("fuse.sshfs", "delete")],
)
def test_the_journal_suits_the_file_system(tmp_path, monkeypatch, file_system, journal):
    create("moved.db")
    mounts = [
        ("/", "ext4"),
        (str(tmp_path), "autofs"),
        (str(tmp_path), file_system),
        (f"{tmp_path}/moved", "nfs"),
    ]
    partitions = [
        SimpleNamespace(mountpoint=point, fstype=kind, opts="rw") for point, kind in mounts
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    for path in ("moved.db", "new.db"):
        create(path)
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA journal_mode").fetchone() == (journal,)


def test_a_read_only_folder_can_be_read_and_refuses_writing(tmp_path, monkeypatch):
    create("flows.db")
    monkeypatch.setattr(
        os, "access", lambda path, mode: mode != os.W_OK
    )  # Root may write anywhere.
    assert select("flows.db", "SELECT count(*) FROM runs") == [(0,)]
    with pytest.raises(attnflow.DatabaseError, match="is read-only"):
        create("flows.db")


@pytest.mark.parametrize("name", ["a b?c#d%20.db", "sqlite:///relative.db", "résumé's.db"])
def test_odd_paths_name_the_file_that_they_spell(tmp_path, name):
    create(name)
    assert [path.name for path in tmp_path.iterdir()] == [name.removeprefix("sqlite:///")]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:{password}@127.0.0.1:{port}/flows",
        "postgresql://me@127.0.0.1:{port}/flows?password={password}",
        "postgresql://me:x@{password}@127.0.0.1:{port}/flows",
        "postgresql://me:{password}@127.0.0.1:port/flows",
        "postgresql:/me:{password}@127.0.0.1/flows",
        "mysql://me:{password}@127.0.0.1/flows",
        ":memory:",
    ],
)
def test_a_bad_address_is_refused_without_its_password(address):
    with pytest.raises(attnflow.DatabaseError) as refusal:
        create(address.format(password=PASSWORD, port=free_port()))
    assert PASSWORD not in str(refusal.value)
