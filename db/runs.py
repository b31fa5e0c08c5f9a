"""Runs: finding and creating them, and keeping their counts."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row, bindparam, case, func, insert, select, update

from attnflow.core.job_kinds import FLOWS, JOB_KINDS, Needs
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.stages import Stage
from attnflow.core.text.records import Encoding
from attnflow.db.columns import Now
from attnflow.db.schema.tables import cluster, runs
from attnflow.errors import RunStoppedError, SettingsError, UnknownRunError, first_line
from attnflow.version import MATHS_VERSION, VERSION

# The present rate, and what limits it, are averages over about this many seconds.
_MEMORY_SECONDS, _LIMITS_MEMORY_SECONDS = 60.0, 600.0

OWN_RUNS = runs.c.parent_id.is_(None)  # Leaves out the hidden child runs of experiments.
_ACTIVE = runs.c.on_cluster & ~runs.c.cancelled & runs.c.finished_at.is_(None)

# Built once, because building a statement takes longer than running it.
_THIS = runs.c.id == bindparam("run")
_READ, _CHANGE = select(runs, Now().label("now")).where(_THIS), update(runs).where(_THIS)
_LOCK = _READ.with_for_update(key_share=True)
_UNFINISHED = runs.c.reading | (runs.c.done + runs.c.failed < runs.c.total)
_MARK_FINISHED = _CHANGE.values(
    finished_at=case(
        (_UNFINISHED, None),
        (runs.c.in_files, runs.c.finished_at),  # It ends once its last results are filed.
        else_=func.coalesce(runs.c.finished_at, Now()),
    )
)
_BUDGET = select(cluster.c.tensor_budget)
_READ_ACTIVE = select(runs).where(_ACTIVE).order_by(runs.c.turn, runs.c.id)


@dataclass(frozen=True)
class RunSpec:
    """What never changes about a run."""

    id: int
    name: str
    stored: Settings | dict[str, Any]  # The raw dict if they came from a newer version.
    n_layers: int
    n_heads: int
    maths_version: int
    refusal: str | None = None  # In that case, the message that asks for an upgrade.
    triangular: bool = False
    in_files: bool = False
    # An experiment, such as a knockout, is a hidden child run with a copy of the chosen sentences.
    kind: str = FLOWS
    parent_id: int | None = None
    options: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        stored, refusal = json.loads(row.settings), None
        try:
            # Formats 1 and 2 had no such option, and added no start token.
            stored = Settings.from_options(**{"start_token": False} | stored)
        except SettingsError as error:
            refusal = (
                f"The run {row.name} needs a newer attnflow than {VERSION}; upgrade. "
                f"{first_line(error).partition('; ')[0]}."
            )
        network = (row.n_layers, row.n_heads, maths_of(row), refusal, bool(row.triangular))
        child = (row.kind or FLOWS, row.parent_id, json.loads(row.options or "{}"))
        return cls(row.id, row.name, stored, *network, bool(row.in_files), *child)

    @property
    def settings(self) -> Settings:
        if not isinstance(self.stored, Settings):
            raise SettingsError(self.refusal)
        return self.stored

    @cached_property
    def network(self) -> NetworkSpec:
        return NetworkSpec(self.settings, self.n_layers, self.n_heads, self.triangular)

    @property
    def heads(self) -> tuple[int, ...]:
        return self.network.heads

    @property
    def needs(self) -> Needs:
        return JOB_KINDS[self.kind]

    @property
    def parts(self) -> tuple[int, ...]:
        """The heads that get a CPU job in each batch."""
        return self.heads if self.needs.cpu_jobs else ()

    def tensor_bytes(self, encodings: Sequence[Encoding]) -> int:
        """The size of the tensors that go from the GPU job to the CPU jobs."""
        return self.network.tensor_bytes(encodings) if self.parts else 0


NO_SENTENCE = -1  # For a list that must not be empty, as in SQL.


class Scope(NamedTuple):
    """All that a query reads. It spares a database with files from opening the rest."""

    run: RunSpec
    sentences: Sequence[int] | None = None
    only_done: bool = False


def has_work_left(row: Row[Any]) -> bool:
    return bool(row.reading or row.done + row.failed < row.total)


def maths_of(row: Row[Any]) -> int:
    """The latest mathematics that gives a run's numbers. Version 4 corrected explanations, chats,
    spans and joint networks. An experiment only reads its parent's stored tokens.
    """
    if row.maths_version != 3:
        return int(row.maths_version)
    had = json.loads(row.settings)
    corrected = (
        had["weights"] != "attention" or had["chat"] or had["spans"] or had["heads"] == "joint"
    )
    return 3 if corrected and row.parent_id is None else 4


def find_run(connection: Connection, name: str) -> RunSpec | None:
    named = select(runs).filter_by(name=name).where(OWN_RUNS)
    row = name.isprintable() and connection.execute(named).first()
    return RunSpec.from_row(row) if row else None


def all_runs(connection: Connection) -> list[RunSpec]:
    rows = connection.execute(select(runs).where(OWN_RUNS).order_by(runs.c.id))
    return [RunSpec.from_row(row) for row in rows]


def require_run(connection: Connection, name: str) -> RunSpec:
    if run := find_run(connection, name):
        return run
    latest = select(runs.c.name).where(OWN_RUNS).order_by(runs.c.id.desc()).limit(8)
    names = connection.scalars(latest).all()
    known = f"the latest are {', '.join(names)}" if names else "this database has no runs"
    raise UnknownRunError(f"There is no run {name!r}; {known}.")


def create_run(
    connection: Connection,
    name: str,
    network: NetworkSpec,
    *,
    on_cluster: bool = False,
    **columns: Any,
) -> RunSpec:
    settings = network.settings
    counts = ("total", "done", "failed", "truncated", "tokens_left", "turn")
    rates = ("recent_sentences", "recent_tokens", "recent_seconds")
    statement = insert(runs).values(
        name=name,
        model=settings.model,
        revision=settings.revision,
        n_layers=network.n_layers,
        triangular=network.causal,
        n_heads=network.n_heads,
        direction=settings.direction,
        settings=json.dumps(settings.to_dict()),
        version=VERSION,
        maths_version=MATHS_VERSION,
        on_cluster=on_cluster,
        parts="[]",
        reading=True,
        cancelled=False,
        created_at=Now(),
        progressed_at=Now(),
        **dict.fromkeys(counts + rates, 0),
        **columns,
    )
    connection.execute(statement)
    return RunSpec.from_row(connection.execute(select(runs).filter_by(name=name)).one())


def lock_run(connection: Connection, run_id: int) -> Row[Any]:
    """Read and lock a run's row. To avoid deadlock, lock any of its batches before this."""
    return read_run(connection, run_id, lock=True)


def read_run(connection: Connection, run_id: int, *, lock: bool = False) -> Row[Any]:
    """A run's row, with the database's current time as `now`."""
    row = connection.execute(_LOCK if lock else _READ, {"run": run_id}).first()
    if row is None:
        raise RunStoppedError("The run was deleted.")
    return row


def tensor_budget(connection: Connection) -> int:
    """The most bytes of tensors that may be between GPU and CPU jobs, over all runs."""
    return int(connection.execute(_BUDGET).scalar_one())


def change_run(connection: Connection, run_id: int, **values: Any) -> None:
    """Set columns, and mark the run finished exactly when nothing is left to read or to solve."""
    connection.execute(_CHANGE, values | {"run": run_id})
    connection.execute(_MARK_FINISHED, {"run": run_id})


def resume_run(connection: Connection, run_id: int, *, on_cluster: bool = False) -> None:
    """Continue a run. The time that it was idle does not count against its rate."""
    this = update(runs).filter_by(id=run_id, finished_at=None).values(progressed_at=Now())
    connection.execute(this.values(cancelled=False, on_cluster=runs.c.on_cluster | on_cluster))


def check_not_cancelled(connection: Connection, run_id: int) -> None:
    if (run := read_run(connection, run_id)).cancelled:
        raise RunStoppedError(f"The run {run.name} was cancelled; the same command resumes it.")


def children_of(connection: Connection, run_id: int) -> Sequence[Row[Any]]:
    return connection.execute(select(runs).filter_by(parent_id=run_id).order_by(runs.c.id)).all()


def active_runs(connection: Connection) -> Sequence[Row[Any]]:
    """The cluster's unfinished runs, starting with the one whose turn is next."""
    return connection.execute(_READ_ACTIVE).all()


def count_progress(
    connection: Connection, run_id: int, done: int, failed: int, n_tokens: int, limit: Stage | None
) -> None:
    """`limit` is the stage that has held the run back since its last progress, if that is known."""
    run = lock_run(connection, run_id)
    seconds = max(run.now - run.progressed_at, 0.0)
    fade = math.exp(-seconds / _MEMORY_SECONDS)
    kept = math.exp(-seconds / _LIMITS_MEMORY_SECONDS)
    limits = {stage: kept * each for stage, each in json.loads(run.limits or "{}").items()}
    if limit:
        limits[limit] = limits.get(limit, 0) + seconds
    change_run(
        connection,
        run_id,
        limits=json.dumps(limits),
        done=run.done + done,
        failed=run.failed + failed,
        tokens_left=run.tokens_left - n_tokens,
        recent_sentences=run.recent_sentences * fade + done + failed,
        recent_tokens=run.recent_tokens * fade + n_tokens,
        recent_seconds=run.recent_seconds * fade + seconds,
        progressed_at=run.now,
    )
