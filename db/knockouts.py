"""A run's stored knockouts."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection, delete, func, select

from attnflow.core.arrays import Floats
from attnflow.core.network.removal import CHOSEN_HEADS
from attnflow.db.columns import Row
from attnflow.db.experiments import add_rows_once
from attnflow.db.runs import RunSpec, children_of
from attnflow.db.schema.tables import knockouts
from attnflow.errors import RunConflictError

COLUMNS = (
    *("sentence", "layer", "head", "n_edges", "effect", "control"),
    *("n_control_edges", "removed_share"),
)


def knocked_out(
    connection: Connection, run: RunSpec, what: str, top: int | None, ranks: Sequence[int]
) -> set[int]:
    """The sentences tested at all `ranks`. Tests from format 2 had easier controls: none counts."""
    check_same_top(connection, run, what, top)
    mine = select(knockouts.c.sentence).filter_by(run_id=run.id, what=what)
    mine = mine.where(knockouts.c.n_control_edges.is_not(None), knockouts.c.rank.in_(ranks))
    return set(connection.scalars(mine.group_by("sentence").having(func.count() == len(ranks))))


def forget_knockouts(connection: Connection, run_id: int, what: str) -> None:
    connection.execute(delete(knockouts).filter_by(run_id=run_id, what=what))


def add_knockouts(
    connection: Connection, run_id: int, sentence: int, what: str, rows: list[Row]
) -> None:
    key = {"run_id": run_id, "sentence": sentence, "what": what}
    connection.execute(delete(knockouts).filter_by(**key, n_control_edges=None))
    if what != CHOSEN_HEADS:
        add_rows_once(connection, knockouts, key, rows)
    for row in rows if what == CHOSEN_HEADS else ():  # A later call may add other heads.
        add_rows_once(connection, knockouts, key | {"rank": row["rank"]}, [row])


def read_knockouts(connection: Connection, run_id: int, what: str) -> Floats:
    """An array (column, removal) in the order of `COLUMNS`, with NaN for NULL."""
    mine = select(*knockouts.c[*COLUMNS]).filter_by(run_id=run_id, what=what)
    rows = connection.execute(mine.order_by("sentence", "rank"))
    return np.array(list(map(tuple, rows)), float).reshape(-1, len(COLUMNS)).T


def check_same_top(connection: Connection, run: RunSpec, what: str, top: int | None) -> None:
    """Refuse a --top that differs from stored or submitted ones, as means would mix them."""
    tops = set(
        connection.scalars(select(knockouts.c.top).filter_by(run_id=run.id, what=what).limit(1))
    )
    for child in children_of(connection, run.id):
        options = RunSpec.from_row(child).options
        if child.on_cluster and child.finished_at is None and options.get("what") == what:
            tops.add(options["top"])
    for other in tops - {top}:
        raise RunConflictError(
            f"The run {run.name} has knockouts of --what {what} with --top {other}; use that, "
            "or --replace them."
        )
