"""The report's charts. They hold numbers alone, never corpus text."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure

from attnflow.figures.plot import CUT, FLOW, QUIET

Series = Mapping[str, Sequence[float | None]]
_COLOURS = (FLOW, CUT, QUIET)


def chart(
    x: Sequence[float], series: Series, x_label: str, y_label: str, *, bars: bool = False
) -> str:
    """An SVG, as a data URL. A series of attention is the dashed twin of the one before."""
    with matplotlib.rc_context({"font.size": 10, "svg.hashsalt": "attnflow"}):
        figure = Figure(figsize=(5.2, 3), layout="constrained")
        axes, colour = figure.subplots(), -1
        for name, values in series.items():
            twin = name.endswith("attention") and colour >= 0
            colour += not twin
            heights = [float("nan") if value is None else value for value in values]
            if bars:
                axes.bar(x, heights, color=_COLOURS[colour])
            else:
                axes.plot(
                    x,
                    heights,
                    "--" if twin else "-",
                    marker="o",
                    markersize=3,
                    color=_COLOURS[colour],
                    label=name,
                )
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_ylim(bottom=0)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
        figure.savefig(out := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + b64encode(out.getvalue()).decode()
