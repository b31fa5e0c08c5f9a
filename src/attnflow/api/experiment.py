"""Carrying out an experiment on some of a run's sentences: here, or on the cluster."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.attention.checkpoints.hub import Pin
from attnflow.attention.sources import ModelSource
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance, describe_call
from attnflow.core.text.objective import Objective
from attnflow.db import control
from attnflow.db.database import Database
from attnflow.db.experiments import (
    abandoned_children,
    add_experiment,
    errors_in_state,
    sentences_from_field,
    truncated_sentences,
)
from attnflow.db.provenance import add_provenance
from attnflow.db.runs import RunSpec, children_of, resume_run, tensor_budget
from attnflow.errors import DatabaseError, SentenceError, SettingsError
from attnflow.figures.terminal.progress import Progress
from attnflow.helpers.checks import whole_number
from attnflow.producer.batching import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.workers.kinds import kind_of

if TYPE_CHECKING:
    from attnflow.workers.cluster.broker import Broker

_IDENTIFYING = ("what", "heads")  # Experiments that differ in these options go side by side.
_REPLACED_TOGETHER = ("what",)  # --replace drops the results for all choices of heads.


def choose_sentences(
    database: Database, run: RunSpec, sample: int | None, seed: int, but_field: str | None = None
) -> list[int]:
    """Sample the finished sentences. A larger sample contains a smaller one with the same seed.

    Where a record has several texts, those from `but_field` are left out.
    """
    done = np.array([*database.transact(errors_in_state, run.id, "done", write=False)], int)
    if not len(done):
        raise SettingsError(f"The run {run.name} has no finished sentence; `attnflow wait` for it.")
    if but_field:
        left_out = database.transact(sentences_from_field, run.id, but_field, write=False)
        if not len(done := done[~np.isin(done, [*left_out])]):
            raise SettingsError(f"{but_field} holds the texts of {run.name}; name another field.")
    if sample is not None:
        random_keys = np.random.default_rng(whole_number("seed", seed, 0)).random(done[-1] + 1)
        done = np.sort(done[np.argsort(random_keys[done])[: whole_number("sample", sample)]])
    return list(done.tolist())


def check_model(settings: Settings) -> None:
    """Refuse a model with no prediction to test now, and not on a worker."""
    from attnflow.attention.checkpoints.model_info import read_info
    from attnflow.attention.checkpoints.task import require_task, tested_prediction

    if not settings.needs_task_head:
        task = read_info(Pin.of(settings)).task
        tested_prediction(settings, require_task(task, settings.model))


def cut_too_soon(database: Database, run: RunSpec, chosen: Sequence[int]) -> dict[int, str]:
    """The error of each of these sentences that was cut where the model could have read on."""
    unread, failures = database.transact(truncated_sentences, run.id, write=False), {}
    if cut := [index for index in chosen if index in unread]:
        reader = ModelSource().tokenizer(run.settings)
        for index in cut:
            try:
                reader.require_all_that_fits(unread[index])
            except SentenceError as error:
                failures[index] = f"{error} in a new run"
    return failures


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
    batch_tokens: int | None = None  # By default, as for a local run.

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
        """`queue` the sentences, and send their first jobs at once."""
        from attnflow.workers.cluster.dispatcher import Dispatcher

        failures = self.queue(chosen)
        Dispatcher(self.database, broker).dispatch()
        return failures

    def queue(self, chosen: Sequence[int]) -> dict[int, str]:
        """Leave the sentences for the workers, except those pending or failed since earlier."""
        failures: dict[int, str] = {}
        pending: dict[int, str] = {}
        for child in self._submitted():
            failures |= self.database.transact(errors_in_state, child.id, "failed", write=False)
            pending |= self.database.transact(errors_in_state, child.id, "pending", write=False)
        if new := [index for index in chosen if index not in failures and index not in pending]:
            self.database.transact(partial(resume_run, on_cluster=True), self._add(new).id)
        return {index: failures[index] for index in chosen if index in failures}

    def withdraw(self, *, only_cancelled: bool = False) -> None:
        """Delete earlier submissions of this experiment. Their stored results stay."""
        for child in self._submitted(_IDENTIFYING if only_cancelled else _REPLACED_TOGETHER):
            if child.cancelled or not only_cancelled:
                control.delete_run(self.database, child.id)

    def _submitted(self, identifying: Sequence[str] = _IDENTIFYING) -> list[Any]:
        """The child runs on the cluster that carry out the same experiment."""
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
        call = describe_call(
            f"Run.{self.kind}", self.parent.name, self.options | {"sentences": len(chosen)}
        )
        self.database.transact(add_provenance, self.parent.id, Provenance((call,)))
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
