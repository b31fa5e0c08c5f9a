"""Testing a run's findings on the model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnflow.api.analysis import solve_sentence
from attnflow.api.stored_analysis import solve_again
from attnflow.attention.sources import ModelSource
from attnflow.core.failures import sentence_fault
from attnflow.core.network.removal import KNOCKOUTS
from attnflow.db import knockouts as store
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.read.sentence import read_sentence
from attnflow.db.runs import RunSpec
from attnflow.errors import ModelError, SentenceError, SettingsError
from attnflow.figures.terminal.progress import Progress
from attnflow.flow.removals import trials
from attnflow.helpers.checks import one_of, whole_number
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

MEASURES = ("effect", "control", "difference")


@dataclass(frozen=True, eq=False, repr=False)
class Knockouts:
    """The removals of one kind, in the sentences that were asked for."""

    what: str
    _columns: Any  # (column, removal), as the database gives them
    failures: dict[int, str]
    """Why each sentence that was tried in this call is left out."""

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
        notes = []
        if (share := self.to_list()[0]["removed_share"]) is not None:
            notes.append(
                f"The removed edges hold {share:.0%} of the cut's capacity on average. The rest "
                "is the residual stream's, which is never removed."
            )
        if self.what == "heads":
            notes.append(
                "Each head's mean covers only the sentences where it was among those with most "
                "flow. Those differ from head to head, so the heads' means cannot be compared."
            )
        elif short := int((n_control_edges < n_edges).sum()):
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
        that were removed most often first.
        """
        rows = [self._row(slice(None), None, None)]
        if self.what == "heads":
            places = self.removals[1:3].T.astype(int)
            heads, counts = np.unique(places, axis=0, return_counts=True)
            for head in heads[np.argsort(-counts, kind="stable")]:
                rows.append(self._row((places == head).all(1), *head.tolist()))
        return rows

    def _row(self, chosen: Any, layer: int | None, head: int | None) -> dict[str, Any]:
        sentences, _, _, *columns = self._columns[:, chosen]
        _, groups, sizes = np.unique(sentences, return_inverse=True, return_counts=True)
        n_edges, effect, control, n_control_edges, removed_share = (
            np.bincount(groups, column) / sizes for column in columns
        )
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
    sample: int | None,
    seed: int,
    replace: bool,
    device: str,
    progress: bool | None,
) -> Knockouts:
    top = _top(one_of("what", what, KNOCKOUTS), top)
    chosen = _choose(database, run, sample, seed)
    database.check_writable()
    with Progress(progress) as shown:
        known = set()
        if not replace:
            known = database.transact(store.knocked_out, run, what, top, write=False)
        failures = {}
        for number, index in enumerate(chosen, 1):
            if index not in known:
                try:
                    rows = _test(database, run, index, what, top, ModelSource(device))
                except (ModelError, SettingsError):
                    raise
                except Exception as error:
                    if not (reason := sentence_fault(error)):
                        raise
                    failures[index] = reason.removeprefix("Cannot analyse this text: ")
                else:
                    if not known:  # Only now is it worth an upgrade, or the loss of the old ones.
                        database.create()
                        if replace:
                            database.transact(store.forget_knockouts, run.id, what)
                    database.transact(store.add_knockouts, run, index, what, top, rows)
                    known.add(index)
            shown.counting("Knocked out", number, len(chosen))
    if not known:
        raise SentenceError(
            f"No sentence could be tested; of the first, {next(iter(failures.values()))}."
        )
    removals = _stored(database, run, what)
    return Knockouts(what, removals[:, np.isin(removals[0], chosen)], failures)


def stored_means(database: Database, run: RunSpec) -> list[dict[str, Any]]:
    """A row for each kind of knockout that the run has, with its `notes`."""
    kinds = (Knockouts(what, _stored(database, run, what), {}) for what in KNOCKOUTS)
    # The report lists no single heads, so it needs no note on their means.
    return [
        kind.to_list()[0] | {"notes": kind.notes[kind.what == "heads" :]}
        for kind in kinds
        if kind.removals.size
    ]


def _stored(database: Database, run: RunSpec, what: str) -> Any:
    return database.transact(store.read_knockouts, run.id, what, write=False)


def _top(what: str, top: int | None) -> int | None:
    if top is None:
        return KNOCKOUTS[what]
    if KNOCKOUTS[what] is None:
        raise SettingsError(f"--what {what} is removed whole; leave out --top.")
    return whole_number("top", top)


def _choose(database: Database, run: RunSpec, sample: int | None, seed: int) -> list[int]:
    """A larger sample holds the smaller, even after the run has grown."""
    done = np.array(database.transact(store.done_sentences, run.id, write=False), int)
    if not len(done):
        raise SettingsError(f"The run {run.name} has no finished sentence; see `attnflow status`.")
    if sample is not None:
        lots = np.random.default_rng(whole_number("seed", seed, 0)).random(done[-1] + 1)
        done = np.sort(done[np.argsort(lots[done])[: whole_number("sample", sample)]])
    return list(done.tolist())


def _test(
    database: Database, run: RunSpec, index: int, what: str, top: int | None, origin: ModelSource
) -> list[Row]:
    stored, settings = (
        read_sentence(database, run, index),
        replace(run.settings, scores=(), top_scores=None),
    )
    if what == "heads" and not settings.joint:
        settings = replace(settings, heads="joint", solver="closest")
        with origin.open(settings) as model:
            found = solve_sentence(
                stored.text, stored.pieces, settings, model, origin, run.maths_version
            )
    else:
        found = solve_again(stored, settings, origin, run.maths_version)
    with origin.experiments(stored.pieces.encoding, found.objective, settings) as experiments:
        tried = trials(found, what, top, experiments.question.sentence.predicting)
        after = experiments.without([side for each in tried for side in each[:2]])
        falls = [experiments.intact.explained_score - each.explained_score for each in after]
    return [
        {name: getattr(trial, name) for name in trial._fields[2:]}
        | {"effect": effect, "control": control}
        for trial, effect, control in zip(tried, falls[::2], falls[1::2], strict=True)
    ]
