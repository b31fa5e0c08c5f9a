"""Heat maps side by side, each on its own scale. They share their rows' labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from attnflow.figures.charts.chart import POINTS, Chart, Mark, Relink, Spot, plain_axes
from attnflow.figures.svg.elements import FAINT, FLOW, LIT, RULE, short, widest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Cells = Mapping[tuple[int, int], Mark]  # By row and column. A mark's label names its cell.
_SHADES = 65  # An odd number, so that the middle one of a signed map is white.


@dataclass(frozen=True)
class Maps(Chart):
    grids: Mapping[str, Cells]  # By title.
    rows: Sequence[str]
    columns: Sequence[str]
    roots: bool = False  # Shade by the square root. The values must not be negative.
    colours: tuple[str, str] = (FLOW, LIT)  # Of positive and of negative values.
    grey: Collection[str] = ()  # The titles of maps that have sizes, and no signs.

    @property
    def label(self) -> str:
        return ", ".join(self.grids)

    @property
    def pixels(self) -> tuple[float, float]:
        cell = np.clip(420 // max(len(self.rows), len(self.columns)), 12, 26)
        width = max(cell * len(self.columns), widest(self.grids)) + 85
        height = max(cell * len(self.rows), 45) + (widest(self.columns) if self._upright else 14)
        return widest(self.rows) + width * len(self.grids), height + 40

    @property
    def _upright(self) -> bool:
        return max(map(len, self.columns)) > 2

    def relinked(self, relink: Relink) -> Self:
        grids = {
            title: {place: mark.relinked(relink) for place, mark in cells.items()}
            for title, cells in self.grids.items()
        }
        return replace(self, grids=grids)

    def fill(self, figure: Figure) -> list[Spot]:
        spots = []
        for number, (title, cells) in enumerate(self.grids.items(), 1):
            axes = plain_axes(figure, (1, len(self.grids), number))
            self._shade(axes, title, cells)
            self._label(axes, title, self.rows if number == 1 else [])
            for (row, column), mark in cells.items():
                corners = (column, row), (column + 1, row + 1)
                spots.append(Spot(corners, axes.transData, mark.tip(mark.label), mark.address))
        return spots

    def _shade(self, axes: Axes, title: str, cells: Cells) -> None:
        from matplotlib.colors import LinearSegmentedColormap, PowerNorm

        values = np.zeros((len(self.rows), len(self.columns)))
        for place, mark in cells.items():
            values[place] = mark.value or 0
        values = np.nan_to_num(values)
        largest = float(abs(values).max()) or 1
        positive, negative = (FAINT, FAINT) if title in self.grey else self.colours
        key = {0.0: "white", largest: positive}
        if values.min() < 0:
            key = {-largest: negative} | key
        shades = LinearSegmentedColormap.from_list(title, [*key.values()], _SHADES)
        scale = PowerNorm(0.5 if self.roots else 1, min(key), largest)
        mesh = axes.pcolormesh(np.ma.masked_equal(values, 0), cmap=shades, norm=scale)
        ticks = [0, largest / 4, largest] if self.roots else [*key]
        aspect = min(5 + 2 * len(self.rows), 30)
        bar = axes.figure.colorbar(mesh, ticks=ticks, format="{x:.3g}", pad=0.03, aspect=aspect)
        bar.ax.tick_params(length=0, labelsize=POINTS)
        bar.ax.set_frame_on(False)

    def _label(self, axes: Axes, title: str, rows: Sequence[str]) -> None:
        points = POINTS if max(len(self.rows), len(self.columns)) <= 30 else 7.5
        axes.set_title(title, fontsize=POINTS, fontweight="bold", loc="left", y=1)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows, fontsize=points)
        axes.set_xticks(np.arange(len(self.columns)) + 0.5, self.columns, fontsize=points)
        if self._upright:
            for label in axes.get_xticklabels():
                label.set(rotation=90, rotation_mode="anchor", ha="right", va="center")
        axes.set(frame_on=True, facecolor="none", ylim=(len(self.rows), 0))
        axes.spines[:].set_color(RULE)


def by_layer(
    grids: Mapping[str, Mapping[tuple[str, int], Mark]],
    colours: tuple[str, str] = (FLOW, LIT),
    grey: Collection[str] = (),
) -> Maps:
    """Maps of marks by a row's name and a layer. Layers run across, as in the network's picture."""
    places = [place for marks in reversed([*grids.values()]) for place in marks]
    rows = [*dict.fromkeys(row for row, _ in places)]
    layers = range(1 + max(layer for _, layer in places))
    named = {
        title: {
            (rows.index(row), layer): mark._replace(label=f"Layer {layer}, {row}")
            for (row, layer), mark in marks.items()
        }
        for title, marks in grids.items()
    }
    return Maps(named, [*map(short, rows)], [*map(str, layers)], colours=colours, grey=grey)


def real_head_map(
    title: str, marks: Mapping[tuple[int, int], Mark], colours: tuple[str, str] = (FLOW, LIT)
) -> Maps:
    """A cell for each (layer, head)."""
    cells = {(f"head {head}", layer): marks[layer, head] for layer, head in sorted(marks)}
    return by_layer({title: cells}, colours)
