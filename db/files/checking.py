"""Looking for missing or damaged files ahead of a query."""

from pathlib import Path
from typing import Any

from sqlalchemy import Select, select

from attnflow.db.database import Database
from attnflow.db.files.folder import Written, despite_filing
from attnflow.db.files.location import files_of
from attnflow.db.schema.tables import OF_FINISHED_BATCH, files, parts
from attnflow.errors import FilesError


def check_files_of(database: Database, run_id: int, *, thoroughly: bool) -> None:
    """Raise an error unless a run's Parquet files are whole."""
    _check(database, select(*files.c[*Written._fields]).filter_by(run_id=run_id), thoroughly)


def check_all_files(database: Database) -> tuple[Path, int, int]:
    """Compare each file with its checksum. Returns their folder, number and size."""
    (folder := files_of(database)).require()
    listings = (select(*table.c[*Written._fields]) for table in (parts, files))
    found = [file for listing in listings for file in _check(database, listing, True)]
    return folder.path, len(found), sum(file.n_bytes for file in found)


def _check(
    database: Database, listing: Select[*tuple[Any, ...]], thoroughly: bool
) -> list[Written]:
    def attempt() -> list[Written]:
        with database.read() as connection:
            listed = [Written(*row) for row in connection.execute(listing)]
        for file in listed:
            files_of(database).checked(file, thoroughly=thoroughly)
        return listed

    return despite_filing(attempt)


def batches_with_lost_parts(database: Database, run_id: int) -> set[int]:
    """Of those that are finished. One that has just been filed may be among them."""
    listed = select(parts.c.batch_id, *parts.c[*Written._fields]).filter_by(run_id=run_id)
    with database.read() as connection:
        rows = connection.execute(listed.where(OF_FINISHED_BATCH)).all()
    lost, folder = set(), files_of(database)
    for batch, *file in rows:
        try:
            folder.checked(Written(*file), thoroughly=True)
        except FilesError:
            lost.add(batch)
    if lost:
        folder.require()
    return lost
