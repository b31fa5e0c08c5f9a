"""Activation patching over a run's sentences, in two rounds.

The first patches every MLP, and estimates every head from the gradient. An estimate can have the
wrong sign, so the second really patches the heads with the largest means, in every sentence.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from attnflow.api.counterfactuals import checked_field, none_usable, with_counterfactuals
from attnflow.api.experiment import SentenceBySentence, choose_sentences
from attnflow.api.patches import Patches
from attnflow.core.network.removal import parse_heads
from attnflow.db import patches as store
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec
from attnflow.errors import SettingsError
from attnflow.helpers.checks import whole_number
from attnflow.workers.kinds import patch as kind

_MOST_STEPS = 1000


class Request(NamedTuple):
    field: str
    steps: int
    n_exact: int
    named_heads: list[tuple[int, int]]

    @classmethod
    def checked(cls, run: RunSpec, field: Any, steps: Any, exact: Any, heads: Any) -> Self:
        field = checked_field(run, field)
        if (steps := whole_number("steps", steps)) > _MOST_STEPS:
            raise SettingsError(f"--steps is at most {_MOST_STEPS:,}; 5 are usually enough.")
        named = [] if heads is None else parse_heads(heads, run.n_layers, run.n_heads)
        return cls(field, steps, min(whole_number("exact", exact, 0), 2**31 - 1), named)


@dataclass(kw_only=True)
class Patching(SentenceBySentence):
    request: Request

    def patch(self, sample: int | None, seed: int, *, replace: bool) -> Patches:
        """On the cluster, the result has only what is stored so far."""
        chosen = choose_sentences(self.database, self.run, sample, seed, self.request.field)
        pending = self.carry_out(chosen, replace=replace)
        return Patches.read(self.database, self.run, self.failures, pending)

    def first_round(self, sentences: list[int], *, replace: bool = False) -> Round:
        database, run, field = self.database, self.run, self.request.field
        paired = with_counterfactuals(database, run, field, sentences, self.failures)
        objectives = {each.sentence: each.objective for each in paired}
        options = self.request._asdict() | {"replace": replace}
        work = [*objectives], lambda _: objectives, kind.BATCH_TOKENS
        return Round(database, run, "patch", run.settings, options, *work)

    def next_round(self) -> Round | None:
        return kind.next_round(self.database, self.run, self.request._asdict(), self.failures)

    def stored_sentences(self) -> set[int]:
        request = self.request._asdict()
        self.database.transact(store.check_same_request, self.run, request, write=False)
        self.database.transact(store.check_exact_mlps, self.run, write=False)
        return self.database.transact(store.patched_sentences, self.run.id, write=False)

    def forget(self) -> None:
        self.database.create().transact(store.forget_patches, self.run.id)

    def give_up(self, first_error: str) -> NoReturn:
        raise none_usable(self.database, self.run, first_error)
