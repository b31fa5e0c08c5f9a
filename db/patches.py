"""A run's stored patches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select
from sqlalchemy import Row as Found

from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, children_of
from attnflow.db.schema.tables import patches, sentences
from attnflow.errors import RunConflictError

REQUEST = ("field", "steps", "n_exact")
_AT_ONCE = 2000


def patched_sentences(connection: Connection, run_id: int) -> set[int]:
    return set(connection.scalars(select(patches.c.sentence).filter_by(run_id=run_id)))


def forget_patches(connection: Connection, run_id: int) -> None:
    connection.execute(delete(patches).filter_by(run_id=run_id))


def add_patches(
    database: Database, connection: Connection, run_id: int, request: Row, found: Mapping[int, Row]
) -> None:
    """Store the rows of the sentences that have none. The caller has locked the run."""
    mine = select(patches.c.sentence).filter_by(run_id=run_id)
    known = set(connection.scalars(mine.where(patches.c.sentence.in_(found))))
    rows = [{"run_id": run_id, "sentence": n, **request, **found[n]} for n in found.keys() - known]
    database.insert(connection, patches, rows)


def check_same_request(connection: Connection, run: RunSpec, request: Row) -> None:
    """Refuse options that differ from stored or submitted ones, as means would mix them."""
    stored = select(*patches.c[*REQUEST]).filter_by(run_id=run.id).limit(1)
    others = [row._asdict() for row in connection.execute(stored)]
    for child in children_of(connection, run.id):
        if child.kind == "patch" and child.on_cluster and child.finished_at is None:
            others.append({name: RunSpec.from_row(child).options[name] for name in REQUEST})
    for other in others:
        if other != request:
            given = "--counterfactual-field {field} --steps {steps} --exact {n_exact}"
            raise RunConflictError(
                f"The run {run.name} has patches with {given.format(**other)}; use those, or "
                "--replace them."
            )


def read_for_patching(
    database: Database, run_id: int, chosen: Sequence[int]
) -> Iterator[Found[Any]]:
    columns = sentences.c["sentence", "encoding", "n_tokens", "objective", "meta", "answer"]
    mine = select(*columns).filter_by(run_id=run_id).order_by("sentence")
    for start in range(0, len(chosen), _AT_ONCE):
        with database.read() as connection:
            these = sentences.c.sentence.in_(chosen[start : start + _AT_ONCE])
            rows = connection.execute(mine.where(these)).all()
        yield from rows
