"""A mean, with Student's 95% confidence interval."""

from collections.abc import Sequence
from math import sqrt
from typing import Any, NamedTuple, Self


class Estimate(NamedTuple):
    """A mean and its interval. Either is None where there are too few values.

    >>> print(Estimate.of([1.0, 2, 3]), Estimate.of([4.0]), Estimate.of([]), sep=";")
     2.000 ± 2.484; 4.000;-
    """

    mean: float | None
    interval: list[float] | None

    @classmethod
    def of(cls, values: Any) -> Self:
        import numpy as np

        values = np.asarray(values, float)
        values = values[~np.isnan(values)]
        return cls.of_sums(len(values), values.sum(), np.square(values).sum())

    @classmethod
    def of_sums(cls, count: float, total: float, squares: float) -> Self:
        from scipy.special import stdtrit

        if count < 2:
            return cls(float(total) if count else None, None)
        mean = float(total / count)
        variance = max(squares - total * mean, 0) / (count - 1)
        half_width = float(stdtrit(count - 1, 0.975) * sqrt(variance / count))
        return cls(mean, [mean - half_width, mean + half_width])

    @classmethod
    def between(cls, a: Sequence[float], b: Sequence[float]) -> Self:
        """Welch's interval for mean(b) - mean(a), of independent samples as in `of_sums`.

        >>> print(Estimate.between((3, 6, 14), (3, 12, 56)))
         2.000 ± 4.155
        """
        from scipy.special import stdtrit

        mean = b[1] / b[0] - a[1] / a[0]
        if min(a[0], b[0]) < 2:
            return cls(mean, None)
        x, y = (max(squares - total**2 / n, 0) / (n - 1) / n for n, total, squares in (a, b))
        freedom = x + y and 1 / ((x / (x + y)) ** 2 / (a[0] - 1) + (y / (x + y)) ** 2 / (b[0] - 1))
        half_width = freedom and float(stdtrit(freedom, 0.975) * sqrt(x + y))
        return cls(mean, [mean - half_width, mean + half_width])

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.mean, f"{name}_interval": self.interval}

    @classmethod
    def in_row(cls, row: dict[str, Any], name: str) -> Self:
        return cls(row[name], row[f"{name}_interval"])

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        margin = f" ± {self.interval[1] - self.mean:.3f}" if self.interval else ""
        return f"{self.mean:6.3f}{margin}"
