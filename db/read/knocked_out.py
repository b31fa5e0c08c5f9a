"""What knockouts found: the means over a run's tested sentences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnflow.core.arrays import Bools
from attnflow.core.grouping import mean_by_group
from attnflow.core.network.removal import CHOSEN_HEADS, KNOCKOUTS
from attnflow.db.database import Database
from attnflow.db.knockouts import Removals, read_knockouts
from attnflow.db.runs import RunSpec
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

MEASURES = ("effect", "control", "difference")
_OF_HEADS = (
    "Each head's mean covers only the sentences where it was among those with most flow. Those "
    "differ from head to head, so the heads' means cannot be compared."
)


@dataclass(frozen=True, eq=False, repr=False)
class KnockoutMeans:
    """Of one kind of knockout."""

    what: str
    _removals: Removals
    failures: dict[int, str]
    """Why each sentence that was tried in this call is left out."""
    pending: int = 0
    """How many sentences the cluster has yet to test."""

    @property
    def notes(self) -> list[str]:
        """What a reader of the means should know."""
        return list(self._notes())

    def to_list(self) -> list[dict[str, Any]]:
        """Means over sentences, with 95% intervals: of all removals, then of each head's, those
        that were removed most often first. A sentence where nothing was removed does not count.
        """
        tested = self._removals.where(self._removals.n_edges > 0)
        rows = [self._means(tested, None, None)]
        if self.what in ("heads", CHOSEN_HEADS):
            places = np.column_stack([tested.layer, tested.head]).astype(int)
            heads, counts = np.unique(places, axis=0, return_counts=True)
            for head in heads[np.argsort(-counts, kind="stable")]:
                rows.append(self._means(tested.where((places == head).all(1)), *head.tolist()))
        return rows

    def _means(self, removals: Removals, layer: int | None, head: int | None) -> dict[str, Any]:
        """Each sentence counts once, with the mean of its removals."""
        sentences, groups = np.unique(removals.sentence, return_inverse=True)
        means = Removals(*mean_by_group(np.array(removals), groups, len(sentences)))
        effect, control = means.effect, means.control
        if self.what == "spans":
            control = np.where(means.n_control_edges > 0, control, np.nan)
        row: dict[str, Any] = {"what": self.what, "layer": layer, "head": head}
        row["sentences"] = len(sentences)
        for name in ("n_edges", "n_control_edges", "removed_share"):
            row[name] = Estimate.of(getattr(means, name)).mean
        for name, values in zip(MEASURES, (effect, control, effect - control), strict=True):
            row |= Estimate.of(values).named(name)
        return row

    def _notes(self) -> Iterator[str]:
        n_edges, n_control_edges = self._removals.n_edges, self._removals.n_control_edges
        if self.pending:
            yield f"Still to be tested: {count(self.pending, 'sentence')}."
        if empty := self._count_sentences(n_edges == 0):
            yield (
                f"Left out: {count(empty, 'sentence')} with no attention edge to remove. Either "
                "nothing flows there, as when the model rejects the --label, or only the residual "
                "stream is concerned."
            )
        if (share := self.to_list()[0]["removed_share"]) is not None:
            yield (
                f"The removed edges hold {share:.0%} of the cut's capacity on average. The rest "
                "is the residual stream's, which is never removed."
            )
        if self.what == "heads":
            yield _OF_HEADS
        elif self.what == "spans":
            if alone := self._count_sentences((n_edges > 0) & (n_control_edges == 0)):
                yield (
                    f"With no span outside the --top, {count(alone, 'text')} had no control. The "
                    "control and the difference are means over the others."
                )
        elif self.what != CHOSEN_HEADS and (
            short := self._count_sentences(n_control_edges < n_edges)
        ):
            yield (
                f"In {count(short, 'short sentence')}, too few other edges can reach the "
                "prediction, so the control is smaller."
            )
        if older := self._count_sentences(np.isnan(n_control_edges)):
            yield (
                f"An earlier attnflow tested {count(older, 'sentence')} against controls that "
                f"were too easy; `attnflow knockout RUN --what {self.what} --replace` tests them "
                "again."
            )

    def _count_sentences(self, marked: Bools) -> int:
        return len(np.unique(self._removals.sentence[marked]))


def removed_in(row: dict[str, Any]) -> str:
    """What a row of `Knockouts.to_list` is about."""
    if row["head"] is not None:
        return "layer {layer}, head {head}".format(**row)
    return "a chosen head, on average" if row["what"] == CHOSEN_HEADS else str(row["what"])


def stored_means(database: Database, run: RunSpec) -> Iterator[KnockoutMeans]:
    """Each kind of knockout that the run has, those of heads first."""
    for what in sorted((CHOSEN_HEADS, *KNOCKOUTS), key=lambda what: "heads" not in what):
        removals = database.transact(read_knockouts, run.id, what, write=False)
        if removals.n_edges.any():
            yield KnockoutMeans(what, removals, {})
