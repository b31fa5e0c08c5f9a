"""Carrying out an experiment on some of a run's sentences: here, or on the cluster."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.attention.sources import ModelSource
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance, describe_call
from attnflow.core.text.objective import Objective
from attnflow.db import control
from attnflow.db.database import Database
from attnflow.db.experiments import abandoned_children, add_experiment, errors_in_state
from attnflow.db.provenance import add_provenance
from attnflow.db.runs import RunSpec, children_of, resume_run, tensor_budget
from attnflow.errors import DatabaseError, SettingsError
from attnflow.figures.terminal.progress import Progress
from attnflow.helpers.checks import whole_number
from attnflow.producer.batching import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.workers.kinds import kind_of

if TYPE_CHECKING:
    from attnflow.workers.cluster.broker import Broker

_IDENTIFYING = ("what", "heads")  # Experiments that differ in these options go side by side.


def choose_sentences(database: Database, run: RunSpec, sample: int | None, seed: int) -> list[int]:
    """Sample the finished sentences. A larger sample contains a smaller one with the same seed."""
    done = np.array([*database.transact(errors_in_state, run.id, "done", write=False)], int)
    if not len(done):
        raise SettingsError(f"The run {run.name} has no finished sentence; `attnflow wait` for it.")
    if sample is not None:
        random_keys = np.random.default_rng(whole_number("seed", seed, 0)).random(done[-1] + 1)
        done = np.sort(done[np.argsort(random_keys[done])[: whole_number("sample", sample)]])
    return list(done.tolist())


@dataclass(frozen=True)
class Experiment:
    """An experiment, such as a knockout. `run_here` and `submit` return {sentence: error}."""

    database: Database
    parent: RunSpec
    kind: str
    settings: Settings  # For the flow networks that the experiment computes.
    options: dict[str, Any]
    objectives: Mapping[int, Objective] = field(
        default_factory=dict
    )  # In place of the stored ones.

    def run_here(self, chosen: Sequence[int], device: str, progress: bool | None) -> dict[int, str]:
        from attnflow.workers.local.runner import LocalRunner

        planned = replace(self.parent, stored=self.settings, kind=self.kind)
        # The model is loaded first, so that a refusal leaves the database as it is.
        with ModelSource(device).open(kind_of(planned).model_settings(planned)) as model:
            kind_of(planned).check_model(model)
            child = self._add(chosen)
            try:
                with Progress(progress) as shown:
                    LocalRunner(self.database, child, model, shown.solving).work()
                return self.database.transact(errors_in_state, child.id, "failed", write=False)
            finally:
                with suppress(DatabaseError):
                    control.delete_run(self.database, child.id)

    def submit(self, chosen: Sequence[int], broker: "Broker") -> dict[int, str]:
        """Queue the sentences, except those pending or failed in an earlier submission."""
        from attnflow.workers.cluster.dispatcher import Dispatcher

        failures: dict[int, str] = {}
        pending: dict[int, str] = {}
        for child in self._submitted():
            failures |= self.database.transact(errors_in_state, child.id, "failed", write=False)
            pending |= self.database.transact(errors_in_state, child.id, "pending", write=False)
        if new := [index for index in chosen if index not in failures and index not in pending]:
            self.database.transact(partial(resume_run, on_cluster=True), self._add(new).id)
            Dispatcher(self.database, broker).dispatch()
        return {index: failures[index] for index in chosen if index in failures}

    def withdraw(self, *, only_cancelled: bool = False) -> None:
        """Delete earlier submissions of this experiment. Their stored results stay."""
        for child in self._submitted():
            if child.cancelled or not only_cancelled:
                control.delete_run(self.database, child.id)

    def _submitted(self) -> list[Any]:
        """The child runs on the cluster that carry out the same experiment."""
        same = (self.kind, *map(self.options.get, _IDENTIFYING))
        children = self.database.transact(children_of, self.parent.id, write=False)
        return [
            child
            for child in children
            if child.on_cluster
            and (child.kind, *map(RunSpec.from_row(child).options.get, _IDENTIFYING)) == same
        ]

    def _add(self, chosen: Sequence[int]) -> RunSpec:
        planned = replace(self.parent, stored=self.settings)
        budget = self.database.create().transact(tensor_budget, write=False)
        for child_id in self.database.transact(abandoned_children, self.parent.id, write=False):
            control.delete_run(self.database, child_id)
        call = describe_call(
            f"Run.{self.kind}", self.parent.name, self.options | {"sentences": len(chosen)}
        )
        self.database.transact(add_provenance, self.parent.id, Provenance((call,)))
        group = partial(group_by_length, limits=Limits.of(planned, LOCAL_BATCH_TOKENS, budget))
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
