"""Recognizing a database's format, and upgrading it."""

from importlib import import_module
from pathlib import Path
from threading import Lock

from sqlalchemy import Connection, exists, inspect, select, text

from attnflow.core import timers
from attnflow.db.columns import Now
from attnflow.db.schema import tables, views
from attnflow.errors import DatabaseError

# Oldest first. They are listed here so that reading a database needs no Alembic.
REVISIONS = ("0001", "0002", "0003", "0004")
VERSION_TABLE = "attnflow_version"

# Alembic keeps its connection in a global, so two threads would migrate each other's database.
_ALEMBIC_LOCK = Lock()


def identify(connection: Connection, label: str) -> str | None:
    """The schema's revision, or None if attnflow's tables can still be created here."""
    inspector = inspect(connection)
    names = {*inspector.get_table_names(), *inspector.get_view_names()}
    if VERSION_TABLE not in names and connection.dialect.name == "postgresql":
        # Another process may have committed our schema between those two looks.
        names |= {*inspect(connection).get_table_names()}
    if VERSION_TABLE in names:
        revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if revision not in REVISIONS:
            raise DatabaseError(
                f"{label} was written by a newer attnflow (format {revision}) and was left "
                "untouched; upgrade attnflow."
            )
        return str(revision)
    # A PostgreSQL database may hold other tables too. A SQLite file must be attnflow's alone.
    if connection.dialect.name == "postgresql":
        names &= {*views.NAMES, *tables.metadata.tables}
    if names:
        raise DatabaseError(
            f"{label} is not an attnflow database (it holds {min(names)!r}) and was left "
            "untouched; choose another --db."
        )
    return None


def load_migrations() -> None:
    """Import Alembic, which is slow, before any lock is taken."""
    import_module("alembic.command")


def upgrade(connection: Connection, label: str) -> None:
    """Migrate inside the caller's transaction, which holds the migration lock."""
    from alembic import command
    from alembic.config import Config

    revision = identify(connection, label)
    if revision == REVISIONS[-1]:
        return
    if revision is not None:
        _refuse_while_in_use(connection, label)
    elif connection.dialect.name == "postgresql":
        _require_unicode(connection, label)
    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).parents[1] / "migrations")
    config.set_main_option("script_location", location.replace("%", "%%"))
    with _ALEMBIC_LOCK:
        command.upgrade(config, REVISIONS[-1])
    views.create_views(connection)


def _refuse_while_in_use(connection: Connection, label: str) -> None:
    leased = exists().where(tables.jobs.c.lease_until > Now())
    alive = exists().where(tables.workers.c.seen_at > Now() - timers.DEFAULT_LEASE)
    if connection.scalar(select(leased | alive)):
        raise DatabaseError(
            f"{label} needs an upgrade, but an older attnflow is working on it; stop that, wait "
            f"{timers.DEFAULT_LEASE:.0f} seconds and try again."
        )


def _require_unicode(connection: Connection, label: str) -> None:
    encoding = connection.scalar(text("SHOW server_encoding"))
    if encoding != "UTF8":
        raise DatabaseError(
            f"{label} stores text as {encoding}; make one with `createdb -E UTF8 -T template0`."
        )
