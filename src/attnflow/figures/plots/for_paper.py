"""A page's chart as a file for a paper, at its natural size or at a given one."""

import logging

import matplotlib
from matplotlib.text import Text

from attnflow.figures.charts.chart import Chart
from attnflow.figures.plots.fitting import fit
from attnflow.figures.plots.fonts import choose_fonts
from attnflow.figures.plots.plot import NO_FONT, PLAIN_TEXT, saved

log = logging.getLogger(__name__)


def saved_chart(chart: Chart, form: str, inches: tuple[float, float] | None, caption: str) -> bytes:
    """The `caption` goes into the file's metadata."""
    with matplotlib.rc_context(PLAIN_TEXT):
        figure, _ = chart.draw(inches)
        families, missing = choose_fonts(text.get_text() for text in figure.findobj(Text))
        if missing:
            log.warning("%s", NO_FONT)
        with matplotlib.rc_context({"font.family": families}):
            figure, _ = chart.draw(inches)
            fit(figure, "give a larger --size")
            return saved(figure, form, caption)
