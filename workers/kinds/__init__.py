"""The kinds of job. Each is a module of this folder, named as in `RunSpec.kind`.

The local runner and the cluster's workers drive any kind through the same batches.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol, cast

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.options.settings import Settings
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.experiments import errors_in_state
from attnflow.db.images import showing_images
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec, children_of, read_run


class JobKind(Protocol):
    def model_settings(self, run: RunSpec) -> Settings:
        """The settings that say which model to load, and with which output head."""

    def check_model(self, model: Any) -> None:
        """Raise `ModelError` if the loaded model cannot do this kind of work."""

    def on_model(self, model: Any, run: RunSpec, batch: Batch) -> ModelOutput:
        """The part of a batch's work that needs the model. If it raises, the batch is split."""

    def on_cpu(self, run: RunSpec, batch: Batch, part: int, tensor: Floats) -> Any:
        """The CPU job for one of `run.parts`. A kind with no CPU jobs leaves this out."""

    def write(self, database: Database, run: RunSpec, connection: Any, results: Any) -> None:
        """Store the results of `on_model`, or a list of those of `on_cpu`. The batch is locked."""

    def next_round(
        self, database: Database, parent: RunSpec, options: Row, failures: Mapping[int, str]
    ) -> Round | None:
        """The work that follows from an experiment's stored results, after a round with these
        options. The main kind leaves this out.
        """


def kind_of(run: RunSpec) -> JobKind:
    return cast(JobKind, import_module(f"{__name__}.{run.kind}"))


def run_model(database: Database, model: Any, run: RunSpec, batch: Batch) -> ModelOutput:
    """The kind's `on_model`, with the batch's images at hand."""
    with showing_images(database, run, batch.sentences):
        return kind_of(run).on_model(model, run, batch)


def queue_next_rounds(database: Database, run_id: int) -> bool:
    """Give the workers what follows from a run's submitted rounds, for each kind whose rounds are
    all finished. Returns whether any experiment has work left that is not cancelled.
    """
    with database.read() as connection:
        if (parent := RunSpec.from_row(read_run(connection, run_id))).refusal:
            return False
        submitted = [child for child in children_of(connection, run_id) if child.on_cluster]
    busy = {child.kind for child in submitted if child.finished_at is None}
    has_work = any(child.finished_at is None and not child.cancelled for child in submitted)
    for child in (RunSpec.from_row(each) for each in submitted if each.kind not in busy):
        failures = database.transact(errors_in_state, child.id, "failed", write=False)
        if work := kind_of(child).next_round(database, parent, child.options, failures):
            has_work |= len(work.queue()) < len(work.sentences)
            work.withdraw_earlier()
    return has_work
