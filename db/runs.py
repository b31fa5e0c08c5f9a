"""Runs: finding and creating them, and keeping their counts."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import Connection, Row, case, func, insert, select, update

from attnflow.core.network.layout import Layout
from attnflow.core.options.settings import Settings
from attnflow.db.columns import Now
from attnflow.db.schema.tables import cluster, runs
from attnflow.errors import RunStoppedError, SettingsError, UnknownRunError, first_line
from attnflow.version import MATHS_VERSION, VERSION

# The present rate is an average over about this many seconds.
_MEMORY_SECONDS = 60.0

_ACTIVE = runs.c.on_cluster & ~runs.c.cancelled & runs.c.finished_at.is_(None)


@dataclass(frozen=True)
class RunSpec:
    """What never changes about a run."""

    id: int
    name: str
    stored: Settings | dict[str, Any]  # As they were stored, if this version does not know them.
    n_layers: int
    n_heads: int
    maths_version: int
    refusal: str | None = None  # Then this says so.
    triangular: bool = False

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        stored, refusal = json.loads(row.settings), None
        try:
            stored = Settings.from_options(**stored)
        except SettingsError as error:
            refusal = (
                f"The run {row.name} needs a newer attnflow than {VERSION}; upgrade. "
                f"{first_line(error).partition('; ')[0]}."
            )
        sizes = (row.n_layers, row.n_heads)
        return cls(
            row.id, row.name, stored, *sizes, row.maths_version, refusal, bool(row.triangular)
        )

    @property
    def settings(self) -> Settings:
        if not isinstance(self.stored, Settings):
            raise SettingsError(self.refusal)
        return self.stored

    @property
    def heads(self) -> tuple[int, ...]:
        return self.settings.head_ids(self.n_heads)

    @property
    def weighed_heads(self) -> tuple[int, ...]:
        return self.settings.weighed_heads(self.n_heads)

    @property
    def layout(self) -> Layout:
        return Layout(self.n_layers, self.triangular).of(self.settings.weighting)

    def tensor_bytes(self, lengths: Sequence[int]) -> int:
        """What travels from the attention stage to the solver, for sentences of these lengths."""
        return len(self.weighed_heads) * self.layout.n_bytes(lengths)


def find_run(connection: Connection, name: str) -> RunSpec | None:
    row = name.isprintable() and connection.execute(select(runs).filter_by(name=name)).first()
    return RunSpec.from_row(row) if row else None


def all_runs(connection: Connection) -> list[RunSpec]:
    return [RunSpec.from_row(row) for row in connection.execute(select(runs).order_by(runs.c.id))]


def require_run(connection: Connection, name: str) -> RunSpec:
    if run := find_run(connection, name):
        return run
    names = connection.scalars(select(runs.c.name).order_by(runs.c.id.desc()).limit(8)).all()
    known = f"the latest are {', '.join(names)}" if names else "this database has no runs"
    raise UnknownRunError(f"There is no run {name!r}; {known}.")


def create_run(
    connection: Connection,
    name: str,
    settings: Settings,
    layout: Layout,
    n_heads: int,
    caveat: str | None = None,
    layers: Sequence[int] | None = None,
) -> RunSpec:
    counts = ("total", "done", "failed", "truncated", "tokens_left", "turn")
    rates = ("recent_sentences", "recent_tokens", "recent_seconds")
    statement = insert(runs).values(
        name=name,
        model=settings.model,
        revision=settings.revision,
        n_layers=layout.n_layers,
        triangular=layout.triangular,
        n_heads=n_heads,
        caveat=caveat,
        attention_layers=layers and json.dumps(layers),
        direction=settings.direction,
        settings=json.dumps(settings.to_dict()),
        version=VERSION,
        maths_version=MATHS_VERSION,
        on_cluster=False,
        parts="[]",
        reading=True,
        cancelled=False,
        created_at=Now(),
        progressed_at=Now(),
        **dict.fromkeys(counts + rates, 0),
    )
    connection.execute(statement)
    return require_run(connection, name)


def lock_run(connection: Connection, run_id: int) -> Row[Any]:
    """`read_run`, holding the row. Lock a run's batches first, or not at all."""
    return read_run(connection, run_id, lock=True)


def read_run(connection: Connection, run_id: int, *, lock: bool = False) -> Row[Any]:
    """A run's row, and the time `now`."""
    statement = select(runs, Now().label("now")).where(runs.c.id == run_id)
    row = connection.execute(
        statement.with_for_update(key_share=True) if lock else statement
    ).first()
    if row is None:
        raise RunStoppedError("The run was deleted.")
    return row


def tensor_budget(connection: Connection) -> int:
    """The bytes of tensors that all runs together may have on their way between the stages."""
    return int(connection.execute(select(cluster.c.tensor_budget)).scalar_one())


def change_run(connection: Connection, run_id: int, **values: Any) -> None:
    """Set columns, and mark the run finished exactly when nothing is left to read or to solve."""
    this = update(runs).where(runs.c.id == run_id)
    connection.execute(this.values(values))
    unfinished = runs.c.reading | (runs.c.done + runs.c.failed < runs.c.total)
    finished_at = case((unfinished, None), else_=func.coalesce(runs.c.finished_at, Now()))
    connection.execute(this.values(finished_at=finished_at))


def resume_run(connection: Connection, run_id: int, *, on_cluster: bool = False) -> None:
    """Take up a run again. The time that it lay idle does not count against its rate."""
    this = update(runs).filter_by(id=run_id, finished_at=None).values(progressed_at=Now())
    connection.execute(this.values(cancelled=False, on_cluster=runs.c.on_cluster | on_cluster))


def check_not_cancelled(connection: Connection, run_id: int) -> None:
    if (run := read_run(connection, run_id)).cancelled:
        raise RunStoppedError(f"The run {run.name} was cancelled; the same command resumes it.")


def active_runs(connection: Connection) -> Sequence[Row[Any]]:
    """Those that the cluster is to work on, in the order of their turns."""
    return connection.execute(select(runs).where(_ACTIVE).order_by(runs.c.turn, runs.c.id)).all()


def count_progress(
    connection: Connection, run_id: int, done: int, failed: int, n_tokens: int
) -> None:
    run = lock_run(connection, run_id)
    seconds = max(run.now - run.progressed_at, 0.0)
    fade = math.exp(-seconds / _MEMORY_SECONDS)
    change_run(
        connection,
        run_id,
        done=run.done + done,
        failed=run.failed + failed,
        tokens_left=run.tokens_left - n_tokens,
        recent_sentences=run.recent_sentences * fade + done + failed,
        recent_tokens=run.recent_tokens * fade + n_tokens,
        recent_seconds=run.recent_seconds * fade + seconds,
        progressed_at=run.now,
    )
