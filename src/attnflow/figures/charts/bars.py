"""Two shares for each label, as bars on one scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from matplotlib.figure import Figure

from attnflow.core.arrays import Floats
from attnflow.figures.charts.chart import (
    GREY,
    Chart,
    Relink,
    Spot,
    add_legend,
    plain_axes,
    row_spot,
)
from attnflow.figures.svg.elements import FLOW, widest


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
            self.series, shares, (GREY, FLOW), (-0.2, 0.2), strict=True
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
