"""Shares as bars: one for each label, or two on one scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.figures.charts.chart import (
    POINTS,
    Chart,
    Mark,
    Relink,
    Spot,
    add_legend,
    plain_axes,
    row_spot,
)
from attnflow.figures.svg.elements import ATTENTION, FAINT, FLOW, widest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Bars(Chart):
    marks: Sequence[Mark]
    measure: str
    by: str

    @property
    def label(self) -> str:
        return f"{self.measure}, by {self.by}"

    @property
    def pixels(self) -> tuple[float, float]:
        return widest(mark.label for mark in self.marks) + 390, 22 * len(self.marks) + 50

    def relinked(self, relink: Relink) -> Self:
        return replace(self, marks=[mark.relinked(relink) for mark in self.marks])

    def fill(self, figure: Figure) -> list[Spot]:
        axes, rows = plain_axes(figure), dict(enumerate(self.marks))
        axes.barh([*rows], [mark.value or 0 for mark in self.marks], color=FAINT)
        axes.set_yticks([*rows], [mark.label for mark in self.marks])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel(self.measure, fontsize=POINTS)
        axes.set_ylabel(self.by, fontsize=POINTS)
        axes.locator_params("x", nbins=5, steps=[1, 2, 5])
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.xaxis.grid(True)
        return [row_spot(axes, n, m.tip(m.label), m.address, tabbed=True) for n, m in rows.items()]


@dataclass(frozen=True)
class TwinBars(Chart):
    rows: Sequence[str]
    series: Mapping[str, Floats]
    addresses: Sequence[str | None]

    @property
    def label(self) -> str:
        return " beside ".join(self.series)

    @property
    def pixels(self) -> tuple[float, float]:
        return widest(self.rows) + 340, 20 * len(self.rows) + 36

    def relinked(self, relink: Relink) -> Self:
        return replace(self, addresses=[*map(relink, self.addresses)])

    def fill(self, figure: Figure) -> list[Spot]:
        axes, rows = plain_axes(figure), np.arange(len(self.rows))
        shares = np.nan_to_num([*self.series.values()])
        for name, values, colour, shift in zip(
            self.series, shares, (ATTENTION, FLOW), (-0.2, 0.2), strict=True
        ):
            axes.barh(rows + shift, values, 0.4, color=colour, label=name)
        largest, spots = shares.max() or 1, []
        for row, pair in enumerate(shares.T):
            both = " and ".join(f"{share:.1%}" for share in pair)
            axes.text(pair.max() + 0.03 * largest, row, both, fontsize=7.5, va="center")
            spots.append(row_spot(axes, row, self.rows[row], self.addresses[row], tabbed=False))
        axes.set(xlim=(0, 1.5 * largest), xticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(rows, self.rows)
        add_legend(axes)
        return spots
