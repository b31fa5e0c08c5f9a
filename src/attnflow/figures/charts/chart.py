"""What all charts share: the marks that they show, and how one becomes a Matplotlib figure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from attnflow.figures.svg.elements import INK, RULE

if TYPE_CHECKING:  # A terminal prints the same sections, and need not wait for Matplotlib.
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure
    from matplotlib.transforms import Transform

DPI = 96  # So that a figure's pixel is a browser's.
POINTS = 9
_SHADES = 65  # An odd number, so that the middle one of a signed map is white.

Relink = Callable[[str | None], str | None]  # From a link's address to another.


class Mark(NamedTuple):
    """One number of a chart. On a page it links to `address`."""

    label: str
    value: float | None
    interval: Sequence[float] | None = None
    address: str | None = None
    exact: bool = False  # In a map of estimates: it was really measured.

    def tip(self, name: str) -> str:
        """
        >>> Mark("", 0.5, (0.25, 0.75)).tip("layer 2")
        'layer 2: 0.5 (0.25 to 0.75)'
        """
        if self.value is None:
            return name
        ends = " ({:.4g} to {:.4g})".format(*self.interval) if self.interval else ""
        return f"{name}: {self.value:.4g}{ends}" + ", exact" * self.exact

    def relinked(self, relink: Relink) -> Mark:
        return self._replace(address=relink(self.address))


class Spot(NamedTuple):
    """A rectangle of a figure that has a tooltip and a link when the figure is on a page."""

    corners: tuple[tuple[float, float], tuple[float, float]]
    transform: Transform
    tip: str
    address: str | None
    tabbed: bool = False  # Whether the Tab key stops there.


class Chart(ABC):
    """Nothing here uses pyplot or sets rcParams, since the explorer draws in many threads."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What the chart shows, for a screen reader."""

    @property
    @abstractmethod
    def pixels(self) -> tuple[float, float]:
        """Its natural width and height."""

    @abstractmethod
    def fill(self, figure: Figure) -> list[Spot]:
        """Draw into an empty figure of any size."""

    @abstractmethod
    def relinked(self, relink: Relink) -> Self:
        """The same chart, with other addresses."""

    def draw(self, inches: tuple[float, float] | None = None) -> tuple[Figure, list[Spot]]:
        from matplotlib.figure import Figure
        from matplotlib.text import Text

        width, height = self.pixels
        size = inches or (width / DPI, height / DPI)
        figure = Figure(size, DPI, facecolor="white", layout="constrained")
        spots = self.fill(figure)
        for text in figure.findobj(Text):  # A user's "$5 or $6" is no formula.
            text.set(parse_math=False, usetex=False, color=INK)
        return figure, spots


def plain_axes(figure: Figure, place: tuple[int, int, int] = (1, 1, 1)) -> Axes:
    """Axes with labels, but no frame, ticks or grid, whatever style the caller has set."""
    axes = figure.add_subplot(*place, frame_on=False, axisbelow=True)
    axes.tick_params(length=0, labelsize=POINTS, gridOn=False, grid_color=RULE)
    return axes


def shades_of(*colours: str) -> Colormap:
    """From white to one colour, or from one through white to another."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("", [*colours[:-1], "white", colours[-1]], _SHADES)


def add_legend(axes: Axes) -> None:
    """One row above the axes."""
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=2,
        frameon=False,
        fontsize=POINTS,
        borderpad=0,
    )


def row_spot(axes: Axes, row: int, tip: str, address: str | None, tabbed: bool) -> Spot:
    """A whole row, with its label."""
    from matplotlib.transforms import blended_transform_factory

    across = blended_transform_factory(axes.figure.transFigure, axes.transData)
    return Spot(((0, row - 0.5), (1, row + 0.5)), across, tip, address, tabbed)
