"""A number for each real head, as a map of layers by heads."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from attnflow.core.arrays import Floats

COLOURS = ("Blues", "Reds")  # For the flow, and for the cut.


def draw_map(axes: Axes, shares: Floats, title: str, colours: str) -> None:
    """`shares` is (layer, head). Layers run across, as in the picture of the network."""
    largest = float(np.nan_to_num(shares).max()) or 1
    image = axes.imshow(
        shares.T, cmap=colours, vmin=0, vmax=largest, aspect="auto", interpolation="nearest"
    )
    axes.locator_params(integer=True, min_n_ticks=1, nbins=12)
    axes.set(xlabel="layer", ylabel="head")
    axes.set_title(title, fontsize="medium")
    axes.figure.colorbar(image, ax=axes, pad=0.02, format=PercentFormatter(1))
