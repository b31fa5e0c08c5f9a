"""Starting, resuming and replacing an experiment on some of a run's sentences."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from attnflow.attention.checkpoints.hub import Pin
from attnflow.attention.sources import ModelSource
from attnflow.db import control
from attnflow.db.database import Database
from attnflow.db.experiments import errors_in_state, sentences_from_field, truncated_sentences
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec
from attnflow.errors import DatabaseError, SentenceError, SettingsError
from attnflow.figures.terminal.progress import Progress
from attnflow.helpers.checks import whole_number
from attnflow.workers.kinds import kind_of

if TYPE_CHECKING:
    from attnflow.attention.forward.model import Model
    from attnflow.workers.cluster.broker import Broker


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


@dataclass(kw_only=True)
class Experiment:
    """One call of a command such as `knockout`. With a `broker`, the work goes to the cluster."""

    database: Database
    run: RunSpec
    device: str = "auto"
    progress: bool | None = None
    broker: "Broker | None" = None
    call: str | None = None  # The user's command.
    failures: dict[int, str] = field(default_factory=dict)  # By sentence, in this call.

    def _usable(self, sentences: list[int]) -> list[int]:
        """Refuse what can be refused before any work. Returns the sentences that may be tested."""
        self._check_model()
        if self.broker:
            self.broker.check()
        self._fail_those_cut_too_soon(sentences)
        return [index for index in sentences if index not in self.failures]

    def _start(self, work: Round) -> None:
        work = replace(work, call=self.call)
        if self.broker:
            from attnflow.workers.cluster.dispatcher import Dispatcher

            self.failures |= work.queue()
            Dispatcher(self.database, self.broker).dispatch()
        else:
            self.failures |= self._run_here(work)

    def _run_here(self, work: Round) -> dict[int, str]:
        """Returns the error of each sentence that has failed."""
        from attnflow.workers.local.runner import LocalRunner

        # The model is loaded first, so that a refusal leaves the database as it is.
        with self._model_for(replace(self.run, stored=work.settings, kind=work.kind)) as model:
            child = work.add(work.sentences)
            try:
                with Progress(self.progress) as shown:
                    show = partial(shown.solving, named="round" in work.options)
                    LocalRunner(self.database, child, model, show).work()
                return self.database.transact(errors_in_state, child.id, "failed", write=False)
            finally:
                with suppress(DatabaseError):
                    control.delete_run(self.database, child.id)

    @contextmanager
    def _model_for(self, planned: RunSpec) -> Iterator["Model"]:
        kind, source = kind_of(planned), ModelSource(self.device)
        with source.open(kind.model_settings(planned), task_head=planned.needs.task_head) as model:
            kind.check_model(model)
            yield model

    def _check_model(self) -> None:
        """Refuse a model with no prediction to test now, and not on a worker."""
        from attnflow.attention.checkpoints.model_info import read_info
        from attnflow.attention.checkpoints.task import require_task, tested_prediction

        if not (settings := self.run.settings).needs_task_head:
            task = read_info(Pin.of(settings)).task
            tested_prediction(settings, require_task(task, settings.model))

    def _fail_those_cut_too_soon(self, sentences: list[int]) -> None:
        """A prediction is only tested on all of the text that the model can read."""
        unread = self.database.transact(truncated_sentences, self.run.id, write=False)
        if cut := [index for index in sentences if index in unread]:
            reader = ModelSource().tokenizer(self.run.settings)
            for index in cut:
                try:
                    reader.require_all_that_fits(unread[index])
                except SentenceError as error:
                    self.failures[index] = f"{error} in a new run"


class SentenceBySentence(Experiment, ABC):
    """An experiment in which each sentence has results of its own, so that more can be added."""

    @abstractmethod
    def first_round(self, sentences: list[int], *, replace: bool = False) -> Round:
        """The work for these sentences. Any that cannot be tested go to `failures` instead."""

    def next_round(self) -> Round | None:
        """Any work that follows from the results that are stored."""
        return None

    @abstractmethod
    def stored_sentences(self) -> set[int]:
        """Those that are through the first round. Refuses results of other options."""

    @abstractmethod
    def forget(self) -> None:
        """Delete the stored results."""

    @abstractmethod
    def give_up(self, first_error: str) -> NoReturn:
        """Raise the error for when every sentence has failed."""

    def carry_out(self, chosen: list[int], *, replace: bool) -> int:
        """Do or submit what is left. Returns how many sentences the cluster has yet to finish."""
        self.database.check_writable()
        self.first_round([]).withdraw_cancelled()
        if replace:
            self._begin(chosen, chosen, replace=True)
        pending = self._advance(chosen)
        while pending and not self.broker:  # Another command has replaced the results meanwhile.
            pending = self._advance(chosen)
        return len(pending)

    def _advance(self, chosen: list[int]) -> list[int]:
        """Start what is left of each round. Returns the sentences that are not finished."""
        if untested := self._untested(chosen):
            self._begin(untested, chosen, replace=False)
        if untested := self._untested(chosen):
            return untested
        if not (following := self.next_round()):
            return []
        following.withdraw_cancelled()
        self._start(following)
        unfinished = self.next_round()
        return self._untested(chosen) or ([*unfinished.sentences] if unfinished else [])

    def _untested(self, chosen: list[int]) -> list[int]:
        known = self.stored_sentences()
        return [index for index in chosen if index not in known and index not in self.failures]

    def _begin(self, sentences: list[int], chosen: list[int], *, replace: bool) -> None:
        usable = self._usable(sentences)
        # On this machine, the old results stay until the round stores its first new ones.
        work = self.first_round(usable, replace=replace and not self.broker)
        if work.sentences:
            if replace:
                work.withdraw()
            if replace and self.broker:
                self.forget()
            self._start(work)
        if self.failures.keys() >= {*chosen}:
            self.give_up(next(iter(self.failures.values())))
