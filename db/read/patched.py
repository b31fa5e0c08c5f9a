"""Which of a run's heads are still to be patched exactly."""

from collections.abc import Iterable, Sequence

from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal


def heads_to_check(
    database: Database, run: RunSpec, n_largest: int, named: Iterable[Sequence[int]]
) -> tuple[list[list[int]], list[int]]:
    """Of the `named` heads and those with the largest mean estimates, the ones that some sentence
    has no exact fall for; and those sentences.
    """
    heads = f"FROM patches WHERE run = {literal(run.name)} AND part = 'head'"
    ranked = fetch(
        database,
        f"SELECT layer, head, count(*) - count(exact) {heads} "
        "GROUP BY layer, head ORDER BY abs(avg(estimate)) DESC, layer, head",
    ).rows
    wanted = {(layer, head) for layer, head, *_ in [*ranked[:n_largest], *named]}
    lacking = sorted([layer, head] for layer, head, n in ranked if n and (layer, head) in wanted)
    if not lacking:
        return [], []
    numbers = ", ".join(str(layer * run.n_heads + head) for layer, head in lacking)
    sentences = fetch(
        database,
        f"SELECT DISTINCT sentence {heads} AND exact IS NULL "
        f"AND layer * {run.n_heads} + head IN ({numbers}) ORDER BY sentence",
    )
    return lacking, [sentence for (sentence,) in sentences.rows]
