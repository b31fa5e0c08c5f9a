"""Activation patching over a run's sentences, in two rounds.

The first patches every MLP, and estimates every head from the gradient. An estimate can have the
wrong sign, so the second really patches the heads with the largest means, in every sentence.
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.api.patches import Patches
from attnflow.api.rounds import Round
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
from attnflow.producer.records.counterfactuals import aligned_ids, read_field, require_only_text

_MOST_STEPS = 1000
_BATCH_TOKENS = 128  # Each sentence takes dozens of passes, and a batch is stored only whole.


class Request(NamedTuple):
    field: str
    steps: int
    n_exact: int
    named_heads: list[tuple[int, int]]

    @classmethod
    def checked(cls, run: RunSpec, field: Any, steps: Any, exact: Any, heads: Any) -> Self:
        require_only_text(run.settings)
        if text_fault(field):
            raise SettingsError(f"--counterfactual-field is a field's name; not {field!r}.")
        if (steps := whole_number("steps", steps)) > _MOST_STEPS:
            raise SettingsError(f"--steps is at most {_MOST_STEPS:,}; 5 are usually enough.")
        named = [] if heads is None else parse_heads(heads, run.n_layers, run.n_heads)
        return cls(field.strip(), steps, min(whole_number("exact", exact, 0), 2**31 - 1), named)


@dataclass(kw_only=True)
class Patching(Experiment):
    request: Request

    def patch(self, sample: int | None, seed: int, *, replace: bool) -> Patches:
        """On the cluster, the result has only what is stored so far."""
        chosen = choose_sentences(self.database, self.run, sample, seed, self.request.field)
        pending = self.carry_out(chosen, replace=replace)
        return Patches.read(self.database, self.run, self.failures, pending)

    def first_round(self, sentences: list[int], *, replace: bool = False) -> Round:
        return self._round(self._counterfactuals(sentences) if sentences else {}, replace=replace)

    def next_round(self) -> Round | None:
        """The heads that should be exact and are not, in the sentences that lack any."""
        wanted = self.request.n_exact, self.request.named_heads
        heads, lacking = heads_to_check(self.database, self.run, *wanted)
        if not (sentences := [index for index in lacking if index not in self.failures]):
            return None
        objectives = store.read_objectives(self.database, self.run.id, sentences)
        return self._round(objectives, heads=heads)

    def stored_sentences(self) -> set[int]:
        request = self.request._asdict()
        self.database.transact(store.check_same_request, self.run, request, write=False)
        self.database.transact(store.check_exact_mlps, self.run, write=False)
        return self.database.transact(store.patched_sentences, self.run.id, write=False)

    def forget(self) -> None:
        self.database.create().transact(store.forget_patches, self.run.id)

    def give_up(self, first_error: str) -> NoReturn:
        message = f"No sentence could be patched; of the first, {first_error}."
        if first_error.endswith("is missing"):
            message += f" In this run, {describe_fields(self.database, self.run)}."
        raise SentenceError(message)

    def _round(self, objectives: dict[int, Objective], **more: Any) -> Round:
        options, run = self.request._asdict() | more, self.run
        work = [*objectives], objectives, _BATCH_TOKENS
        return Round(self.database, run, "patch", run.settings, options, *work)

    def _counterfactuals(self, sentences: list[int]) -> dict[int, Objective]:
        """Each sentence's objective, with its counterfactual's tokens."""
        database, run, objectives = self.database, self.run, {}
        reader = ModelSource().tokenizer(run.settings)
        shuffled = database.transact(is_shuffled, run.id, write=False)
        for row in store.read_for_patching(database, run.id, sentences):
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
            if work := Patching(database=database, run=run, request=request).next_round():
                work.queue()
