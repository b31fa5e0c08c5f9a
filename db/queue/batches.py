"""Batches: made, read, split and finished.

Whoever changes a batch, its jobs, its sentences or their results locks the batch's row first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, case, delete, func, insert, select, update

from attnflow.core.batches import Batch
from attnflow.core.stages import Stage
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Encoding, stored_encoding
from attnflow.db.results import mark_failures
from attnflow.db.runs import RunSpec, count_progress, read_run
from attnflow.db.schema.tables import RESULTS, batches, jobs, parts, sentences
from attnflow.helpers.sizes import format_size

# A failing batch is split into this many, which isolates a bad sentence in a few rounds.
_SPLIT_WAYS = 8
_FAILURES_ALONE = 3

# Takes each sentence's length by its index, and returns the indices of each batch.
Grouper = Callable[[Mapping[int, int]], Iterable[Sequence[int]]]
TO_BATCH = sentences.c["sentence", "encoding", "n_tokens"]

_THIS = select(batches).where(batches.c.id == bindparam("batch"))
_LOCK = {wait: _THIS.with_for_update(skip_locked=not wait) for wait in (False, True)}
MEMBER = sentences.c["sentence", "encoding", "n_tokens", "objective"]
MEMBERS_ORDER = sentences.c["n_tokens", "sentence"]
_MEMBERS = select(*MEMBER).filter_by(batch_id=bindparam("batch")).order_by(*MEMBERS_ORDER)
_NEXT = (
    select(batches.c.id)
    .filter_by(admitted=bindparam("admitted"), run_id=bindparam("run"))
    .where(batches.c.id > bindparam("after"))
    .order_by(batches.c.id)
    .limit(1)
)
_IN_THIS = sentences.c.batch_id == bindparam("batch")
_COUNT = select(func.count(), func.count(sentences.c.error), func.sum(sentences.c.n_tokens)).where(
    _IN_THIS
)
_FAILING = select(sentences.c.sentence).where(_IN_THIS, sentences.c.error.is_not(None))
_ITS_ID_IF_IT_HAS_PARTS = (
    select(parts.c.batch_id).filter_by(batch_id=bindparam("batch")).limit(1).scalar_subquery()
)
_PUBLISH = (
    update(sentences)
    .where(_IN_THIS)
    .values(state=case((sentences.c.error.is_(None), "done"), else_="failed"), batch_id=None)
    .values(solved_in=_ITS_ID_IF_IT_HAS_PARTS)
)
_ADD, _DELETE = insert(batches), delete(batches).where(batches.c.id == bindparam("batch"))


def add_batch(
    connection: Connection, run: RunSpec, encodings: Sequence[Encoding], *, suspect: bool = False
) -> int:
    """Make a batch for these sentences. The caller points them at the id returned."""
    values = {
        "run_id": run.id,
        "n_sentences": len(encodings),
        "tensor_bytes": run.tensor_bytes(encodings),
        "admitted": False,
        "suspect": suspect,
    }
    return int(connection.execute(_ADD, values).inserted_primary_key[0])  # type: ignore[index]


def batch_again(
    connection: Connection, run: RunSpec, rows: Sequence[Row[Any]], group: Grouper, *, suspect: bool
) -> None:
    """Make these stored sentences pending, in new batches. Each row has the `TO_BATCH` columns."""
    encodings = {row.sentence: stored_encoding(row.encoding, row.n_tokens) for row in rows}
    for indices in group({index: len(encoding) for index, encoding in encodings.items()}):
        batch_id = add_batch(connection, run, [encodings[n] for n in indices], suspect=suspect)
        chosen = update(sentences).filter_by(run_id=run.id).where(sentences.c.sentence.in_(indices))
        connection.execute(chosen.values(state="pending", error=None, batch_id=batch_id))


def next_batch_id(connection: Connection, run_id: int, after: int) -> int | None:
    """The run's next unfinished batch after an id, preferring those not given to workers."""
    for admitted in (False, True):
        if found := connection.scalar(_NEXT, {"admitted": admitted, "run": run_id, "after": after}):
            return int(found)
    return None


def read_batch(connection: Connection, batch_id: int) -> Batch:
    """A batch's sentences. There are none once the batch is finished or split."""
    return as_batch(batch_id, connection.execute(_MEMBERS, {"batch": batch_id}).all())


def as_batch(batch_id: int, rows: Sequence[Any]) -> Batch:
    """Each row begins with the `MEMBER` columns."""
    encodings = [stored_encoding(*row[1:3]) for row in rows]
    objectives = [Objective.from_json(row[3]) for row in rows]
    return Batch(batch_id, [row[0] for row in rows], encodings, objectives)


def lock_batch(connection: Connection, batch_id: int, *, wait: bool = True) -> Row[Any] | None:
    """None if the batch is gone, or if another holds it and `wait` is false."""
    return connection.execute(_LOCK[wait], {"batch": batch_id}).first()


def withdraw(connection: Connection, batch: Row[Any]) -> None:
    """Take a locked batch back from the workers: delete its jobs and its partial results."""
    if batch.admitted:
        connection.execute(delete(jobs).where(jobs.c.batch_id == batch.id))
        _delete_results(connection, batch.run_id, _members(connection, batch.id))
        connection.execute(delete(parts).filter_by(batch_id=batch.id))
        marked = (sentences.c.batch_id == batch.id) & sentences.c.error.is_not(None)
        connection.execute(update(sentences).where(marked).values(error=None))
        connection.execute(update(batches).where(batches.c.id == batch.id).values(admitted=False))


def split(connection: Connection, run: RunSpec, batch: Row[Any]) -> None:
    """Replace a locked batch by smaller ones."""
    withdraw(connection, batch)
    members = read_batch(connection, batch.id)
    size = -(-len(members) // _SPLIT_WAYS)
    for start in range(0, len(members), size):
        part = add_batch(connection, run, members.encodings[start : start + size], suspect=True)
        chosen = (sentences.c.run_id == run.id) & sentences.c.sentence.in_(
            members.sentences[start : start + size]
        )
        connection.execute(update(sentences).where(chosen).values(batch_id=part))
    connection.execute(delete(batches).where(batches.c.id == batch.id))


def count_failure(connection: Connection, batch: Row[Any], before: int, reason: str) -> bool:
    """Handle a locked batch's failure, after `before` earlier ones. True means: retry as it is.

    A batch of several sentences is split. A single sentence fails on its third try.
    """
    if batch.n_sentences == 1 and before + 1 < _FAILURES_ALONE:
        return True
    run = RunSpec.from_row(read_run(connection, batch.run_id))
    if run.refusal:  # Only a newer worker can split it.
        return True
    refuse(connection, run, batch, f"{reason} (tried {_FAILURES_ALONE} times alone)")
    return False


def report_failure(connection: Connection, batch_id: int, reason: str) -> None:
    """`count_failure` for the local runner, which has no jobs and so counts on the batch."""
    batch = lock_batch(connection, batch_id)
    if batch and count_failure(connection, batch, batch.failures, reason):
        connection.execute(
            update(batches).filter_by(id=batch_id).values(failures=batch.failures + 1)
        )


def refuse(connection: Connection, run: RunSpec, batch: Row[Any], reason: str) -> None:
    """Split a locked batch that cannot be done, or fail its one sentence."""
    if batch.n_sentences > 1:
        split(connection, run, batch)
        return
    withdraw(connection, batch)
    mark_failures(connection, batch.run_id, dict.fromkeys(_members(connection, batch.id), reason))
    finish(connection, batch)


def over_budget(tensor_bytes: int, budget: int) -> str:
    """The error of a sentence whose tensors alone exceed the budget."""
    return (
        f"its tensors take {format_size(tensor_bytes)}, more than the whole budget of "
        f"{format_size(budget)}; raise it with `attnflow retry --tensor-budget`"
    )


def finish(connection: Connection, batch: Row[Any], limit: Stage | None = None) -> None:
    """Publish a locked batch whose heads are all stored: its sentences are done, or failed.

    `limit` is the stage that has held the run back since its last batch.
    """
    this = {"batch": batch.id}
    count, n_failed, n_tokens = connection.execute(_COUNT, this).one()
    if n_failed:
        _delete_results(connection, batch.run_id, connection.scalars(_FAILING, this).all())
    connection.execute(_PUBLISH, this)
    connection.execute(_DELETE, this)
    count_progress(connection, batch.run_id, count - n_failed, n_failed, n_tokens or 0, limit)


def _members(connection: Connection, batch_id: int) -> Sequence[int]:
    return connection.scalars(
        select(sentences.c.sentence).where(sentences.c.batch_id == batch_id)
    ).all()


def _delete_results(connection: Connection, run_id: int, indices: Sequence[int]) -> None:
    for table in RESULTS if indices else ():
        connection.execute(
            delete(table).where(table.c.run_id == run_id, table.c.sentence.in_(indices))
        )
