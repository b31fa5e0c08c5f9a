"""A run's stored knockouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, delete, insert, select

from attnflow.core.arrays import Floats
from attnflow.db.columns import Row
from attnflow.db.runs import RunSpec, lock_run
from attnflow.db.schema.tables import knockouts, sentences
from attnflow.errors import RunConflictError

COLUMNS = (
    *("sentence", "layer", "head", "n_edges", "effect", "control"),
    *("n_control_edges", "removed_share"),
)


def done_sentences(connection: Connection, run_id: int) -> Sequence[int]:
    return connection.scalars(
        select(sentences.c.sentence).filter_by(run_id=run_id, state="done").order_by("sentence")
    ).all()


def knocked_out(connection: Connection, run: RunSpec, what: str, top: int | None) -> set[int]:
    """The sentences that need no new test. Those with the easier controls of format 2 do."""
    _check_same_top(connection, run, what, top)
    mine = select(knockouts.c.sentence).filter_by(run_id=run.id, what=what, rank=0)
    return set(connection.scalars(mine.where(knockouts.c.n_control_edges.is_not(None))))


def add_knockouts(
    connection: Connection, run: RunSpec, sentence: int, what: str, top: int | None, rows: list[Row]
) -> None:
    """Unless another process has stored that sentence's meanwhile."""
    lock_run(connection, run.id)
    _check_same_top(connection, run, what, top)
    key: dict[str, Any] = {"run_id": run.id, "sentence": sentence, "what": what}
    connection.execute(delete(knockouts).filter_by(**key, n_control_edges=None))
    if not connection.execute(select(knockouts.c.rank).filter_by(**key)).first():
        ranked = [{**key, **row, "rank": rank, "top": top} for rank, row in enumerate(rows)]
        connection.execute(insert(knockouts), ranked)


def forget_knockouts(connection: Connection, run_id: int, what: str) -> None:
    lock_run(connection, run_id)
    connection.execute(delete(knockouts).filter_by(run_id=run_id, what=what))


def read_knockouts(connection: Connection, run_id: int, what: str) -> Floats:
    """(column, removal), under `COLUMNS`, with NaN for NULL."""
    mine = select(*knockouts.c[*COLUMNS]).filter_by(run_id=run_id, what=what)
    rows = connection.execute(mine.order_by("sentence", "rank"))
    return np.array(list(map(tuple, rows)), float).reshape(-1, len(COLUMNS)).T


def _check_same_top(connection: Connection, run: RunSpec, what: str, top: int | None) -> None:
    mine = select(knockouts.c.top).filter_by(run_id=run.id, what=what).limit(1)
    if (stored := connection.execute(mine).first()) and stored.top != top:
        raise RunConflictError(
            f"The run {run.name} has knockouts of --what {what} with --top {stored.top}; use that, "
            "or --replace them."
        )
