"""Looking for missing or damaged files ahead of a query."""

from pathlib import Path

from sqlalchemy import Table, select

from attnflow.db.database import Database
from attnflow.db.files.folder import Written, despite_filing
from attnflow.db.files.location import files_of
from attnflow.db.schema.tables import OF_FINISHED_BATCH, files, parts
from attnflow.errors import FilesError


def check_files_of(database: Database, run_id: int, *, thoroughly: bool) -> None:
    """Raise an error unless a run's Parquet files are whole."""
    listed = select(*files.c[*Written._fields]).filter_by(run_id=run_id)
    with database.read() as connection:
        rows = connection.execute(listed).all()
    for row in rows:
        files_of(database).checked(Written(*row), thoroughly=thoroughly)


def check_all_files(database: Database) -> tuple[Path, int, int]:
    """Compare each file with its checksum. Returns their folder, number and size."""

    def check(table: Table) -> list[Written]:
        with database.read() as connection:
            listed = [
                Written(*row) for row in connection.execute(select(*table.c[*Written._fields]))
            ]
        for file in listed:
            folder.checked(file, thoroughly=True)
        return listed

    (folder := files_of(database)).require()
    found = [*despite_filing(lambda: check(parts)), *check(files)]
    return folder.path, len(found), sum(file.n_bytes for file in found)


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
