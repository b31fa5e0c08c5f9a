"""From `--db` to a backend."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from attnflow.db.backends.sqlite import Sqlite
from attnflow.errors import DatabaseError
from attnflow.helpers.urls import has_stray_password, redact

if TYPE_CHECKING:
    from attnflow.db.backends.postgres import Postgres

Address: TypeAlias = str | os.PathLike[str] | None
DEFAULT_DB = "attnflow.db"


def find_backend(db: Address) -> "Sqlite | Postgres":
    """`db` is a path or a URL; None is `ATTNFLOW_DB`, or else the default file."""
    if not isinstance(db, str | os.PathLike | None):
        raise DatabaseError(f"--db is a path or a URL; not a {type(db).__name__}.")
    address = os.environ.get("ATTNFLOW_DB") or DEFAULT_DB if db is None else os.fspath(db)
    if "://" not in address:
        return _file(address)
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None
    if url is None or (url.get_backend_name() != "sqlite" and has_stray_password(address)):
        raise DatabaseError(
            "--db is not a valid URL. Write postgresql://user:password@host:5432/database, and "
            "percent-encode any of @ / ? # in the password."
        )
    if url.get_backend_name() == "sqlite":
        return _file(url.database or "")
    if url.get_backend_name() in ("postgresql", "postgres"):
        from attnflow.db.backends.postgres import Postgres

        return Postgres(url, redact(address))
    raise DatabaseError(
        f"attnflow stores in SQLite or PostgreSQL, not {url.get_backend_name()}; change --db."
    )


def _file(path: str) -> Sqlite:
    if path in ("", ":memory:"):
        raise DatabaseError("A database in memory would lose the run; give --db a file.")
    if "password=" in path or ":" in path.rpartition("@")[0]:
        raise DatabaseError(
            "--db looks like a server's address; write it as postgresql://user@host/database."
        )
    return Sqlite(Path(os.path.expanduser(path)))  # noqa: PTH111 (Path's own raises on an unknown ~user)
