"""New SQLite files as copies of a migrated one. Migrating takes longer than a small run."""

import os
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from attnflow.db.database import Database


class DatabaseTemplate:
    def __init__(self, folder):
        with Database(folder / "template.db") as database:
            self._uuid = database.create().uuid.encode()
        self._content = (folder / "template.db").read_bytes()

    @contextmanager
    def in_use(self):
        """`Database.create` then finds a file that needs no migration, and does all the rest."""
        create = Database.create

        def create_from_template(database):
            if database.dialect == "sqlite":
                self._copy_to(database.backend.path)
            return create(database)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Database, "create", create_from_template)
            yield

    def _copy_to(self, path):
        """Only where there is nothing yet. Any error is left for `create` to meet and report."""
        with suppress(OSError):
            if any(Path(f"{path}{suffix}").exists() for suffix in ("", "-wal", "-journal")):
                return
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "copy.db")
                copy.write_bytes(self._content.replace(self._uuid, uuid.uuid4().hex.encode()))
                os.link(copy, path)  # All at once, since a worker may be creating it too.
