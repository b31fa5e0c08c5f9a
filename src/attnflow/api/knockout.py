"""Testing a run's findings on the model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attnflow.api.experiment import Experiment, check_model, choose_sentences, cut_too_soon
from attnflow.core.network.removal import CHOSEN_HEADS, KNOCKOUTS, parse_heads
from attnflow.core.options.scores import DEFAULT_SAMPLES
from attnflow.core.options.settings import Settings
from attnflow.db import knockouts as store
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import one_of, whole_number
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

if TYPE_CHECKING:
    from attnflow.workers.cluster.broker import Broker

MEASURES = ("effect", "control", "difference")
_OF_HEADS = (
    "Each head's mean covers only the sentences where it was among those with most flow. Those "
    "differ from head to head, so the heads' means cannot be compared."
)


@dataclass(frozen=True, eq=False, repr=False)
class Knockouts:
    """The results of one kind of knockout, for the sentences that were asked for."""

    what: str
    _columns: Any  # (column, removal), as the database gives them
    failures: dict[int, str]
    """Why each sentence that was tried in this call is left out."""
    pending: int = 0
    """How many sentences the cluster has yet to test."""

    def __repr__(self) -> str:
        return f"<attnflow.Knockouts of {self.removals.shape[1]} removals: {self.what}>"

    @property
    def removals(self) -> Any:
        """(6, removal): sentence, layer, head, n_edges, effect and control."""
        return self._columns[:6]

    @property
    def notes(self) -> list[str]:
        """What a reader of the means should know."""
        sentences, _, _, n_edges, _, _, n_control_edges, _ = self._columns
        notes = [f"Still to be tested: {count(self.pending, 'sentence')}."] * bool(self.pending)
        if empty := len(np.unique(sentences[n_edges == 0])):
            notes.append(
                f"Left out: {count(empty, 'sentence')} with no attention edge to remove. Either "
                "nothing flows there, as when the model rejects the --label, or only the residual "
                "stream is concerned."
            )
        if (share := self.to_list()[0]["removed_share"]) is not None:
            notes.append(
                f"The removed edges hold {share:.0%} of the cut's capacity on average. The rest "
                "is the residual stream's, which is never removed."
            )
        if self.what == "heads":
            notes.append(_OF_HEADS)
        elif self.what == "spans":
            if alone := len(np.unique(sentences[(n_edges > 0) & (n_control_edges == 0)])):
                notes.append(
                    f"With no span outside the --top, {count(alone, 'text')} had no control."
                )
        elif self.what != CHOSEN_HEADS and (short := int((n_control_edges < n_edges).sum())):
            notes.append(
                f"In {count(short, 'short sentence')}, too few other edges can reach the "
                "prediction, so the control is smaller."
            )
        if older := len(np.unique(sentences[np.isnan(n_control_edges)])):
            notes.append(
                f"An earlier attnflow tested {count(older, 'sentence')} against controls that "
                f"were too easy; `attnflow knockout RUN --what {self.what}` tests them again."
            )
        return notes

    def to_list(self) -> list[dict[str, Any]]:
        """Means over sentences, with 95% intervals: of all removals, then of each head's, those
        that were removed most often first. A sentence where nothing was removed does not count.
        """
        tested = self._columns[:, self._columns[3] > 0]
        rows = [self._row(tested, None, None)]
        if self.what in ("heads", CHOSEN_HEADS):
            places = tested[1:3].T.astype(int)
            heads, counts = np.unique(places, axis=0, return_counts=True)
            for head in heads[np.argsort(-counts, kind="stable")]:
                rows.append(self._row(tested[:, (places == head).all(1)], *head.tolist()))
        return rows

    def _row(self, removals: Any, layer: int | None, head: int | None) -> dict[str, Any]:
        sentences, _, _, *columns = removals
        _, groups, sizes = np.unique(sentences, return_inverse=True, return_counts=True)
        n_edges, effect, control, n_control_edges, removed_share = (
            np.bincount(groups, column) / sizes for column in columns
        )
        if self.what == "spans":
            control = np.where(n_control_edges > 0, control, np.nan)
        row: dict[str, Any] = {"what": self.what, "layer": layer, "head": head}
        row |= {"sentences": len(sizes), "n_edges": Estimate.of(n_edges).mean}
        row["n_control_edges"] = Estimate.of(n_control_edges).mean
        row["removed_share"] = Estimate.of(removed_share).mean
        for name, values in zip(MEASURES, (effect, control, effect - control), strict=True):
            row |= Estimate.of(values).named(name)
        return row


def knock_out(
    database: Database,
    run: RunSpec,
    what: str,
    *,
    top: int | None,
    heads: Any,
    sample: int | None,
    seed: int,
    replace: bool,
    device: str,
    progress: bool | None,
    broker: "Broker | None",
) -> Knockouts:
    """With a `broker`, the work goes to the cluster, and the result has what is stored so far."""
    named = [] if heads is None else parse_heads(heads, run.n_layers, run.n_heads)
    if named and (top is not None or what not in ("route", "heads")):
        raise SettingsError("--heads says what to remove; leave out --what and --top.")
    top = None if named else _top(one_of("what", what, KNOCKOUTS), top)
    what, ranks = CHOSEN_HEADS if named else what, [a * run.n_heads + b for a, b in named]
    chosen = choose_sentences(database, run, sample, seed)
    database.check_writable()
    options: dict[str, Any] = {"what": what, "top": top}
    options |= {"heads": [*map(list, named)]} if named else {}
    planned = partial(Experiment, database, run, "knockout", _settings(run, what))
    planned(options).withdraw(only_cancelled=True)
    failures: dict[int, str] = {}

    def untested() -> list[int]:
        known = database.transact(store.knocked_out, run, what, top, ranks or [0], write=False)
        return [index for index in chosen if index not in known and index not in failures]

    def start(sentences: list[int], *, replacing: bool) -> None:
        check_model(run.settings)
        if broker:
            broker.check()
        failures.update(cut_too_soon(database, run, sentences))
        if not (usable := [index for index in sentences if index not in failures]):
            return
        experiment = planned(options | {"replace": replacing and not broker})
        if replacing:
            experiment.withdraw()
        if replacing and broker:  # A local knockout keeps the old rows until it has new ones.
            database.create().transact(store.forget_knockouts, run.id, what)
        if broker:
            failures.update(experiment.submit(usable, broker))
        else:
            failures.update(experiment.run_here(usable, device, progress))

    if replace:
        start(chosen, replacing=True)
    elif sentences := untested():
        start(sentences, replacing=False)
    while not broker and len(failures) < len(chosen) and (sentences := untested()):
        start(sentences, replacing=False)  # Another command has replaced them meanwhile.
    if len(failures) == len(chosen):
        first = next(iter(failures.values()))
        raise SentenceError(f"No sentence could be tested; of the first, {first}.")
    removals = _stored(database, run, what)
    if named:
        removals = removals[:, np.isin(removals[1] * run.n_heads + removals[2], ranks)]
    pending = len(untested())
    return Knockouts(what, removals[:, np.isin(removals[0], chosen)], failures, pending)


def removed_in(row: dict[str, Any]) -> str:
    """What a row of `Knockouts.to_list` is about."""
    if row["head"] is not None:
        return "layer {layer}, head {head}".format(**row)
    return "a chosen head, on average" if row["what"] == CHOSEN_HEADS else str(row["what"])


def stored_means(database: Database, run: RunSpec) -> list[dict[str, Any]]:
    """A row for each kind of knockout that the run has, with its `notes`."""
    kinds = (
        Knockouts(what, _stored(database, run, what), {}) for what in (*KNOCKOUTS, CHOSEN_HEADS)
    )
    rows: list[dict[str, Any]] = []
    for kind in (each for each in kinds if each.removals[3].any()):
        whole, *heads = ({"notes": [], "removed": removed_in(row)} | row for row in kind.to_list())
        # Only chosen heads are listed singly, so the note on the others' means is not needed.
        whole["notes"] = [note for note in kind.notes if note != _OF_HEADS]
        rows += [whole, *(heads if kind.what == CHOSEN_HEADS else ())]
    return rows


def _stored(database: Database, run: RunSpec, what: str) -> Any:
    return database.transact(store.read_knockouts, run.id, what, write=False)


def _top(what: str, top: int | None) -> int | None:
    if top is None:
        return KNOCKOUTS[what]
    if KNOCKOUTS[what] is None:
        raise SettingsError(f"--what {what} is removed whole; leave out --top.")
    return whole_number("top", top)


def _settings(run: RunSpec, what: str) -> Settings:
    """A knockout needs the flows again and a score only to rank spans. To rank real heads, it
    needs a joint network.
    """
    if what == "spans":
        if not run.settings.spans:
            raise SettingsError(f"The run {run.name} has no spans; make one with --preset cite.")
        first = [run.settings.signed_score] if run.settings.signed_score else run.settings.scores
        samples = run.settings.samples if "shapley" in first[:1] else DEFAULT_SAMPLES
        return replace(run.settings, scores=tuple(first[:1]), top_scores=None, samples=samples)
    settings = replace(run.settings, scores=(), top_scores=None, samples=DEFAULT_SAMPLES)
    return replace(settings, heads="joint", solver="closest") if what == "heads" else settings
