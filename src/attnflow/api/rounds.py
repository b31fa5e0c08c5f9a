"""One round of an experiment: a hidden child run, which is worked through here or by a cluster."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from attnflow.attention.sources import ModelSource
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance
from attnflow.core.text.objective import Objective
from attnflow.db import control
from attnflow.db.database import Database
from attnflow.db.experiments import abandoned_children, add_experiment, errors_in_state
from attnflow.db.provenance import add_provenance
from attnflow.db.runs import RunSpec, children_of, resume_run, tensor_budget
from attnflow.errors import DatabaseError
from attnflow.figures.terminal.progress import Progress
from attnflow.producer.batching import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.workers.kinds import kind_of

_IDENTIFYING = ("what", "heads")  # Rounds that differ in these options go side by side.
_REPLACED_TOGETHER = ("what",)  # --replace drops the results for all choices of heads.


@dataclass(frozen=True)
class Round:
    """`run_here` and `queue` return the error of each sentence that has failed."""

    database: Database
    parent: RunSpec
    kind: str  # The module in `workers/kinds`.
    settings: Settings  # For the flow networks that it computes.
    options: dict[str, Any]
    sentences: Sequence[int] = ()
    objectives: Mapping[int, Objective] = field(default_factory=dict)  # In place of stored ones.
    batch_tokens: int | None = None  # By default, as for a local run.
    call: str | None = None  # The user's command, to be recorded with the run.

    def run_here(self, device: str, progress: bool | None) -> dict[int, str]:
        from attnflow.workers.local.runner import LocalRunner

        planned = replace(self.parent, stored=self.settings, kind=self.kind)
        kind = kind_of(planned)
        # The model is loaded first, so that a refusal leaves the database as it is.
        source, settings = ModelSource(device), kind.model_settings(planned)
        with source.open(settings, task_head=planned.needs.task_head) as model:
            kind.check_model(model)
            child = self._add(self.sentences)
            try:
                with Progress(progress) as shown:
                    LocalRunner(self.database, child, model, shown.solving).work()
                return self.database.transact(errors_in_state, child.id, "failed", write=False)
            finally:
                with suppress(DatabaseError):
                    control.delete_run(self.database, child.id)

    def queue(self) -> dict[int, str]:
        """Leave the sentences for the workers, except those pending or failed since earlier."""
        failures: dict[int, str] = {}
        pending: dict[int, str] = {}
        for child in self._submitted(_IDENTIFYING):
            failures |= self.database.transact(errors_in_state, child.id, "failed", write=False)
            pending |= self.database.transact(errors_in_state, child.id, "pending", write=False)
        if new := [n for n in self.sentences if n not in failures and n not in pending]:
            self.database.transact(partial(resume_run, on_cluster=True), self._add(new).id)
        return {index: failures[index] for index in self.sentences if index in failures}

    def withdraw(self) -> None:
        """Delete the earlier submissions that this one replaces. Their stored results stay."""
        for child in self._submitted(_REPLACED_TOGETHER):
            control.delete_run(self.database, child.id)

    def withdraw_cancelled(self) -> None:
        for child in self._submitted(_IDENTIFYING):
            if child.cancelled:
                control.delete_run(self.database, child.id)

    def _submitted(self, identifying: Sequence[str]) -> list[Any]:
        """The rows of the cluster's child runs of this kind that agree in these options."""
        same = (self.kind, *map(self.options.get, identifying))
        children = self.database.transact(children_of, self.parent.id, write=False)
        return [
            child
            for child in children
            if child.on_cluster
            and (child.kind, *map(RunSpec.from_row(child).options.get, identifying)) == same
        ]

    def _add(self, chosen: Sequence[int]) -> RunSpec:
        planned = replace(self.parent, stored=self.settings)
        budget = self.database.create().transact(tensor_budget, write=False)
        for child_id in self.database.transact(abandoned_children, self.parent.id, write=False):
            control.delete_run(self.database, child_id)
        if self.call:
            self.database.transact(add_provenance, self.parent.id, Provenance((self.call,)))
        limits = Limits.of(planned, self.batch_tokens or LOCAL_BATCH_TOKENS, budget)
        group = partial(group_by_length, limits=limits)
        return add_experiment(
            self.database,
            self.parent,
            self.kind,
            planned.network,
            self.options,
            chosen,
            group,
            self.objectives,
        )
