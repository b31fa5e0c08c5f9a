"""A run's stored knockouts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, delete, func, insert, select

from attnflow.core.arrays import Bools, Floats
from attnflow.core.network.removal import CHOSEN_HEADS
from attnflow.db.columns import Row
from attnflow.db.experiments import submitted_options
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import knockouts
from attnflow.errors import RunConflictError


class Removals(NamedTuple):
    """Columns of the view `knockouts`, with NaN for NULL."""

    sentence: Floats
    rank: Floats
    layer: Floats
    head: Floats
    n_edges: Floats
    effect: Floats
    control: Floats
    n_control_edges: Floats
    removed_share: Floats

    def where(self, marked: Bools) -> "Removals":
        return Removals(*(column[marked] for column in self))


def knocked_out(
    connection: Connection, run: RunSpec, what: str, top: int | None, ranks: Sequence[int]
) -> set[int]:
    """The sentences tested at all `ranks`."""
    check_same_top(connection, run, what, top)
    mine = select(knockouts.c.sentence).filter_by(run_id=run.id, what=what)
    if connection.execute(mine.filter_by(n_control_edges=None).limit(1)).first():
        raise RunConflictError(
            f"An earlier attnflow tested {run.name} against controls that were too easy; give "
            "--replace."
        )
    mine = mine.where(knockouts.c.rank.in_(ranks))
    return set(connection.scalars(mine.group_by("sentence").having(func.count() == len(ranks))))


def forget_knockouts(connection: Connection, run_id: int, what: str) -> None:
    connection.execute(delete(knockouts).filter_by(run_id=run_id, what=what))


def add_knockouts(
    connection: Connection, run_id: int, sentence: int, what: str, rows: list[Row]
) -> None:
    key = {"run_id": run_id, "sentence": sentence, "what": what}
    if what == CHOSEN_HEADS:
        for row in rows:  # A later call may add other heads.
            _add_once(connection, key | {"rank": row["rank"]}, [row])
    else:
        _add_once(connection, key, rows)


def _add_once(connection: Connection, key: Row, rows: Sequence[Row]) -> None:
    """Insert rows, unless that key has some already. The caller has locked the run."""
    if not connection.execute(select(knockouts).filter_by(**key)).first():
        connection.execute(insert(knockouts), [{**key, **row} for row in rows])


def read_knockouts(connection: Connection, run_id: int, what: str) -> Removals:
    mine = select(*knockouts.c[*Removals._fields]).filter_by(run_id=run_id, what=what)
    rows = connection.execute(mine.order_by("sentence", "rank"))
    numbers = np.array(list(map(tuple, rows)), float).reshape(-1, len(Removals._fields))
    return Removals(*numbers.T)


def check_same_top(connection: Connection, run: RunSpec, what: str, top: int | None) -> None:
    """Refuse a --top that differs from stored or submitted ones, as means would mix them."""
    tops = set(
        connection.scalars(select(knockouts.c.top).filter_by(run_id=run.id, what=what).limit(1))
    )
    submitted = submitted_options(connection, run.id, "knockout")
    tops |= {options["top"] for options in submitted if options["what"] == what}
    for other in tops - {top}:
        raise RunConflictError(
            f"The run {run.name} has knockouts of --what {what} with --top {other}; use that, "
            "or --replace them."
        )
