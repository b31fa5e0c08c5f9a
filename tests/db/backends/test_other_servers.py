"""Databases as other people's machines have them."""

import sqlite3
from pathlib import Path

import pytest

import attnflow
from attnflow.db.database import Database
from support.cluster import Cluster
from support.corpora import sentences
from support.releases import restore
from support.results import EVERYTHING, assert_same_rows, execute
from support.servers import PASSWORD


def test_everything_works_through_pgbouncer(postgres, tiny, tmp_path):
    corpus, options = sentences(60, longest=8), {"batch_tokens": 30, **EVERYTHING}
    reference = attnflow.run(corpus, "reference.db", model=tiny, **options)
    with postgres.pooled(postgres.new_database()) as db, Cluster(tmp_path, db) as cluster:
        assert_same_rows(attnflow.run(corpus, db, model=tiny, **options), reference)
        cluster.warm_up(tiny).assert_finishes(cluster.submit(corpus, tiny, **options), reference)


def test_a_role_that_may_only_select_reads_an_older_database(cli, postgres):
    restore("format-1", db := postgres.new_database())
    name = db.rpartition("/")[2]
    execute(
        db,
        f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}';"
        f"REVOKE TEMP ON DATABASE {name} FROM PUBLIC;"
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name};"
        f"ALTER ROLE {name} SET default_transaction_read_only = on",
    )
    reader = ("--db", db.replace("//tester:", f"//{name}:"))
    for command in ("status", "export reviews-submitted -o a.db", "report reviews -o a.html"):
        assert cli(*command.split(), *reader).status == 0
    statement = "WITH r AS (SELECT run, caveat FROM runs) SELECT * FROM r ORDER BY 1 LIMIT 1; -- a"
    assert cli("sql", statement, "--format", "csv", *reader).out == "run,caveat\r\ndecoder,\r\n"


def test_no_statement_needs_more_than_sqlite_3_34():
    sources = (path.read_text() for path in (Path(attnflow.__file__).parent / "db").rglob("*.py"))
    uses = [line for source in sources for line in source.splitlines() if ".returning(" in line]
    # `test_claims.py` shows that SQLite never gets this one.
    assert [line.split()[0] for line in uses] == ["_CLAIM_AND_READ"]


def test_an_older_sqlite_is_refused_by_name(cli, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    assert "needs 3.34 or later" in cli("status").err


@pytest.mark.parametrize("way", ["read", "write"])
def test_ctrl_c_in_the_middle_of_a_statement_logs_no_traceback(postgres, caplog, way):
    with Database(postgres.new_database()) as database:
        with pytest.raises(KeyboardInterrupt), getattr(database, way)() as connection:
            connection.connection.driver_connection.pgconn.send_query(b"SELECT pg_sleep(1)")
            raise KeyboardInterrupt
        assert not caplog.records and database.format() is None
