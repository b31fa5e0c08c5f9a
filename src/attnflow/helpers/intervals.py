"""A mean, with Student's 95% confidence interval."""

from math import sqrt
from typing import Any, NamedTuple, Self


class Estimate(NamedTuple):
    """None where there are too few values.

    >>> print(Estimate.of([1.0, 2, 3]), Estimate.of([4.0]), Estimate.of([]), sep=";")
     2.000 ± 2.484; 4.000;-
    """

    mean: float | None
    interval: list[float] | None

    @classmethod
    def of(cls, values: Any) -> Self:
        import numpy as np
        from scipy.special import stdtrit

        values = np.asarray(values, float)
        if len(values := values[~np.isnan(values)]) < 2:
            return cls(float(values[0]) if len(values) else None, None)
        mean = float(values.mean())
        reach = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / sqrt(len(values)))
        return cls(mean, [mean - reach, mean + reach])

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.mean, f"{name}_interval": self.interval}

    @classmethod
    def in_row(cls, row: dict[str, Any], name: str) -> Self:
        return cls(row[name], row[f"{name}_interval"])

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        return f"{self.mean:6.3f}" + (
            f" ± {self.interval[1] - self.mean:.3f}" if self.interval else ""
        )
