"""How far a run has come, and what it is waiting for."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, func, select

from attnflow.db.read.circuits import unfinished_search
from attnflow.db.read.limits import Limit, read_limit
from attnflow.db.read.waiting_for import waiting_for
from attnflow.db.runs import RunSpec, children_of, read_run
from attnflow.db.schema.tables import (
    FAILED,
    batches,
    circuits,
    exact_heads,
    jobs,
    knockouts,
    patches,
    runs,
    sentences,
)
from attnflow.errors import RunStoppedError

_RESULTS_OF_EXPERIMENTS = (
    knockouts.c.effect,
    patches.c.counterfactual_score,
    exact_heads.c.exact,
    circuits.c.score,
)
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Failure:
    sentence: int
    source: str | None
    line: int | None
    error: str


@dataclass(frozen=True)
class Status:
    run: str
    model: str
    state: str
    """reading, running, done or cancelled"""
    total: int
    done: int
    failed: int
    pending: int
    truncated: int
    rate: float | None
    """Sentences a second, over about the last minute of work."""
    seconds_left: float | None
    waiting_for: list[str]
    """Whatever keeps the run from moving, each with its remedy."""
    failures: list[Failure]
    """The first few; the view `sentences` has them all."""
    heads_solved: int = 0
    """So far, in the sentences that are under way."""
    caveat: str | None = None
    """What the run's flows leave out of its model."""
    experiments: list["Status"] = field(default_factory=list)
    """The knockouts, patches and circuits that were submitted for it."""
    limited_by: Limit | None = None
    """The slowest stage, and what would speed it up."""
    unfinished_search: str | None = None
    """Where its search for a circuit stands, if that has not ended."""

    @property
    def unfinished(self) -> list["Status"]:
        """Whether the run or one of its experiments has work left."""
        return [each for each in (self, *self.experiments) if each.state != "done"]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def read_status(connection: Connection, run_id: int) -> Status:
    run = read_run(connection, run_id)
    state = _state(run)
    reasons = waiting_for(connection, run) if state in ("reading", "running") else []
    paced = run.recent_seconds > 0 and run.recent_tokens > 0
    moving = paced and state == "running" and not reasons
    return Status(
        run=run.name,
        model=run.model,
        state=state,
        total=run.total,
        done=run.done,
        failed=run.failed,
        pending=run.total - run.done - run.failed,
        truncated=run.truncated,
        rate=run.recent_sentences / run.recent_seconds if paced else None,
        # By tokens, since batches come shortest first.
        seconds_left=run.tokens_left * run.recent_seconds / run.recent_tokens if moving else None,
        waiting_for=reasons,
        failures=_failures(connection, run_id) if run.failed else [],
        heads_solved=_heads_solved(connection, run),
        caveat=run.caveat,
        experiments=[*_of_experiments(connection, run_id)],
        limited_by=read_limit(run, connection.dialect.name),
        unfinished_search=unfinished_search(connection, run_id),
    )


def _of_experiments(connection: Connection, run_id: int) -> Iterator[Status]:
    for child in children_of(connection, run_id):
        if child.on_cluster:
            with suppress(RunStoppedError):  # A circuit's rounds are deleted as it goes on.
                yield read_status(connection, child.id)


def read_state(connection: Connection, run_id: int) -> str:
    """A short text that changes whenever a run or its experiments do."""
    moving = runs.c["id", "total", "done", "failed", "summed", "progressed_at", "finished_at"]
    own = select(*moving, runs.c.cancelled).where(
        (runs.c.id == run_id) | (runs.c.parent_id == run_id)
    )
    # The extremes change with --replace. A sum could change with the order of the rows alone.
    results = (
        select(func.count(), func.min(each), func.max(each)).where(each.table.c.run_id == run_id)
        for each in _RESULTS_OF_EXPERIMENTS
    )
    found = [connection.execute(each).all() for each in (own.order_by(runs.c.id), *results)]
    return f"{zlib.crc32(repr(found).encode()):08x}"


def _state(run: Row[Any]) -> str:
    if run.finished_at is not None:
        return "done"
    return "cancelled" if run.cancelled else "reading" if run.reading else "running"


def _heads_solved(connection: Connection, run: Row[Any]) -> int:
    left = select(func.count(jobs.c.head)).where(jobs.c.batch_id == batches.c.id).scalar_subquery()
    under_way = select(batches.c.n_sentences, left).filter_by(admitted=True, run_id=run.id)
    if not (rows := connection.execute(under_way).all()) or (spec := RunSpec.from_row(run)).refusal:
        return 0
    return sum(n_sentences * (len(spec.parts) - n_left) for n_sentences, n_left in rows)


def _failures(connection: Connection, run_id: int) -> list[Failure]:
    # The state is written out, or the planner could not tell that the partial index applies.
    failed = select(*sentences.c["sentence", "source", "line", "error"]).where(
        sentences.c.run_id == run_id, FAILED
    )
    return [
        Failure(*row)
        for row in connection.execute(failed.order_by(sentences.c.sentence).limit(_FAILURES_SHOWN))
    ]
