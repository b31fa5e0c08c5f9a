"""Means over a run's sentences with their intervals, from one query on the views."""

from typing import Any

from attnflow.db.database import Database
from attnflow.db.read.query import Fetched, fetch
from attnflow.db.runs import Scope
from attnflow.helpers.intervals import Estimate


def fetch_means(
    database: Database, keys: str, value: str, rows: str, scope: Scope | None = None
) -> Fetched:
    """For each value of `keys`: the count, the mean, and the ends of its 95% interval.

    `rows` is a FROM clause with any WHERE, and has one row for each sentence and key.
    """
    found = fetch(
        database,
        f"SELECT {keys}, count({value}) AS n, avg({value}) AS {value},\n"
        f"    avg({value} * {value}) AS mean_square\n{rows}\nGROUP BY {keys} ORDER BY {keys}",
        scope,
    )
    means: list[Any] = []
    for *key, n, mean, square in found.rows:
        mean, interval = Estimate.of_sums(n, n * (mean or 0), n * (square or 0))
        means.append((*key, n, mean, *(interval or (None, None))))
    return Fetched([*found.columns[:-1], "low", "high"], means, found.sql)
