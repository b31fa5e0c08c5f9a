"""What a user may do to a run: cancel it, retry its failures, delete it."""

import logging

from sqlalchemy import Connection, delete, select, update

from attnflow.db.database import DISPATCH_LOCK, SUMMING_LOCKS, Database
from attnflow.db.files.checking import batches_with_lost_parts
from attnflow.db.ingest import lock_corpus
from attnflow.db.queue.admission import admitted_batches
from attnflow.db.queue.batches import TO_BATCH, Grouper, batch_again, withdraw
from attnflow.db.runs import RunSpec, change_run, children_of, lock_run, resume_run
from attnflow.db.schema import tables
from attnflow.db.schema.tables import FAILED, UNSUMMED, batches, parts, runs, sentences
from attnflow.helpers.text import count

log = logging.getLogger(__name__)

_RETRIED_AT_ONCE = 4096


def cancel(database: Database, run_id: int) -> None:
    """Stop work on a run, and take its jobs from the workers. Finished sentences stay."""
    with database.write() as connection:
        _stop(database, connection, run_id)


def retry(database: Database, run: RunSpec, group: Grouper) -> int:
    """Resume a run, and make its failed sentences pending again. Returns their number.

    A sentence that could not be read or tokenized would only fail again, and stays failed.
    """
    redo_lost(database, run, group)
    n_retried, last = 0, -1
    while True:
        with database.write() as connection:
            lock_corpus(database, connection, run.id)
            failed = select(*TO_BATCH).where(
                sentences.c.run_id == run.id,
                FAILED,
                sentences.c.encoding.is_not(None),
                sentences.c.sentence > last,
            )
            rows = connection.execute(failed.order_by("sentence").limit(_RETRIED_AT_ONCE)).all()
            if not rows:
                resume_run(connection, run.id)
                return n_retried
            batch_again(connection, run, rows, group, suspect=True)
            counts = lock_run(connection, run.id)
            change_run(
                connection,
                run.id,
                failed=counts.failed - len(rows),
                tokens_left=counts.tokens_left + sum(row.n_tokens for row in rows),
            )
        n_retried, last = n_retried + len(rows), rows[-1].sentence


def redo_lost(database: Database, run: RunSpec, group: Grouper) -> None:
    """Make the sentences pending again whose parts were lost or damaged before they were filed."""
    if not (run.in_files and (lost := batches_with_lost_parts(database, run.id))):
        return
    theirs = (sentences.c.run_id == run.id) & UNSUMMED & sentences.c.solved_in.in_(lost)
    with database.write() as connection:
        lock_corpus(database, connection, run.id)
        database.backend.lock(connection, SUMMING_LOCKS - run.id, wait=True)
        rows = connection.execute(select(*TO_BATCH).where(theirs)).all()
        connection.execute(update(sentences).where(theirs).values(solved_in=None))
        connection.execute(delete(parts).filter_by(run_id=run.id).where(parts.c.batch_id.in_(lost)))
        batch_again(connection, run, rows, group, suspect=False)
        counts, n_tokens = lock_run(connection, run.id), sum(row.n_tokens for row in rows)
        change_run(
            connection,
            run.id,
            done=counts.done - len(rows),
            tokens_left=counts.tokens_left + n_tokens,
        )
    if rows:
        log.warning(
            "The results of %s were lost, and will be computed again.", count(len(rows), "sentence")
        )


def delete_run(database: Database, run_id: int) -> None:
    """Delete a run with its results and its experiments."""
    # Cancelling is its own transaction, so that the long deletion does not block the dispatcher.
    cancel(database, run_id)
    for child in database.transact(children_of, run_id, write=False):
        delete_run(database, child.id)
    with database.write() as connection:
        lock_corpus(database, connection, run_id)
        database.backend.lock(connection, SUMMING_LOCKS - run_id, wait=True)
        mine = select(batches.c.id).where(batches.c.run_id == run_id)
        connection.execute(mine.with_for_update())
        connection.execute(delete(tables.jobs).where(tables.jobs.c.batch_id.in_(mine)))
        for table in tables.metadata.sorted_tables:
            if "run_id" in table.c:
                connection.execute(delete(table).where(table.c.run_id == run_id))
        connection.execute(delete(runs).where(runs.c.id == run_id))


def set_tensor_budget(connection: Connection, budget: int) -> None:
    connection.execute(update(tables.cluster).values(tensor_budget=budget))


def _stop(database: Database, connection: Connection, run_id: int) -> None:
    database.backend.lock(connection, DISPATCH_LOCK, wait=True)
    for batch in admitted_batches(connection, run_id, wait=True):
        withdraw(connection, batch)
    connection.execute(
        update(runs).where(runs.c.id == run_id, runs.c.finished_at.is_(None)).values(cancelled=True)
    )
