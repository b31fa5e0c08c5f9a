"""The report's charts. They hold numbers alone, never corpus text."""

import io
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnflow.figures.svg.elements import CUT, FLOW

Series = Mapping[str, Sequence[float | None]]
_COLOURS = (FLOW, CUT)
_MOST_TICKS = 12


def chart(
    x: Sequence[int],
    series: Series,
    reaches: Mapping[str, Sequence[float]],
    x_label: str,
    y_label: str,
    *,
    bars: bool = False,
    name_tick: Callable[[int], str] = str,
) -> str:
    """Each flow's series is followed by its capacity's, drawn dashed. `reaches` are error bars."""

    def draw(axes: Axes) -> None:
        for index, (name, values) in enumerate(series.items()):
            colour, twin = divmod(index, 2)
            heights = [float("nan") if value is None else value for value in values]
            if bars:
                axes.bar(x, heights, color=FLOW)
            else:
                style = "o--" if twin else "o-"
                axes.plot(
                    x,
                    heights,
                    style,
                    markersize=3,
                    color=_COLOURS[colour],
                    label=name,
                    clip_on=False,
                )
            bar_colour = "#222222" if bars else _COLOURS[colour]
            axes.errorbar(x, heights, reaches[name], fmt="none", ecolor=bar_colour, elinewidth=0.8)
        ticks = _ticks(x)
        axes.set_xticks(ticks, map(name_tick, ticks))
        axes.set_xlim(min(x) - 0.6, max(x) + 0.6)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            axes.figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)

    return as_svg(draw)


def as_svg(draw: Callable[[Axes], None]) -> str:
    """A data URL."""
    with matplotlib.rc_context({"font.size": 10, "svg.hashsalt": "attnflow"}):
        figure = Figure(figsize=(5.2, 3), layout="constrained")
        draw(figure.subplots())
        figure.savefig(out := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + b64encode(out.getvalue()).decode()


def _ticks(x: Sequence[int]) -> list[int]:
    """Only numbers that exist, about evenly spread.

    >>> _ticks(range(6)), _ticks([0, 3, 7]), _ticks(range(30))
    ([0, 1, 2, 3, 4, 5], [0, 3, 7], [0, 3, 6, 9, 12, 15, 18, 21, 24, 27])
    """
    ticks = [x[0]]
    for number in x:
        if number - ticks[-1] > (x[-1] - x[0]) / _MOST_TICKS:
            ticks.append(number)
    return ticks
