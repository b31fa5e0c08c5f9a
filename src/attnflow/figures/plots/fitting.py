"""Making a picture's lettering fit the size that was asked for."""

import logging
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text

from attnflow.errors import SettingsError

log = logging.getLogger(__name__)

_LEAST_POINTS = 4.0
DRAWN_IN_POINTS = "points"  # The label of axes whose lettering is placed by hand.


def fit(figure: Figure, fix: str) -> None:
    """Shrink labels that overlap, but not below a size that is legible in print."""
    for _ in range(2):  # Smaller labels leave the axes more room, or move them.
        _lay_out(figure, fix)
        crowded = False
        for labels in _neighbours(figure):
            points = float(labels[0].get_fontsize()) * _room(labels)
            crowded |= points < 0.8 * _LEAST_POINTS
            for label in labels:
                label.set_fontsize(max(points, _LEAST_POINTS))
    for axes in (each for each in figure.axes if each.get_label() == DRAWN_IN_POINTS):
        scale = min(1, axes.get_window_extent().height * 72 / figure.dpi / axes.get_ylim()[0])
        axes.set_xlim(0, axes.get_xlim()[1] / scale)
        for text in axes.texts:
            text.set_fontsize(points := float(text.get_fontsize()) * scale)
            crowded |= points < _LEAST_POINTS
    if crowded:
        log.warning("At this size some labels overlap or are too small; %s.", fix)


def _lay_out(figure: Figure, fix: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "constrained_layout not applied")
        try:
            figure.draw_without_rendering()
        except UserWarning:
            raise SettingsError(f"The picture does not fit in that size; {fix}.") from None


def _neighbours(figure: Figure) -> Iterator[Sequence[Text]]:
    for of_panel in [panel.axes for panel in figure.subfigs] or [figure.axes]:
        shown = [axes for axes in of_panel if axes.get_visible()]
        groups = [[axes.title for axes in shown]]
        groups += [axis.get_ticklabels() for axes in shown for axis in (axes.xaxis, axes.yaxis)]
        written = ([label for label in group if label.get_text()] for group in groups)
        yield from (group for group in written if len(group) > 1)


def _room(labels: Sequence[Text]) -> float:
    """The factor, at most 1, by which these labels must shrink so that no two overlap."""
    corners = np.array([label.get_window_extent().get_points() for label in labels])
    middles, sizes = corners.mean(1), np.ptp(corners, axis=1)
    apart = 2 * abs(np.diff(middles, axis=0)) / (sizes[1:] + sizes[:-1])
    return min(1.0, 0.95 * float(apart.max(1).min()))
