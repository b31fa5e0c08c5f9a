"""PostgreSQL's deviations and variances, for SQLite."""

import math
import sqlite3
from functools import partial
from typing import Any


class _Spread:
    """Welford's method. `lost` is subtracted from n: 1 for a sample, 0 for a population."""

    def __init__(self, lost: int, power: float) -> None:
        self._lost, self._power = lost, power
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def step(self, value: Any, sign: int = 1) -> None:
        if value is not None:
            self._count += sign
            before = float(value) - self._mean
            self._mean += sign * before / self._count if self._count else before
            self._squares += sign * before * (float(value) - self._mean)
            self._squares *= self._count > 1

    def inverse(self, value: Any) -> None:
        """Remove a value, as a window function requires."""
        self.step(value, -1)

    def value(self) -> Any:
        free = self._count - self._lost
        return (max(self._squares, 0.0) / free) ** self._power if free > 0 else None

    finalize = value


def add_statistics(connection: sqlite3.Connection) -> None:
    for names, power in (("stddev stddev_samp stddev_pop", 0.5), ("variance var_samp var_pop", 1)):
        for name in names.split():
            spread: Any = partial(_Spread, int(not name.endswith("_pop")), power)
            connection.create_window_function(name, 1, spread)
    try:
        connection.execute("SELECT sqrt(1)")
    except sqlite3.OperationalError:  # It came with 3.35, and may be left out of a build.
        connection.create_function("sqrt", 1, lambda x: x and math.sqrt(x), deterministic=True)
