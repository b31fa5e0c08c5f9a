"""What a run's search for a circuit has found."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, func, select

from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.core.circuits.relatives import Keys
from attnflow.db.schema.tables import circuit_edges, circuits, searches
from attnflow.db.schema.tables import circuit_sentences as members


class FoundCircuits(NamedTuple):
    field: str
    sizes: list[Faithfulness]  # From the smallest.
    recommended: int | None
    edges: list[dict[str, Any]]  # Of the largest, by `rank`.
    n_rising: int  # The held-out sentences whose counterfactual has the higher score.
    n_finding: int  # The number of sentences that found them.

    @property
    def shown(self) -> int:
        """The size that is shown unless another is asked for."""
        return self.recommended or self.sizes[-1].n_edges

    def edges_of(self, n_edges: int) -> list[dict[str, Any]]:
        """One circuit's edges, by the size of their `fall_of`."""
        return sorted(self.edges[:n_edges], key=lambda row: -abs(fall_of(row)))


def fall_of(edge: Mapping[str, Any]) -> float:
    """The exact one where it is known, and otherwise the estimate."""
    return float(edge["score"] if edge["exact"] is None else edge["exact"])


def read_circuits(connection: Connection, run_id: int) -> FoundCircuits | None:
    """None until a search has ended."""
    by_size = select(circuits).filter_by(run_id=run_id).order_by(circuits.c.n_edges)
    if not (rows := connection.execute(by_size).mappings().all()):
        return None
    columns = circuit_edges.c["sender", "receiver", "port", "score", "exact", "n_edges"]
    by_rank = select(*columns).filter_by(run_id=run_id).order_by(circuit_edges.c.rank)
    rising = select(func.count()).where(
        members.c.run_id == run_id,
        members.c.held_out,
        members.c.error.is_(None),
        members.c.counterfactual_score > members.c.score,
    )
    return FoundCircuits(
        rows[0]["field"],
        [Faithfulness(*(row[name] for name in Faithfulness._fields)) for row in rows],
        next((row["n_edges"] for row in rows if row["recommended"]), None),
        [*map(dict, connection.execute(by_rank).mappings())],
        connection.execute(rising).scalar_one(),
        count_halves(connection, run_id)[0],
    )


def unfinished_search(connection: Connection, run_id: int) -> str | None:
    """Where a search that has not ended stands, in words."""
    ended = exists().where(circuits.c.run_id == run_id)
    at = connection.scalar(select(searches.c.round).filter_by(run_id=run_id).where(~ended))
    if at is None:
        return None
    return (
        f"Its search for a circuit is at round {at}, and has no results until it ends. If it was "
        "stopped, the same `attnflow circuit` resumes it."
    )


def count_halves(connection: Connection, run_id: int) -> tuple[int, int]:
    """How many sentences find the circuits, and how many test them. None of them has failed."""
    usable = select(members.c.held_out, func.count()).filter_by(run_id=run_id, error=None)
    counts = dict(connection.execute(usable.group_by(members.c.held_out)).all())
    return counts.get(False, 0), counts.get(True, 0)


def failed_sentences(connection: Connection, run_id: int) -> dict[int, str]:
    failed = select(*members.c["sentence", "error"]).filter_by(run_id=run_id)
    failed = failed.where(members.c.error.is_not(None)).order_by(members.c.sentence)
    return dict(connection.execute(failed).all())


def finding_keys(connection: Connection, run_id: int) -> set[Keys]:
    """Of each sentence that the search learns from."""
    finding = select(*members.c["text_key", "other_key"]).filter_by(run_id=run_id, held_out=False)
    return {(text, other) for text, other in connection.execute(finding)}
