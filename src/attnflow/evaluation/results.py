"""The measures of every sentence, and their means with confidence intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import t as student

from attnflow.core.arrays import Floats
from attnflow.evaluation.masking import MEASURES
from attnflow.helpers.checks import one_of


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    measures: dict[str, Floats]
    """By method: (sentence, 3), its comprehensiveness, sufficiency and correlation."""
    sentences: list[int]
    """The index in the corpus of each of those sentences."""
    failures: dict[int, str]
    """Why each other sentence is left out."""

    def __repr__(self) -> str:
        return f"<attnflow.Evaluation of {len(self.sentences)} sentences>"

    def to_list(self, against: str | None = None) -> list[dict[str, Any]]:
        """For each method, its means and their 95% intervals; None where there are too few.

        With the method `against`, these are of the differences from it, sentence by sentence.
        """
        base = 0 if against is None else self.measures[one_of("against", against, self.measures)]
        rows = []
        for method, values in self.measures.items():
            row: dict[str, Any] = {"method": method, "sentences": len(self.sentences)}
            for name, column in zip(MEASURES, (values - base).T, strict=True):
                row[name], row[f"{name}_interval"] = _estimate(column[~np.isnan(column)])
            rows.append(row)
        return rows


def _estimate(values: Floats) -> tuple[float | None, list[float] | None]:
    """The mean, and Student's interval for it.

    >>> mean, interval = _estimate(np.array([1.0, 2, 3]))
    >>> mean, np.round(interval, 3).tolist()
    (2.0, [-0.484, 4.484])
    """
    if len(values) < 2:
        return (float(values[0]) if len(values) else None), None
    mean = float(values.mean())
    reach = float(student.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values)))
    return mean, [mean - reach, mean + reach]
