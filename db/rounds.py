"""One round of an experiment: a hidden child run, which is worked through here or by a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row

from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance
from attnflow.db import control
from attnflow.db.database import Database
from attnflow.db.experiments import Objectives, abandoned_children, add_experiment, errors_in_state
from attnflow.db.provenance import add_provenance
from attnflow.db.queue.grouping import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.db.runs import RunSpec, children_of, lock_run, resume_run, tensor_budget

_IDENTIFYING = ("what", "heads", "token", "round")  # Rounds that differ in these go side by side.
_REPLACED_TOGETHER = ("what",)  # --replace drops the results for all choices of heads.


@dataclass(frozen=True)
class Round:
    database: Database
    parent: RunSpec
    kind: str  # The module in `workers/kinds`.
    settings: Settings  # For the flow networks that it computes.
    options: dict[str, Any]
    sentences: Sequence[int] = ()
    objectives: Objectives | None = None  # In place of the stored ones.
    batch_tokens: int | None = None  # By default, as for a local run.
    call: str | None = None  # The user's command, to be recorded with the run.

    def queue(self) -> dict[int, str]:
        """Leave the sentences for the workers, except those pending or failed since earlier.

        Returns the error of each that has failed.
        """
        while True:
            failures: dict[int, str] = {}
            pending: dict[int, str] = {}
            for child in (earlier := self._submitted(_IDENTIFYING)):
                failures |= self.database.transact(errors_in_state, child.id, "failed", write=False)
                pending |= self.database.transact(errors_in_state, child.id, "pending", write=False)
            new = [n for n in self.sentences if n not in failures and n not in pending]
            if not new or self._submit(new, earlier):
                return {index: failures[index] for index in self.sentences if index in failures}

    def _submit(self, chosen: Sequence[int], earlier: Sequence[Row[Any]]) -> bool:
        """False if another process has submitted the same round meanwhile."""
        child, known = self.add(chosen), {each.id for each in earlier}

        def give_to_the_cluster(connection: Connection) -> bool:
            lock_run(connection, self.parent.id)
            if is_first := all(each.id in known for each in self._alike(connection, _IDENTIFYING)):
                resume_run(connection, child.id, on_cluster=True)
            return is_first

        if not (is_first := self.database.transact(give_to_the_cluster)):
            control.delete_run(self.database, child.id)
        return is_first

    def withdraw(self) -> None:
        """Delete the earlier submissions that this one replaces. Their stored results stay."""
        for child in self._submitted(_REPLACED_TOGETHER):
            control.delete_run(self.database, child.id)

    def withdraw_earlier(self) -> None:
        """Of numbered rounds, delete those before this one."""
        for child in self._submitted(("token",)):
            if RunSpec.from_row(child).options.get("round", 0) < self.options.get("round", 0):
                control.delete_run(self.database, child.id)

    def withdraw_cancelled(self) -> None:
        for child in self._submitted(_IDENTIFYING):
            if child.cancelled:
                control.delete_run(self.database, child.id)

    def _submitted(self, identifying: Sequence[str]) -> list[Row[Any]]:
        return self.database.transact(self._alike, identifying, write=False)

    def _alike(self, connection: Connection, identifying: Sequence[str]) -> list[Row[Any]]:
        """The rows of the cluster's child runs of this kind that agree in these options."""
        same = [*map(self.options.get, identifying)]
        return [
            child
            for child in submitted_rounds(connection, self.parent.id, self.kind)
            if [*map(RunSpec.from_row(child).options.get, identifying)] == same
        ]

    def add(self, chosen: Sequence[int]) -> RunSpec:
        """Create the child run, which no worker takes yet."""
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


def submitted_rounds(connection: Connection, run_id: int, kind: str) -> list[Row[Any]]:
    """The rows of the child runs of that kind that were given to the cluster."""
    return [
        each for each in children_of(connection, run_id) if each.on_cluster and each.kind == kind
    ]
