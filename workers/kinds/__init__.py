"""The kinds of job. Each is a module of this folder, named as in `RunSpec.kind`.

The local runner and the cluster's workers drive any kind through the same batches.
"""

from importlib import import_module
from typing import Any, Protocol, cast

from attnflow.core.arrays import Floats
from attnflow.core.batches import Batch, ModelOutput
from attnflow.core.options.settings import Settings
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec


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


def kind_of(run: RunSpec) -> JobKind:
    return cast(JobKind, import_module(f"{__name__}.{run.kind}"))
