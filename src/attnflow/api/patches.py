"""What activation patching found: the means over a run's patched sentences."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from attnflow.db.database import Database
from attnflow.db.read.explained import describe_score
from attnflow.db.read.means import fetch_means
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count

_LISTED_MLPS, _LISTED_ESTIMATES = 3, 15
_UNCHANGED = 0.01  # A counterfactual changes nothing if it moves the score by less than this part.


@dataclass(frozen=True, eq=False, repr=False)
class Patches:
    """Means over all of a run's patched sentences."""

    _parts: list[dict[str, Any]]
    score_name: str
    """What the explained score is, in words."""
    scores: Any
    """(2, sentence): the explained score on each text, and on its counterfactual."""
    correlation: float | None
    """Pearson's, of `estimate` with `exact`, over each sentence's heads that have both."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why each sentence that was tried in this call is left out."""
    pending: int = 0
    """How many sentences the cluster has yet to patch."""

    @classmethod
    def read(cls, database: Database, run: RunSpec, failures: dict[int, str], pending: int) -> Self:
        mine, parts = f"WHERE run = {literal(run.name)}", dict[Any, dict[str, Any]]()
        for value, counted in (("estimate", "sentences"), ("exact", "exact_sentences")):
            found = fetch_means(database, "part, layer, head", value, f"FROM patches {mine}")
            for part, layer, head, n, mean, low, high in found.rows:
                row = parts.setdefault((layer, head), {"part": part, "layer": layer, "head": head})
                row[counted] = n
                row |= Estimate(mean, None if low is None else [low, high]).named(value)
        scores = fetch(database, f"SELECT score, counterfactual_score FROM counterfactuals {mine}")
        both = f"SELECT estimate, exact FROM patches {mine} AND part = 'head' AND exact IS NOT NULL"
        return cls(
            [*parts.values()],
            describe_score(database, run),
            np.array(scores.rows, float).reshape(-1, 2).T,
            _correlation(fetch(database, both).rows),
            failures,
            pending,
        )

    def __repr__(self) -> str:
        return f"<attnflow.Patches of {count(self.scores.shape[1], 'sentence')}>"

    def _repr_html_(self) -> str:
        from attnflow.figures.pages.saving import for_notebook
        from attnflow.figures.pages.sections import Page, Section

        rows = [[name, fall.mean, *(fall.interval or (None, None))] for name, fall in leading(self)]
        note = "Mean falls in the score, with 95% intervals. `to_list()` has every part."
        section = Section("patches", "", note, ["part", "fall", "low", "high"], rows)
        return for_notebook(Page("The parts that matter most", [section], self.notes))

    @property
    def head_correlation(self) -> float | None:
        """The same as `correlation`, because only heads are estimated."""
        return self.correlation

    def to_list(self) -> list[dict[str, Any]]:
        """Each head and MLP with its means and 95% intervals, by the size of its `estimate`."""
        return sorted(self._parts, key=lambda row: -abs(row["estimate"]))

    @property
    def notes(self) -> list[str]:
        """What a reader of the means should know."""
        notes = [f"Still to be patched: {count(self.pending, 'sentence')}."] * bool(self.pending)
        own, other = self.scores
        if len(own):
            on_texts, on_others = (str(Estimate.of(each)).strip() for each in (own, other))
            notes.append(
                f"The score is {self.score_name}. It is {on_texts} on the texts, and {on_others} "
                "on their counterfactuals."
            )
        if same := int((abs(own - other) <= _UNCHANGED * abs(own)).sum()):
            notes.append(
                f"In {count(same, 'sentence')} the counterfactual moves the score by "
                f"{_UNCHANGED:.0%} or less, so the patches there say little."
            )
        if self.correlation is not None:
            notes.append(
                f"For the heads that were patched exactly, the estimate correlates with that at "
                f"{self.correlation:.3f}, sentence by sentence."
            )
        return notes


def leading(found: Patches) -> list[tuple[str, Estimate]]:
    """The heads that were really patched, and the largest MLPs. Only if no head was, the heads'
    estimates stand in.
    """
    rows = found.to_list()
    exact = sorted(filter(is_exact, rows), key=lambda row: -abs(row["exact"]))
    heads, mlps = ([row for row in exact if row["part"] == part] for part in ("head", "mlp"))
    estimated = [] if heads else [row for row in rows if not is_exact(row)][:_LISTED_ESTIMATES]
    return [
        *((f"{_name_of(row)}, estimated", Estimate.in_row(row, "estimate")) for row in estimated),
        *((_name_of(row), Estimate.in_row(row, "exact")) for row in heads + mlps[:_LISTED_MLPS]),
    ]


def _name_of(row: dict[str, Any]) -> str:
    return ("head {layer}.{head}" if row["part"] == "head" else "mlp {layer}").format(**row)


def is_exact(row: dict[str, Any]) -> bool:
    """Whether a part was really patched in every sentence."""
    return bool(row["exact_sentences"] == row["sentences"])


def _correlation(rows: Any) -> float | None:
    pairs = np.array(rows, float).reshape(-1, 2).T
    varies = pairs.shape[1] > 2 and np.ptp(pairs, axis=1).all()
    return float(np.corrcoef(pairs)[0, 1]) if varies else None
