"""The measures of every sentence, and their means with confidence intervals."""

from dataclasses import dataclass, field
from typing import Any

from attnflow.core.arrays import Floats
from attnflow.evaluation.masking import MEASURES
from attnflow.helpers.checks import one_of
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    measures: dict[str, Floats]
    """By method: (sentence, measure). `names` gives the measures' order."""
    sentences: list[int]
    """The index in the corpus of each of those sentences."""
    failures: dict[int, str]
    """Why each other sentence is left out."""
    passes: dict[str, Floats] = field(default_factory=dict)
    """By method: the mean numbers of forward and backward passes for a sentence."""
    _names: tuple[str, ...] = (*MEASURES, "reciprocal_rank")
    _unit: str = "sentence"  # What a summary calls each.

    def __repr__(self) -> str:
        return f"<attnflow.Evaluation of {count(len(self.sentences), self._unit)}>"

    def _repr_html_(self) -> str:
        from attnflow.figures.pages.saving import for_notebook
        from attnflow.figures.pages.sections import Page, Section

        rows = [
            [row["method"], *(str(Estimate.in_row(row, name)) for name in self.names)]
            for row in self.to_list()
        ]
        note = self.summary()
        note += f" {len(self.failures):,} more failed; see `failures`." * bool(self.failures)
        section = Section("methods", "", note, ["method", *self.names], rows)
        return for_notebook(Page("How faithful each ranking is", [section]))

    def summary(self, against: str | None = None) -> str:
        """What the numbers of `to_list` are."""
        less = f", less those of {against}" if against else ""
        if len(self.sentences) == 1:
            return f"The values of one {self._unit}{less}. An interval needs two or more."
        counted = count(len(self.sentences), self._unit)
        return f"Means of {counted}{less}, with 95% confidence intervals."

    @property
    def names(self) -> tuple[str, ...]:
        """The measures. The last of those for tokens, or for spans, needs evidence."""
        return self._names[: next(iter(self.measures.values())).shape[1]]

    def to_list(self, against: str | None = None) -> list[dict[str, Any]]:
        """For each method, its means and their 95% intervals; None where there are too few.

        With the method `against`, these are of the differences from it, sentence by sentence.
        """
        base = 0 if against is None else self.measures[one_of("against", against, self.measures)]
        rows = []
        for method, values in self.measures.items():
            row: dict[str, Any] = {"method": method, "sentences": len(self.sentences)}
            for name, column in zip(self.names, (values - base).T, strict=True):
                row |= Estimate.of(column).named(name)
            costs = map(float, self.passes.get(method, ()))
            rows.append(row | dict(zip(("passes", "backward_passes"), costs, strict=False)))
        return rows
