"""Moving SQLite's write-ahead log into the database file, on a thread of its own.

SQLite does this within a commit, where it takes a third of a busy writer's time and all of its
waiting for the disk.
"""

import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from attnflow.db.backends.sqlite import Sqlite

# In an older SQLite, a checkpoint that starts while another connection resets the log can lose
# commits (the "WAL-reset bug"). A thread of checkpoints would invite that, so there is none.
_SAFE_FROM = (3, 51, 3)
# SQLite starts its log afresh only if a checkpoint has caught up with it. Once the log has this
# many pages, the writer therefore stops and finishes one.
_LONG_LOG_PAGES = 8192
_MOST_COMMITS = 8  # during one checkpoint. Then the writer waits for it, as a slow disk needs.


class Checkpoints:
    """For the thread that writes. It does nothing on PostgreSQL, or on an older SQLite."""

    def __init__(self, backend: object) -> None:
        is_safe = sqlite3.sqlite_version_info >= _SAFE_FROM
        self._backend = backend if is_safe and isinstance(backend, Sqlite) else None
        self._pool = ThreadPoolExecutor(1, "attnflow-checkpoints")
        self._last: Future[int] | None = None
        self._n_commits = 0

    def after_commit(self) -> None:
        if not self._backend:
            return
        self._backend.pages_per_checkpoint = 4 * _LONG_LOG_PAGES
        self._n_commits += 1
        if self._last and not self._last.done() and self._n_commits < _MOST_COMMITS:
            return
        if self._last and self._last.result() >= _LONG_LOG_PAGES:
            self._last = None
            _checkpoint(self._backend)
        else:
            self._last = self._pool.submit(_checkpoint, self._backend)
        self._n_commits = 0

    def close(self) -> None:
        self._pool.shutdown()
        if self._backend:
            self._backend.pages_per_checkpoint = Sqlite.pages_per_checkpoint


def _checkpoint(backend: Sqlite) -> int:
    """Returns the log's length in pages. A failure loses nothing: the log keeps every commit."""
    with suppress(sqlite3.Error, DBAPIError), backend.engine.connect() as connection:
        driver = connection.connection.driver_connection
        assert driver
        return int(driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1])
    return 0
