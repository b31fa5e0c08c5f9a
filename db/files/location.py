"""Which folder a database keeps its files in.

A SQLite file stores the folder's relative path, so that the two can be moved together.
`--files` or `ATTNFLOW_FILES` names the folder wherever it has another path.
"""

import os
from pathlib import Path

from sqlalchemy import Connection, exists, select, update

from attnflow.db.backends.sqlite import Sqlite
from attnflow.db.database import Database
from attnflow.db.files.folder import Folder
from attnflow.db.schema import views
from attnflow.db.schema.tables import cluster, runs
from attnflow.errors import DatabaseError, FilesError

VARIABLE = "ATTNFLOW_FILES"


def folder_of(database: Database) -> Folder | None:
    """None if the database holds its results itself. It need not be where it should."""
    if database.files is not None:
        return Folder(database.files, database.uuid)
    with database.read() as connection:
        remembered = connection.scalar(select(cluster.c.files))
    if remembered is None:
        return None
    usual = Folder(Path(os.path.normpath(_base(database) / remembered)), database.uuid)
    elsewhere = given_or_from_environment(None)
    given = Folder(elsewhere, database.uuid) if elsewhere else usual
    for folder in (given, usual):
        if folder.is_there():
            database.files = folder.path
            return folder
    return given


def files_of(database: Database) -> Folder:
    """The folder of a database that is known to have one."""
    folder = folder_of(database)
    assert folder
    return folder


def absolute(given: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(given):
        raise FilesError("--files is a folder on this machine, or a mounted one; not a URL.")
    return Path(os.path.expanduser(given)).resolve()  # noqa: PTH111 (Path's own raises on an unknown ~user)


def has_files(connection: Connection) -> bool:
    return connection.scalar(select(cluster.c.files)) is not None


def given_or_from_environment(given: str | None) -> Path | None:
    chosen = given or os.environ.get(VARIABLE)
    return absolute(chosen) if chosen else None


def check_choice(database: Database, path: Path | None) -> None:
    """Raise any error that `choose`, or storing results, would raise. It changes nothing."""
    if database.format() is None:
        if path:
            Folder(path, "").check_unused()
        return
    uuid = database.open().uuid
    if path:
        with database.read() as connection:
            _check(database, connection, Folder(path, uuid))
    if folder := folder_of(database):
        check_owner(database, Folder(path or folder.path, uuid))


def check_owner(database: Database, folder: Folder) -> None:
    """Refuse to change a folder through a copy of its SQLite file, such as a backup beside it."""
    folder.require()
    if (owner := folder.owner()) in (None, _path(database)):
        return
    try:
        with Database(owner) as original:
            is_copy = original.open().uuid == database.uuid
    except DatabaseError:  # It was renamed.
        return
    if is_copy:
        raise FilesError(
            f"{database.label} is a copy of {owner}, and {folder.path} holds the files of both. "
            "Use the original, or copy it and the folder together to another place."
        )


def choose(
    database: Database, connection: Connection, folder: Folder, home: Path | None = None
) -> None:
    """Have a database that has no runs keep its results in this folder, or tell one that has files
    where they are now. The caller holds the naming lock. `home` is the path that a SQLite file
    will have, if it is still to be moved.
    """
    _check(database, connection, folder)
    home = home or _path(database)
    folder.create(home)
    if not has_files(connection):
        way = os.path.relpath(folder.path, home.parent) if home else str(folder.path)
        connection.execute(update(cluster).values(files=way))
        for view in views.OF_RESULTS:  # Another client would find them empty, and believe that.
            connection.exec_driver_sql(f"DROP VIEW {view}")
    database.files = folder.path


def _check(database: Database, connection: Connection, folder: Folder) -> None:
    if (remembered := connection.scalar(select(cluster.c.files))) is not None:
        if folder.is_there():
            return
        raise FilesError(
            f"{database.label} keeps its files in {os.path.normpath(_base(database) / remembered)}"
            f", and {folder.path} is not that folder. Leave out --files and {VARIABLE}, or choose "
            "another --db."
        )
    if connection.scalar(select(exists().select_from(runs))):
        raise FilesError(
            f"{database.label} holds its results itself, and --files or {VARIABLE} is for a new "
            "database. Choose another --db; `attnflow export RUN -o new.db --files DIR` moves a "
            "run to one."
        )
    if not folder.is_there():  # Or an earlier try has marked it, and was then interrupted.
        folder.check_unused()


def _path(database: Database) -> Path | None:
    return database.backend.path if isinstance(database.backend, Sqlite) else None


def _base(database: Database) -> Path:
    """What the remembered path starts from."""
    return (_path(database) or Path("/")).parent
