"""Testing a run's findings on the model, by removing what its flows say matters."""

from dataclasses import dataclass
from dataclasses import replace as with_changes
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from attnflow.api.experiment import SentenceBySentence, choose_sentences
from attnflow.api.knockouts import Knockouts
from attnflow.core.network.removal import CHOSEN_HEADS, KNOCKOUTS, parse_heads
from attnflow.core.options.scores import DEFAULT_SAMPLES
from attnflow.core.options.settings import Settings
from attnflow.db import knockouts as store
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import one_of, whole_number


class Request(NamedTuple):
    what: str
    top: int | None
    heads: list[tuple[int, int]]  # Only for `CHOSEN_HEADS`.

    @classmethod
    def checked(cls, run: RunSpec, what: str, top: int | None, heads: Any) -> Self:
        if heads is not None:
            named = parse_heads(heads, run.n_layers, run.n_heads)
            if top is not None or what not in ("route", "heads"):
                raise SettingsError("--heads says what to remove; leave out --what and --top.")
            return cls(CHOSEN_HEADS, None, named)
        default = KNOCKOUTS[one_of("what", what, KNOCKOUTS)]
        if top is not None and default is None:
            raise SettingsError(f"--what {what} is removed whole; leave out --top.")
        return cls(what, default if top is None else whole_number("top", top), [])


@dataclass(kw_only=True)
class KnockingOut(SentenceBySentence):
    request: Request

    def knock_out(self, sample: int | None, seed: int, *, replace: bool) -> Knockouts:
        """On the cluster, the result has only what is stored so far."""
        run, what = self.run, self.request.what
        chosen = choose_sentences(self.database, run, sample, seed)
        pending = self.carry_out(chosen, replace=replace)
        stored = self.database.transact(store.read_knockouts, run.id, what, write=False)
        asked = np.isin(stored.sentence, chosen)
        if self.request.heads:
            asked &= np.isin(stored.rank, self._ranks)
        return Knockouts(what, stored.where(asked), self.failures, pending)

    def first_round(self, sentences: list[int], *, replace: bool = False) -> Round:
        what, top, heads = self.request
        options: dict[str, Any] = {"what": what, "top": top, "replace": replace}
        if heads:
            options["heads"] = [*map(list, heads)]
        settings = _settings(self.run, what)
        return Round(self.database, self.run, "knockout", settings, options, sentences)

    def stored_sentences(self) -> set[int]:
        asked = self.run, self.request.what, self.request.top, self._ranks or [0]
        return self.database.transact(store.knocked_out, *asked, write=False)

    def forget(self) -> None:
        self.database.create().transact(store.forget_knockouts, self.run.id, self.request.what)

    def give_up(self, first_error: str) -> NoReturn:
        raise SentenceError(f"No sentence could be tested; of the first, {first_error}.")

    @property
    def _ranks(self) -> list[int]:
        """A chosen head is stored with its number as its rank."""
        return [layer * self.run.n_heads + head for layer, head in self.request.heads]


def _settings(run: RunSpec, what: str) -> Settings:
    """A knockout needs the flows again and a score only to rank spans. To rank real heads, it
    needs a joint network.
    """
    if what == "spans":
        if not run.settings.spans:
            raise SettingsError(f"The run {run.name} has no spans; make one with --preset cite.")
        first = [run.settings.signed_score] if run.settings.signed_score else run.settings.scores
        samples = run.settings.samples if "shapley" in first[:1] else DEFAULT_SAMPLES
        return with_changes(run.settings, scores=tuple(first[:1]), top_scores=None, samples=samples)
    settings = with_changes(run.settings, scores=(), top_scores=None, samples=DEFAULT_SAMPLES)
    return with_changes(settings, heads="joint", solver="closest") if what == "heads" else settings
