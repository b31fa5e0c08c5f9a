"""Means with their intervals: in rows, or along the layers, lengths, sizes or runs."""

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
from attnflow.figures.svg.elements import AGAINST, ATTENTION, FAINT, FLOW, FOR, short, widest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's, which differ in every common kind of colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_BAND = "#e3f1ec"
Limits = tuple[float, float]


@dataclass(frozen=True)
class Dots(Chart):
    """A row for each mark."""

    marks: Sequence[Mark]
    measure: str
    from_zero: bool = False
    colour: str | None = FLOW  # None is for signed numbers, which get the colour of their sign.

    @property
    def label(self) -> str:
        return self.measure

    @property
    def pixels(self) -> tuple[float, float]:
        return widest(self._names) + 370, 20 * len(self.marks) + 50

    @property
    def _names(self) -> list[str]:
        return [short(mark.label, 24) for mark in self.marks]

    def relinked(self, relink: Relink) -> Self:
        return replace(self, marks=[mark.relinked(relink) for mark in self.marks])

    def fill(self, figure: Figure) -> list[Spot]:
        axes, rows = plain_axes(figure), dict(enumerate(self.marks))
        limits = axes.set_xlim(value_limits(self.marks, self.from_zero or not self.colour))
        _value_axis(axes.xaxis, self.measure)
        axes.set_yticks([*rows], self._names)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.tick_params("y", pad=7)  # Room for an arrow.
        if limits[0] <= 0 <= limits[1]:
            axes.axvline(0, color=FAINT, linewidth=0.8)
        colours = [self.colour or (AGAINST if (m.value or 0) < 0 else FOR) for m in self.marks]
        for colour in dict.fromkeys(colours):
            own = [row for row in rows if colours[row] == colour]
            _plot(axes, own, [rows[row] for row in own], limits, colour, in_rows=True)
        return [
            row_spot(axes, row, mark.tip(mark.label), mark.address, tabbed=True)
            for row, mark in rows.items()
        ]


@dataclass(frozen=True)
class Curves(Chart):
    """One or two series of marks, by a whole number such as the layer."""

    series: Mapping[str, Mapping[int, Mark]]
    by: str
    measure: str
    colour: str = FLOW

    @property
    def label(self) -> str:
        return f"{self.measure}, by {self.by}"

    @property
    def pixels(self) -> tuple[float, float]:
        return 490, 240

    def relinked(self, relink: Relink) -> Self:
        series = {
            name: {number: mark.relinked(relink) for number, mark in marks.items()}
            for name, marks in self.series.items()
        }
        return replace(self, series=series)

    def fill(self, figure: Figure) -> list[Spot]:
        axes, spots = plain_axes(figure), []
        numbers = [number for marks in self.series.values() for number in marks]
        every = [mark for marks in self.series.values() for mark in marks.values()]
        limits = _upright(axes, self.measure, value_limits(every, from_zero=True))
        axes.set_xlim(min(numbers) - 0.5, max(numbers) + 0.5)
        axes.set_xlabel(self.by, fontsize=POINTS)
        axes.locator_params("x", nbins=12, integer=True, min_n_ticks=1)
        axes.xaxis.set_major_formatter("{x:g}")
        shifts = _side_by_side(len(self.series), max(numbers) - min(numbers) + 1)
        for (name, marks), colour, shift in zip(
            self.series.items(), (self.colour, ATTENTION)[: len(shifts)], shifts, strict=True
        ):
            _plot(axes, [n + shift for n in marks], [*marks.values()], limits, colour, name)
            for number, mark in marks.items():
                spots += _spot(axes, number + shift, mark, f"{self.by} {number}, {name}")
        if len(self.series) > 1:
            add_legend(axes)
        return spots


@dataclass(frozen=True)
class BySize(Chart):
    """A line over sizes that grow by factors, with a band where it should lie."""

    marks: Mapping[int, Mark]
    by: str
    measure: str
    band: Limits

    @property
    def label(self) -> str:
        return f"{self.measure}, by {self.by}"

    @property
    def pixels(self) -> tuple[float, float]:
        return 490, 240

    def relinked(self, relink: Relink) -> Self:
        return replace(self, marks={n: mark.relinked(relink) for n, mark in self.marks.items()})

    def fill(self, figure: Figure) -> list[Spot]:
        axes, marks, places = plain_axes(figure), [*self.marks.values()], np.log2([*self.marks])
        ends = [Mark("", end) for end in self.band]
        limits = _upright(axes, self.measure, value_limits([*marks, *ends], from_zero=True))
        axes.axhspan(*self.band, color=_BAND, linewidth=0, zorder=0)
        axes.set_xlim(places[0] - 0.5, places[-1] + 0.5)
        named = slice(None, None, -(-len(places) // 10))
        axes.set_xticks(places[named], [f"{size:,}" for size in self.marks][named])
        axes.set_xlabel(f"{self.by}, on a logarithmic scale", fontsize=POINTS)
        axes.plot(places, _numbers(marks)[0], color=FLOW, linewidth=1.1)
        _plot(axes, places.tolist(), marks, limits, FLOW)
        return [
            spot
            for place, (size, mark) in zip(places, self.marks.items(), strict=True)
            for spot in _spot(axes, place, mark, f"{size:,} {self.by}")
        ]


@dataclass(frozen=True)
class Lines(Chart):
    """Lines over a few runs in order. Each series has a mark for each run, labelled by its name."""

    series: Mapping[str, Sequence[Mark]]
    measure: str

    @property
    def label(self) -> str:
        return f"{self.measure}, by run"

    @property
    def pixels(self) -> tuple[float, float]:
        return 440 + widest(map(short, self.series)), 230 + 0.8 * widest(self._runs) * self._slanted

    @property
    def _runs(self) -> list[str]:
        return [short(mark.label, 20) for mark in next(iter(self.series.values()))]

    @property
    def _slanted(self) -> bool:
        return widest(self._runs) * len(self._runs) > 300

    def relinked(self, relink: Relink) -> Self:
        series = {
            name: [mark.relinked(relink) for mark in marks] for name, marks in self.series.items()
        }
        return replace(self, series=series)

    def fill(self, figure: Figure) -> list[Spot]:
        axes, spots, n_runs = plain_axes(figure), [], len(self._runs)
        every = [mark for marks in self.series.values() for mark in marks]
        limits = _upright(axes, self.measure, value_limits(every, from_zero=False))
        axes.set_xlim(-0.5, n_runs - 0.5)
        axes.set_xticks(range(n_runs), self._runs)
        for label in axes.get_xticklabels() if self._slanted else ():
            label.set(rotation=50, rotation_mode="anchor", horizontalalignment="right")
        shifts, lines = _side_by_side(len(self.series), n_runs), []
        for (name, marks), colour, shift in zip(
            self.series.items(), COLOURS[: len(shifts)], shifts, strict=True
        ):
            places = [run + shift for run in range(n_runs)]
            means, _ = _numbers(marks)
            lines += axes.plot(places, means, color=colour, linewidth=1.1)
            _plot(axes, places, marks, limits, colour)
            for place, mark in zip(places, marks, strict=True):
                spots += _spot(axes, place, mark, f"{name}, {mark.label}")
        names = [*map(short, self.series)]
        figure.legend(lines, names, loc="outside right upper", frameon=False, fontsize=POINTS)
        return spots


def value_limits(marks: Sequence[Mark], from_zero: bool) -> Limits:
    """What an axis spans. Very long intervals are cut, or they would flatten the rest.

    >>> value_limits([Mark("", 0, (-1, 1)), Mark("", 1, (0, 2)), Mark("", 2, (-98, 102))], False)
    (-1.25, 4.25)
    """
    means, intervals = _numbers(marks)
    known = np.isfinite(means)
    means, intervals = means[known], intervals[:, known]
    ends = means.tolist()
    if widths := sorted(width for width in intervals[1] - intervals[0] if np.isfinite(width)):
        reach = max(np.ptp(means), widths[(len(widths) - 1) // 2])
        cut = np.clip(intervals, means - reach, means + reach)
        ends += cut[np.isfinite(cut)].tolist()
    if from_zero or not ends:
        ends.append(0)
    low, high = min(ends), max(ends)
    margin = 0.05 * (high - low)
    if high - low <= 1e-4 * abs(high):  # Rounding is no difference to enlarge.
        margin = 1e-3 * abs(high) or 1
    return low - margin, high + margin


def _numbers(marks: Sequence[Mark]) -> tuple[Floats, Floats]:
    """The means, and the low and high ends (2, mark) of their intervals. What is unknown is NaN."""
    ends = [mark.interval or (None, None) for mark in marks]
    return np.array([mark.value for mark in marks], float), np.array(ends, float).reshape(-1, 2).T


def _value_axis(axis: Axis, measure: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5]))
    axis.set_major_formatter("{x:.6g}")
    axis.set_label_text(measure, fontsize=POINTS)
    axis.grid(True)


def _upright(axes: Axes, measure: str, limits: Limits) -> Limits:
    """Put the values on the vertical axis."""
    _value_axis(axes.yaxis, measure)
    if limits[0] <= 0 <= limits[1]:
        axes.axhline(0, color=FAINT, linewidth=0.8)
    return axes.set_ylim(limits)


def _side_by_side(n_series: int, n_places: int) -> list[float]:
    """How far to shift each series, so that no interval hides another."""
    step = min(0.6 / n_series, n_places / 70)  # At most a dot's width.
    return [step * (n - (n_series - 1) / 2) for n in range(n_series)]


def _plot(
    axes: Axes,
    places: Sequence[float],
    marks: Sequence[Mark],
    limits: Limits,
    colour: str,
    name: str = "",
    *,
    in_rows: bool = False,
) -> None:
    """A dot on each interval. An arrow shows where an interval leaves the axis."""
    at = np.array(places)
    means, ends = _numbers(marks)
    drawn = np.clip(ends, *limits)

    def markers(where: Floats, values: Floats, shape: str, label: str = "") -> None:
        x, y = (values, where) if in_rows else (where, values)
        axes.plot(x, y, shape, color=colour, markersize=4.5, label=label, clip_on=False)

    (axes.hlines if in_rows else axes.vlines)(at, drawn[0], drawn[1], colour, linewidth=1.2)
    markers(at, means, "o", name)
    for whole, cut, arrow in zip(ends, drawn, "<>" if in_rows else "v^", strict=True):
        if (beyond := abs(whole - cut) > 0).any():
            markers(at[beyond], cut[beyond], arrow)


def _spot(axes: Axes, place: float, mark: Mark, name: str) -> list[Spot]:
    if mark.value is None:
        return []
    low, high = np.clip(mark.interval or [mark.value] * 2, *axes.get_ylim())
    return [Spot(((place, low), (place, high)), axes.transData, mark.tip(name), mark.address)]
