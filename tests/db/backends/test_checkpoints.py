import sqlite3
from pathlib import Path

import pytest

from attnflow.db.backends import checkpoints
from attnflow.db.database import Database
from support.results import select


def test_the_log_stays_short_while_a_writer_never_pauses(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LONG_LOG_PAGES", 64)
    monkeypatch.setattr(checkpoints, "_SAFE_FROM", (3,))
    with Database("flows.db") as database:
        with database.create().write() as connection:
            connection.exec_driver_sql("CREATE TABLE filler (data BLOB)")
        background = checkpoints.Checkpoints(database.backend)
        for _ in range(400):  # 100 MB
            with database.write() as connection:
                connection.exec_driver_sql("INSERT INTO filler VALUES (zeroblob(250000))")
            background.after_commit()
        background.close()
        assert Path("flows.db-wal").stat().st_size < 30e6 < Path("flows.db").stat().st_size
        with database.write() as connection:
            assert connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 1000
    assert select("flows.db", "SELECT count(*) FROM filler") == [(400,)]


@pytest.mark.parametrize(("version", "n_checkpoints"), [((3, 51, 2), 0), ((3, 51, 3), 1)])
def test_only_a_sqlite_without_the_reset_bug_gets_the_thread(monkeypatch, version, n_checkpoints):
    started = []
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    monkeypatch.setattr(checkpoints, "_checkpoint", started.append)
    background = checkpoints.Checkpoints(Database("flows.db").backend)
    background.after_commit()
    background.close()
    assert len(started) == n_checkpoints
