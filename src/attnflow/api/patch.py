"""Activation patching over a run's sentences, in two rounds.

The first patches every MLP, and estimates every head from the gradient. An estimate can have the
wrong sign, so the second really patches the heads with the largest means, in every sentence.
"""

import json
from dataclasses import dataclass, field
from dataclasses import replace as with_changes
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from attnflow.api.experiment import Experiment, check_model, choose_sentences, cut_too_soon
from attnflow.api.patches import Patches
from attnflow.attention.sources import ModelSource
from attnflow.core.network.removal import parse_heads
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import stored_encoding, text_fault
from attnflow.db import patches as store
from attnflow.db.database import Database
from attnflow.db.read.groups import describe_fields
from attnflow.db.read.patched import heads_to_check
from attnflow.db.read.texts import is_shuffled, read_word_order
from attnflow.db.runs import RunSpec, children_of
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import whole_number
from attnflow.producer.records.counterfactuals import aligned_ids, read_field

if TYPE_CHECKING:
    from attnflow.workers.cluster.broker import Broker

_MOST_STEPS = 1000
_BATCH_TOKENS = 128  # Each sentence takes dozens of passes, and a batch is stored only whole.


class Request(NamedTuple):
    field: str
    steps: int
    n_exact: int
    named_heads: list[tuple[int, int]]

    @classmethod
    def checked(cls, run: RunSpec, field: Any, steps: Any, exact: Any, heads: Any) -> Self:
        if text_fault(field):
            raise SettingsError(f"--counterfactual-field is a field's name; not {field!r}.")
        if (steps := whole_number("steps", steps)) > _MOST_STEPS:
            raise SettingsError(f"--steps is at most {_MOST_STEPS:,}; 5 are usually enough.")
        named = [] if heads is None else parse_heads(heads, run.n_layers, run.n_heads)
        return cls(field.strip(), steps, min(whole_number("exact", exact, 0), 2**31 - 1), named)


@dataclass
class Patching:
    """One call. With a `broker`, the work goes to the cluster."""

    database: Database
    run: RunSpec
    request: Request
    device: str = "auto"
    progress: bool | None = None
    broker: "Broker | None" = None
    failures: dict[int, str] = field(default_factory=dict)

    def carry_out(self, sample: int | None, seed: int, *, replace: bool) -> Patches:
        """On the cluster, the result has only what is stored so far."""
        database, run, counterfactual = self.database, self.run, self.request.field
        chosen = choose_sentences(database, run, sample, seed, but_field=counterfactual)
        database.check_writable()
        self._experiment().withdraw(only_cancelled=True)
        if replace:
            self._first_round(chosen, replace=True)
            self._require_any(chosen)
        pending = self._advance(chosen)
        while pending and not self.broker:  # Another command has replaced the patches meanwhile.
            pending = self._advance(chosen)
        return Patches.read(database, run, self.failures, len(pending))

    def _advance(self, chosen: list[int]) -> list[int]:
        """Do or submit what is left of each round. Returns the sentences that are not finished."""
        if unpatched := self._unpatched(chosen):
            self._first_round(unpatched, replace=False)
            self._require_any(chosen)
        if unpatched := self._unpatched(chosen):
            return unpatched
        if experiment := self.second_round():
            experiment.withdraw(only_cancelled=True)
            self._start(experiment)
        return self._unpatched(chosen) or self._unchecked()[1]

    def _require_any(self, chosen: list[int]) -> None:
        if self.failures.keys() >= {*chosen}:
            first, fields = next(iter(self.failures.values())), ""
            if first.endswith("is missing"):
                fields = f" In this run, {describe_fields(self.database, self.run)}."
            raise SentenceError(f"No sentence could be patched; of the first, {first}.{fields}")

    def _unpatched(self, chosen: list[int]) -> list[int]:
        request = self.request._asdict()
        self.database.transact(store.check_same_request, self.run, request, write=False)
        self.database.transact(store.check_exact_mlps, self.run, write=False)
        known = self.database.transact(store.patched_sentences, self.run.id, write=False)
        return [index for index in chosen if index not in known and index not in self.failures]

    def _first_round(self, sentences: list[int], *, replace: bool) -> None:
        check_model(self.run.settings)
        if self.broker:
            self.broker.check()
        self.failures |= cut_too_soon(self.database, self.run, sentences)
        if not (objectives := self._counterfactuals(sentences)):
            return
        if replace:
            self._experiment().withdraw()
        if replace and self.broker:  # Locally, the old rows stay until there are new ones.
            self.database.create().transact(store.forget_patches, self.run.id)
        experiment = self._experiment(replace=replace and not self.broker)
        self._start(with_changes(experiment, objectives=objectives))

    def second_round(self) -> Experiment | None:
        """None if nothing is left of it."""
        heads, sentences = self._unchecked()
        if not sentences:
            return None
        objectives = store.read_objectives(self.database, self.run.id, sentences)
        return with_changes(self._experiment(heads=heads), objectives=objectives)

    def _unchecked(self) -> tuple[list[list[int]], list[int]]:
        """The heads that should be exact and are not, and the sentences that lack any."""
        wanted = self.request.n_exact, self.request.named_heads
        heads, sentences = heads_to_check(self.database, self.run, *wanted)
        return heads, [index for index in sentences if index not in self.failures]

    def _experiment(self, **more: Any) -> Experiment:
        options = self.request._asdict() | more
        about = self.database, self.run, "patch", self.run.settings
        return Experiment(*about, options, batch_tokens=_BATCH_TOKENS)

    def _start(self, experiment: Experiment) -> None:
        sentences = [*experiment.objectives]
        if self.broker:
            self.failures |= experiment.submit(sentences, self.broker)
        else:
            self.failures |= experiment.run_here(sentences, self.device, self.progress)

    def _counterfactuals(self, sentences: list[int]) -> dict[int, Objective]:
        """Each sentence's objective, with its counterfactual's tokens."""
        database, run, objectives = self.database, self.run, {}
        reader = ModelSource().tokenizer(run.settings)
        shuffled = database.transact(is_shuffled, run.id, write=False)
        usable = [index for index in sentences if index not in self.failures]
        for row in store.read_for_patching(database, run.id, usable):
            order: list[int] = []
            if shuffled:
                order = database.transact(read_word_order, run.id, row.sentence, write=False)
            try:
                other = read_field(row.meta, self.request.field)
                context = json.loads(row.context or row.meta)
                own = stored_encoding(row.encoding, row.n_tokens)
                ids = aligned_ids(reader, other, own, row.answer, context, order)
            except SentenceError as error:
                self.failures[row.sentence] = str(error)
            else:
                objective = Objective.from_json(row.objective)
                objectives[row.sentence] = objective._replace(counterfactual=ids)
        return objectives


def queue_second_rounds(database: Database, run: RunSpec) -> None:
    """Give the workers the checks that follow from the first rounds that they have finished."""
    for child in map(RunSpec.from_row, database.transact(children_of, run.id, write=False)):
        if child.kind == "patch" and "named_heads" in child.options:
            request = Request(*(child.options[name] for name in Request._fields))
            if experiment := Patching(database, run, request).second_round():
                experiment.queue([*experiment.objectives])
