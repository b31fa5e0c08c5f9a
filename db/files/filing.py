"""Filing: turning the parts of finished batches into Parquet, and ending a run.

Any number of workers file at once. A claim only keeps two of them from doing the same work: what
decides is the transaction that deletes the parts' rows, which only one can do. Files get their
places in that transaction. If it fails they are strays, which are swept before the run is done.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow.parquet import ParquetWriter
from sqlalchemy import Connection, bindparam, delete, func, or_, select, update

from attnflow.core import timers
from attnflow.db.columns import Now
from attnflow.db.database import FILING_LOCK, SUMMING_LOCKS, Database
from attnflow.db.files import layout
from attnflow.db.files.folder import Folder, Written
from attnflow.db.files.merging import merge_small_files
from attnflow.db.files.parquet import ROW_GROUP, open_writer, place_of, record_file
from attnflow.db.files.rows import finished_rows, with_results
from attnflow.db.runs import RunSpec, has_work_left, lock_run, read_run
from attnflow.db.schema.sums import OF_WORDS
from attnflow.db.schema.tables import OF_FINISHED_BATCH, files, parts, runs, sentences
from attnflow.db.stored_sums import add_sums
from attnflow.db.tally import Tally
from attnflow.errors import FilesError

# Parts are filed when they have this size together: about 5,000 short sentences. More would make
# larger files, but a query during the run has to convert the parts that wait.
DUE_BYTES = 64 << 20
_CLAIM_SECONDS = 2 * timers.LEASE
_MARK_FILED = (
    update(sentences)
    .filter_by(run_id=bindparam("run"), sentence=bindparam("index"))
    .values(summed=True, solved_in=None)
)


class _Drafts(NamedTuple):
    """What is written, and waits for its transaction."""

    files: dict[str, Written]  # By the name of their folder.
    means: dict[int, float]  # Each sentence's mean maximum flow.
    tally: Tally


def catch_up(database: Database, folder: Folder, run: RunSpec, *, eager: bool) -> None:
    """File all that is due, and end the run if that was all.

    `eager` files all that is finished, however little, and disregards others' claims. It
    stops doing so once more sentences finish, or it would follow live workers to the run's end.
    """

    def count_done() -> int:
        return int(database.transact(read_run, run.id, write=False).done)

    done_before = count_done() if eager else None
    while claimed := claim(database, run, eager=eager):
        try:
            file_batches(database, folder, run, claimed)
        except FilesError:
            _shorten_claim(database, run, claimed)
            raise
        eager = eager and count_done() == done_before
    if _awaits_ending(database.transact(read_run, run.id, write=False)):
        merge_small_files(database, folder, run)
        _end(database, folder, run)


def claim(database: Database, run: RunSpec, *, eager: bool = False) -> list[int]:
    """The finished batches to file next. There are none until enough wait, or no more will come."""

    def attempt(connection: Connection) -> list[int]:
        database.backend.lock(connection, FILING_LOCK, wait=True)
        last = eager or not has_work_left(read_run(connection, run.id))
        sizes = select(parts.c.batch_id, func.sum(parts.c.n_bytes)).filter_by(run_id=run.id)
        sizes = sizes.where(OF_FINISHED_BATCH)
        if not eager:
            unclaimed = parts.c.claimed_at.is_(None), parts.c.claimed_at < Now() - _CLAIM_SECONDS
            sizes = sizes.where(or_(*unclaimed))
        found, total = [], 0
        for batch, size in connection.execute(
            sizes.group_by("batch_id").order_by("batch_id")
        ).all():
            if total < DUE_BYTES:
                found.append(batch)
                total += size
        if not (found and (last or total >= DUE_BYTES)):
            return []
        these = update(parts).filter_by(run_id=run.id).where(parts.c.batch_id.in_(found))
        connection.execute(these.values(claimed_at=Now()))
        return found

    return database.transact(attempt)


def _shorten_claim(database: Database, run: RunSpec, claimed: Sequence[int]) -> None:
    """Have them tried again soon. Not at once, or a damaged part would hold up all later ones."""
    these = update(parts).filter_by(run_id=run.id).where(parts.c.batch_id.in_(claimed))
    lapsing = these.values(claimed_at=Now() - (_CLAIM_SECONDS - timers.BEAT))
    database.transact(lambda connection: connection.execute(lapsing))


def file_batches(database: Database, folder: Folder, run: RunSpec, claimed: Sequence[int]) -> None:
    """Does nothing if another worker files any of them first."""
    these = (parts.c.run_id == run.id) & parts.c.batch_id.in_(claimed)

    def are_filed(connection: Connection) -> bool:
        return {*connection.scalars(select(parts.c.batch_id).where(these))} != {*claimed}

    try:
        drafts = database.with_retries(lambda: _write(database, folder, run, claimed))
    except FilesError:
        if database.transact(are_filed, write=False):
            return  # Another worker was first, and has removed the parts.
        raise

    def commit(connection: Connection) -> list[str]:
        """Returns the paths that are no longer needed."""
        database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=True)
        if are_filed(connection):
            return _strays(connection, run, drafts)
        replaced = [*connection.scalars(select(parts.c.path).where(these))]
        connection.execute(delete(parts).where(these))
        if drafts.means:
            _record(database, folder, connection, run, drafts)
        return replaced

    folder.remove(database.transact(commit))


def _write(database: Database, folder: Folder, run: RunSpec, claimed: Sequence[int]) -> _Drafts:
    drafts = _Drafts({}, {}, Tally())
    paths: dict[str, Path] = {}
    writers: dict[str, ParquetWriter] = {}
    with ExitStack() as stack:
        with database.read(snapshot=True) as connection:
            rows = finished_rows(connection, run.id, sentences.c.solved_in.in_(claimed))
            for group in with_results(database, folder, connection, run, rows):
                for name in layout.FILED:
                    for table in group.rows(name):
                        table = table.select(layout.schema_of(name).names)
                        if name not in writers:
                            paths[name] = stack.enter_context(folder.incoming(run.id, "draft"))
                            writers[name] = stack.enter_context(
                                open_writer(paths[name], table.schema, run)
                            )
                        writers[name].write_table(table, ROW_GROUP)
                drafts.means.update(zip(group.sentences, group.mean_max_flows(), strict=True))
                drafts.tally.add(group.tally, but=OF_WORDS)
        for name, writer in writers.items():
            writer.close()
            drafts.files[name] = folder.make_durable(paths[name])
    return drafts


def _record(
    database: Database, folder: Folder, connection: Connection, run: RunSpec, drafts: _Drafts
) -> None:
    for name, file in drafts.files.items():
        record_file(folder, connection, run, name, file, min(drafts.means), max(drafts.means))
    means = drafts.means.items()
    rows = [{"run": run.id, "index": index, "mean_max_flow": mean} for index, mean in means]
    connection.execute(_MARK_FILED, rows)
    add_sums(database, connection, run.id, drafts.tally)


def _strays(connection: Connection, run: RunSpec, drafts: _Drafts) -> list[str]:
    """The drafts of a worker that came too late. But its own commit may be what it came after, if
    the reply to that was lost.
    """
    placed = {place_of(run, *each, min(drafts.means)) for each in drafts.files.items()}
    recorded = connection.scalars(select(files.c.path).where(files.c.path.in_(placed)))
    return [*placed - {*recorded}, *(file.path for file in drafts.files.values())]


def _awaits_ending(row: Any) -> bool:
    return row.finished_at is None and not has_work_left(row) and row.done == (row.summed or 0)


def _end(database: Database, folder: Folder, run: RunSpec) -> None:
    """Sweep the strays, and only then mark the run as done.

    The folder is listed first. If the run has no work left after that, no file in the list can
    still come to be recorded.
    """
    found = folder.found(run)

    def attempt(connection: Connection) -> None:
        database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=True)
        if not _awaits_ending(lock_run(connection, run.id)):
            return
        connection.execute(delete(parts).filter_by(run_id=run.id))  # Their sentences all failed.
        recorded = {*connection.scalars(select(files.c.path).filter_by(run_id=run.id))}
        others = {*connection.scalars(select(runs.c.id).where(runs.c.id != run.id))}
        not_theirs = {path for path, owner in found.items() if owner not in others}
        folder.sweep(sorted(not_theirs - recorded))
        connection.execute(update(runs).filter_by(id=run.id).values(finished_at=Now()))

    database.transact(attempt)
