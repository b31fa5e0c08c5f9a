"""A run's stored patches."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, delete, insert, select

from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.experiments import submitted_options
from attnflow.db.runs import RunSpec
from attnflow.db.schema.tables import exact_heads, patches
from attnflow.errors import RunConflictError

REQUEST = ("field", "steps", "n_exact")


def patched_sentences(connection: Connection, run_id: int) -> set[int]:
    return set(connection.scalars(select(patches.c.sentence).filter_by(run_id=run_id)))


def forget_patches(connection: Connection, run_id: int) -> None:
    for table in (patches, exact_heads):
        connection.execute(delete(table).filter_by(run_id=run_id))


def add_patches(
    database: Database, connection: Connection, run_id: int, request: Row, found: Mapping[int, Row]
) -> None:
    """Store the rows of the sentences that have none. The caller has locked the run."""
    mine = select(patches.c.sentence).filter_by(run_id=run_id)
    known = set(connection.scalars(mine.where(patches.c.sentence.in_(found))))
    shared = {"run_id": run_id} | {name: request[name] for name in REQUEST}
    rows = [{"sentence": n, **shared, **found[n]} for n in found.keys() - known]
    database.insert(connection, patches, rows)


def add_exact_heads(
    connection: Connection,
    run_id: int,
    heads: Sequence[Sequence[int]],
    falls: Mapping[int, Sequence[float]],
) -> None:
    """Store the falls that are new. `falls` has one for each of `heads`, by sentence."""
    keys = exact_heads.c["sentence", "layer", "head"]
    mine = select(*keys).filter_by(run_id=run_id).where(exact_heads.c.sentence.in_(falls))
    known = {*map(tuple, connection.execute(mine))}
    rows = [
        {"run_id": run_id, "sentence": sentence, "layer": layer, "head": head, "exact": fall}
        for sentence, each in falls.items()
        for (layer, head), fall in zip(heads, each, strict=True)
        if (sentence, layer, head) not in known
    ]
    if rows:
        connection.execute(insert(exact_heads), rows)


def has_estimated_mlps(connection: Connection, run_id: int) -> bool:
    """Whether the run has patches of format 3, in which an MLP's sign may be wrong."""
    older = select(patches.c.sentence).filter_by(run_id=run_id, objective=None).limit(1)
    return connection.scalar(older) is not None


def check_exact_mlps(connection: Connection, run: RunSpec) -> None:
    if has_estimated_mlps(connection, run.id):
        raise RunConflictError(
            f"An earlier attnflow only estimated the MLPs of {run.name}, and such an estimate can "
            "have the wrong sign; give --replace."
        )


def check_same_request(connection: Connection, run: RunSpec, request: Row) -> None:
    """Refuse options that differ from stored or submitted ones, as means would mix them."""
    stored = select(*patches.c[*REQUEST]).filter_by(run_id=run.id).limit(1)
    others = [row._asdict() for row in connection.execute(stored)]
    for other in others + submitted_options(connection, run.id, "patch"):
        if any(other[name] != request[name] for name in REQUEST):
            given = "--counterfactual-field {field} --steps {steps} --exact {n_exact}"
            raise RunConflictError(
                f"The run {run.name} has patches with {given.format(**other)}; use those, or "
                "--replace them."
            )
