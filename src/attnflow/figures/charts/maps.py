"""Heat maps side by side. They share one scale, and their rows' labels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from attnflow.figures.charts.chart import POINTS, Chart, Mark, Relink, Spot, plain_axes, shades_of
from attnflow.figures.svg.elements import AGAINST, FOR, INK, RULE, short, widest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Cells = Mapping[tuple[int, int], Mark]  # By row and column. A mark's label names its cell.


@dataclass(frozen=True)
class Maps(Chart):
    grids: Mapping[str, Cells]  # By title.
    rows: Sequence[str]
    columns: Sequence[str]
    roots: bool = False  # Shade by the square root. The values must not be negative.
    # By title, the colour of each map whose values cannot be negative. The others are signed.
    colours: Mapping[str, str] = field(default_factory=dict)
    reach: float = 0  # The scale covers this too, so that it is that of other maps on the page.
    sparse: bool = False  # A cell with no mark is 0. Otherwise it is unknown, and struck out.
    across: str = ""  # What the columns are.

    @property
    def label(self) -> str:
        return ", ".join(self.grids)

    @property
    def pixels(self) -> tuple[float, float]:
        cell = np.clip(420 // max(len(self.rows), len(self.columns)), 12, 26)
        width = max(cell * len(self.columns), widest(self.grids)) + 85
        height = max(cell * len(self.rows), 45) + (widest(self.columns) if self._upright else 14)
        return widest(self.rows) + width * len(self.grids), height + 40 + 18 * bool(self.across)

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
            self._mark(axes, cells)
            self._label(axes, title, self.rows if number == 1 else [])
            for (row, column), mark in cells.items():
                corners = (column, row), (column + 1, row + 1)
                spots.append(Spot(corners, axes.transData, mark.tip(mark.label), mark.address))
        return spots

    def _shade(self, axes: Axes, title: str, cells: Cells) -> None:
        from matplotlib.colors import PowerNorm

        values = np.zeros((len(self.rows), len(self.columns)))
        for place, mark in cells.items():
            values[place] = mark.value or 0
        every = (mark for each in self.grids.values() for mark in each.values())
        largest = max(self.reach, largest_of(every)) or 1
        if title in self.colours:
            shades = shades_of(self.colours[title])
            ticks = [0, largest / 4, largest] if self.roots else [0, largest]
        else:
            shades, ticks = shades_of(AGAINST, FOR), [-largest, 0, largest]
        scale = PowerNorm(0.5 if self.roots else 1, ticks[0], largest)
        shaded = np.ma.masked_equal(np.nan_to_num(values), 0)
        mesh = axes.pcolormesh(shaded, cmap=shades, norm=scale)
        aspect = min(5 + 2 * len(self.rows), 30)
        bar = axes.figure.colorbar(mesh, ticks=ticks, format="{x:.3g}", pad=0.03, aspect=aspect)
        bar.ax.tick_params(length=0, labelsize=POINTS)
        bar.ax.set_frame_on(False)

    def _mark(self, axes: Axes, cells: Cells) -> None:
        """A dot on each exact cell, and a stroke through each unknown one."""
        from matplotlib.patches import PathPatch
        from matplotlib.path import Path

        if exact := [place for place, mark in cells.items() if mark.exact]:
            rows, columns = np.transpose(exact) + 0.5
            axes.plot(columns, rows, "o", color=INK, markersize=2.2, markeredgewidth=0)
        known = {place for place, mark in cells.items() if mark.value is not None}
        every = np.ndindex(len(self.rows), len(self.columns))
        if not self.sparse and (unknown := [place for place in every if place not in known]):
            ends = [end for y, x in unknown for end in ((x, y + 1), (x + 1, y))]
            strokes = Path(ends, [Path.MOVETO, Path.LINETO] * len(unknown))
            axes.add_artist(PathPatch(strokes, fill=False, edgecolor=RULE, linewidth=0.8))

    def _label(self, axes: Axes, title: str, rows: Sequence[str]) -> None:
        points = POINTS if max(len(self.rows), len(self.columns)) <= 30 else 7.5
        axes.set_title(title, fontsize=POINTS, fontweight="bold", loc="left", y=1)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows, fontsize=points)
        axes.set_xticks(np.arange(len(self.columns)) + 0.5, self.columns, fontsize=points)
        axes.set_xlabel(self.across, fontsize=POINTS)
        if self._upright:
            for label in axes.get_xticklabels():
                label.set(rotation=90, rotation_mode="anchor", ha="right", va="center")
        axes.set(frame_on=True, facecolor="none", ylim=(len(self.rows), 0))
        axes.spines[:].set_color(RULE)


def largest_of(marks: Iterable[Mark]) -> float:
    return float(np.nan_to_num([abs(mark.value or 0) for mark in marks]).max(initial=0))


def share_scale(charts: Sequence[Maps]) -> list[Maps]:
    """The same maps, all on the scale of the one with the largest value."""
    grids = (cells for chart in charts for cells in chart.grids.values())
    reach = largest_of(mark for cells in grids for mark in cells.values())
    return [replace(chart, reach=reach) for chart in charts]


def by_layer(
    grids: Mapping[str, Mapping[tuple[str, int], Mark]], colours: Mapping[str, str] | None = None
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
    return Maps(
        named, [*map(short, rows)], [*map(str, layers)], colours=colours or {}, across="layer"
    )


def real_head_map(
    title: str, marks: Mapping[tuple[int, int], Mark], colour: str | None = None
) -> Maps:
    """A cell for each (layer, head). Without a `colour`, the values are signed."""
    cells = {(f"head {head}", layer): marks[layer, head] for layer, head in sorted(marks)}
    return by_layer({title: cells}, {title: colour} if colour else None)
