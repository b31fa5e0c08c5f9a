"""A run's stored provenance."""

from sqlalchemy import Connection, update

from attnflow.core.provenance import Provenance
from attnflow.db.runs import lock_run, read_run
from attnflow.db.schema.tables import runs
from attnflow.errors import RunStoppedError


def read_provenance(connection: Connection, run_id: int) -> Provenance:
    return Provenance.from_json(read_run(connection, run_id).provenance)


def add_provenance(connection: Connection, run_id: int, more: Provenance) -> None:
    try:
        known = Provenance.from_json(lock_run(connection, run_id).provenance)
    except RunStoppedError:  # It was deleted; whoever works on it finds that out.
        return
    if (joined := known.joined(more)) != known:
        connection.execute(update(runs).filter_by(id=run_id).values(provenance=joined.to_json()))
