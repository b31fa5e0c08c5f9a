"""Means with their intervals, bars side by side, and maps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from attnflow.core.arrays import Floats
from attnflow.figures.svg.elements import (
    FAINT,
    FLOW,
    LIT,
    RULE,
    box,
    element,
    line,
    link,
    picture,
    short,
    text,
    tint,
    widest,
)

_ROW, _PLOT = 20, 330
_CAPACITY = "#9aa5b1"


class Mark(NamedTuple):
    label: str
    value: float | None
    interval: Sequence[float] | None = None
    address: str | None = None


def dots(marks: Sequence[Mark], axis: str, *, from_zero: bool = False) -> Markup:
    """A row for each mark: a dot on its interval. An arrow shows where that leaves the axis."""
    labels = [short(mark.label, 24) for mark in marks]
    ends = axis_ends(marks)
    ticks = axis_ticks(ends + [0] * (from_zero or not ends))
    left, bottom = max(widest(labels), 20) + 12, _ROW * len(marks) + 4

    def at(value: float) -> float:
        return left + _PLOT * min(max((value - ticks[0]) / (ticks[-1] - ticks[0]), 0), 1)

    parts = []
    for tick in ticks:
        parts.append(line(at(tick), 0, at(tick), bottom, RULE if tick else FAINT))
        parts.append(text(f"{tick:.6g}", at(tick), bottom + 14, "middle", fill=FAINT))
    for row, (mark, label) in enumerate(zip(marks, labels, strict=True)):
        y, tip = _ROW * row + 12, mark.label
        drawn = [
            box(0, y - 10, left + _PLOT, _ROW, "transparent"),
            text(label, left - 10, y + 4, "end"),
        ]
        if mark.value is not None:
            tip += f": {mark.value:.4g}"
            if mark.interval:
                low, high = mark.interval
                drawn.append(line(at(low), y, at(high), y, FLOW, stroke_width=2))
                past = {"◂": (low, low < ticks[0]), "▸": (high, high > ticks[-1])}
                drawn += [
                    text(arrow, at(end), y + 4, "middle", fill=FLOW)
                    for arrow, (end, beyond) in past.items()
                    if beyond
                ]
                tip += f" ({low:.4g} to {high:.4g})"
            drawn.append(element("circle", cx=at(mark.value), cy=y, r=3.5, fill=FLOW))
        parts.append(link(mark.address, *drawn, tip=tip))
    parts.append(text(axis, left + _PLOT / 2, bottom + 32, "middle"))
    return picture(left + _PLOT + 28, bottom + 40, axis, parts)


def curves(series: Mapping[str, Mapping[int, Mark]], x_axis: str, y_axis: str) -> Markup:
    """One or two series of marks by a whole number, such as the layer, with their intervals."""
    first, *_, last = sorted(2 * [x for marks in series.values() for x in marks])
    ticks = axis_ticks(
        [0, *(end for marks in series.values() for end in axis_ends([*marks.values()]))]
    )
    left, top, width, height = 56, 26, 420, 170

    def at(x: float, y: float) -> tuple[float, float]:
        depth = min(max((ticks[-1] - y) / (ticks[-1] - ticks[0]), 0), 1)
        return left + width * (x - first + 0.5) / (last - first + 1), top + height * depth

    colours = dict(zip(series, (FLOW, _CAPACITY), strict=False))
    parts = [text(y_axis, 0, 12), text(x_axis, left + width / 2, top + height + 34, "middle")]
    parts += _key(colours, widest([y_axis]) + 20, 12) if len(series) > 1 else []
    for tick in ticks:
        y = at(first, tick)[1]
        parts.append(line(left, y, left + width, y, RULE if tick else FAINT))
        parts.append(text(f"{tick:.6g}", left - 6, y + 4, "end", fill=FAINT))
    for number in range(first, last + 1, (last - first) // 12 + 1):
        parts.append(text(str(number), at(number, 0)[0], top + height + 16, "middle", fill=FAINT))
    for shift, (name, colour) in enumerate(colours.items()):
        for number, (_, value, interval, address) in series[name].items():
            if value is not None:
                x = number + shift * min(0.4, 8 * (last - first + 1) / width)  # Side by side.
                (cx, cy), (low, high) = at(x, value), interval or (value, value)
                drawn = [line(*at(x, low), *at(x, high), colour, stroke_width=1.5)]
                drawn += [text("▾", *at(x, low), "middle", fill=colour)] * (low < ticks[0])
                drawn += [text("▴", *at(x, high), "middle", fill=colour)] * (high > ticks[-1])
                drawn.append(element("circle", cx=cx, cy=cy, r=3.5, fill=colour))
                tip = f"{x_axis} {number}, {name}: {value:.4g}"
                tip += f" ({low:.4g} to {high:.4g})" if interval else ""
                parts.append(link(address, *drawn, tip=tip, tabbed=False))
    return picture(left + width + 8, top + height + 42, f"{y_axis}, by {x_axis}", parts)


def axis_ends(marks: Sequence[Mark]) -> list[float]:
    """What an axis must span. Very long intervals are cut, or they would flatten the rest.

    >>> axis_ends([Mark("", 0, (-1, 1)), Mark("", 1, (0, 2)), Mark("", 2, (-98, 102))])
    [-1, 1, 0, 2, 0, 4]
    """
    means = [mark.value for mark in marks if mark.value is not None]
    widths = sorted(mark.interval[1] - mark.interval[0] for mark in marks if mark.interval)
    reach = max(max(means) - min(means), widths[(len(widths) - 1) // 2]) if widths else 0
    return [
        min(max(end, mark.value - reach), mark.value + reach)
        for mark in marks
        if mark.value is not None
        for end in mark.interval or [mark.value]
    ]


def twin_bars(
    labels: Sequence[str], series: Mapping[str, Floats], addresses: Sequence[str | None]
) -> Markup:
    """Two shares for each label, on one scale."""
    left = widest(labels) + 12
    largest = max(float(np.nan_to_num(each).max()) for each in series.values()) or 1
    parts = list(_key(dict(zip(series, (_CAPACITY, FLOW), strict=True)), left, 12))
    for row, (label, address) in enumerate(zip(labels, addresses, strict=True)):
        y, values = _ROW * row + 24, [float(np.nan_to_num(each[row])) for each in series.values()]
        drawn = [text(label, left - 8, y + 12, "end")]
        for n, (value, colour) in enumerate(zip(values, (_CAPACITY, FLOW), strict=True)):
            drawn.append(box(left, y + 8 * n, 200 * value / largest, 8, colour))
        shares = " and ".join(f"{value:.1%}" for value in values)
        drawn.append(
            text(shares, left + 206 * max(values) / largest + 4, y + 12, fill=FAINT, font_size=10)
        )
        parts.append(link(address, *drawn, tip=label, tabbed=False))
    return picture(left + 320, _ROW * len(labels) + 28, " beside ".join(series), parts)


Describe = Callable[[int, int], tuple[str, str | None]]


def maps(
    grids: Mapping[str, Floats],
    rows: Sequence[str],
    columns: Sequence[str],
    describe: Describe | Sequence[Describe],
    *,
    roots: bool = False,
    colours: tuple[str, str] = (FLOW, LIT),
    grey: Collection[str] = (),
) -> Markup:
    """Heat maps (row, column) side by side, each on its own scale: of square roots if `roots`.

    `describe` gives a cell's name and the address that it links to, in all maps or in each.
    `colours` are those of positive and of negative values, except in the maps that are `grey`.
    """
    cell = int(np.clip(420 // max(len(rows), len(columns)), 12, 26))
    upright = max(map(len, columns)) > 2
    left, top = widest(rows) + 8, 50 + (widest(columns) if upright else 10)
    width, parts = left + max(cell * len(columns), 230) + 24, []
    for number, (title, grid) in enumerate(grids.items()):
        x, values = number * width + left, np.nan_to_num(grid)
        of_cell = describe if callable(describe) else describe[number]
        largest = float(abs(values).max()) or 1
        shades = (FAINT, FAINT) if title in grey else colours
        deepest = {f"{largest:.3g}": shades[0]}
        deepest |= {f"{-largest:.3g}": shades[1]} if values.min() < 0 else {}
        parts += [text(title, x, 12, font_weight="bold"), *_key({"0": "white"} | deepest, x, 32)]
        small = {"font_size": min(cell - 2, 12)}
        parts += [
            text(r, x - 5, top + cell * (n + 0.75), "end", **small) for n, r in enumerate(rows)
        ]
        for n, label in enumerate(columns):
            middle = x + cell * (n + 0.5 + 0.25 * upright)
            turned = f"rotate(-90 {middle} {top - 5})" if upright else None
            anchor = None if upright else "middle"
            parts.append(text(label, middle, top - 5, anchor, transform=turned, **small))
        for row, column in np.argwhere(values).tolist():
            value, (name, address) = float(values[row, column]), of_cell(row, column)
            colour = tint(shades[value < 0], (abs(value) / largest) ** (1 - roots / 2))
            drawn = box(x + cell * column, top + cell * row, cell, cell, colour)
            parts.append(link(address, drawn, tip=f"{name}: {value:.4g}", tabbed=False))
        frame: Any = {"width": cell * len(columns), "height": cell * len(rows)}
        parts.append(element("rect", x=x, y=top, fill="none", stroke=RULE, **frame))
    return picture(width * len(grids), top + cell * len(rows) + 4, ", ".join(grids), parts)


def real_head_map(
    title: str, marks: Mapping[tuple[int, int], Mark], colours: tuple[str, str] = (FLOW, LIT)
) -> Markup:
    """A cell for each (layer, head). Layers run across, as in the picture of the network."""
    grid = np.zeros(np.max([*marks], axis=0) + 1)
    grid[*np.transpose([*marks])] = np.array([mark.value for mark in marks.values()], float)

    def describe(head: int, layer: int) -> tuple[str, str | None]:
        _, _, interval, address = marks[layer, head]
        ends = " ({:.4g} to {:.4g})".format(*interval) if interval else ""
        return f"Layer {layer}, head {head}{ends}", address

    heads, layers = [f"head {n}" for n in range(grid.shape[1])], [*map(str, range(len(grid)))]
    return maps({title: grid.T}, heads, layers, describe, colours=colours)


def _key(colours: Mapping[str, str], x: float, y: float) -> Iterator[str]:
    for name, colour in colours.items():
        yield element("rect", x=x, y=y - 10, width=12, height=12, fill=colour, stroke=RULE)
        yield text(name, x + 16, y, fill=FAINT)
        x += widest([name]) + 28


def axis_ticks(values: Sequence[float]) -> list[float]:
    """
    >>> axis_ticks([0.13, 0.58]), axis_ticks([1.0, 1.0000001])
    ([0.0, 0.2, 0.4, 0.6], [0.999, 1.0, 1.001, 1.002])
    """
    low, high = min(values), max(values)
    if high - low <= 1e-4 * abs(high):  # Rounding is no difference to enlarge.
        low, high = low - (1e-3 * abs(low) or 1), high + (1e-3 * abs(high) or 1)
    found = MaxNLocator(4, steps=[1, 2, 5]).tick_values(low, high)
    return [float(f"{tick:.6g}") + 0.0 for tick in found]
