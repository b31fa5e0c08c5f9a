"""Adding to a run's running sums in the database, and reading them. See `db/schema/sums.py`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from sqlalchemy import Connection, func, text, update

from attnflow.db.columns import parse_series
from attnflow.db.database import Database
from attnflow.db.schema.dialects import dialect_named
from attnflow.db.schema.tables import runs, sums
from attnflow.db.tally import Named, Tally, merged


def add_sums(database: Database, connection: Connection, run_id: int, tally: Tally) -> None:
    """The caller holds the run's lock for summing, and marks the sentences as summed."""
    for kind, added in tally:
        known = dialect_named(database.dialect).named_sums(run_id, kind, ":names")
        listed = orjson.dumps(added.names).decode()
        stored = read_stored(database, connection, known, names=listed)
        names, series = merged([added, *stored])
        connection.execute(text(f"DELETE FROM {sums.name} WHERE {known}"), {"names": listed})
        counts = series[:, 1, 0].astype(int).tolist()
        rows = [(run_id, kind, names[n], counts[n], series[n]) for n in _sorting(names)]
        database.backend.insert(connection, list(sums.c), rows)
    count = func.coalesce(runs.c.summed, 0) + len(tally.sentences)
    connection.execute(update(runs).filter_by(id=run_id).values(summed=count))


def _sorting(names: Sequence[str]) -> list[int]:
    """Rows go into an index faster in its own order."""
    return sorted(range(len(names)), key=names.__getitem__)


def read_stored(
    database: Database, connection: Connection, only: str, **values: Any
) -> list[Named]:
    """The stored sums that meet an SQL condition. The list is empty if none does."""
    query = f"SELECT name, CAST(sums AS TEXT) AS series FROM {sums.name} WHERE {only}"
    names, texts = database.read_columns(connection, ["name", "series"], query, **values)
    if not names:
        return []
    n_lists = texts[0].count("[") + texts[0].count("{") - 1
    series = parse_series(map(str.encode, texts)).reshape(len(names), n_lists, -1)
    return [Named(names, np.array(series if database.dialect == "postgresql" else series.mT))]
