"""A chart's links lie on its marks, and its text stays text, in a browser and in a file."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from attnflow.figures.charts import recent
from attnflow.figures.charts.bars import TwinBars
from attnflow.figures.charts.chart import Mark
from attnflow.figures.charts.intervals import Curves, Dots, Lines
from attnflow.figures.charts.maps import Maps, by_layer, share_scale
from attnflow.figures.charts.on_page import as_svg
from attnflow.figures.svg.elements import AGAINST, FLOW, FOR, WHOLE_LABELS

WORDS = ["$x^$ or $6", "</svg><b>&", "_private"]
MARKS = [Mark(word, n, (n - 0.5, n + 0.5), f"?n={n}&x") for n, word in enumerate(WORDS, 1)]
CHARTS = [
    Dots(MARKS, "$a$"),
    Curves({"flow": dict(enumerate(MARKS)), "$a$": {0: Mark("", None)}}, "layer", "$a$"),
    Lines({"_word": MARKS}, "$a$"),
    TwinBars(WORDS, {"$a$": np.ones(3), "flow": np.arange(3.0)}, [m.address for m in MARKS]),
    Maps({"$a$": {(n, n): mark for n, mark in enumerate(MARKS)}}, WORDS, WORDS),
]
each_chart = pytest.mark.parametrize("chart", CHARTS, ids=lambda chart: type(chart).__name__)


def find(chart, tag):
    return ElementTree.fromstring(as_svg(chart)).findall(f".//{{*}}{tag}")


def middle(path):
    points = np.array(re.findall(r"([\d.]+),([\d.]+)", path.get("d")), float)
    return (points.min(0) + points.max(0)) / 2


def tips_at(chart, x, y):
    found = []
    for title, area in find(chart, "a"):
        left, top, width, height = (float(area.get(n)) for n in ("x", "y", "width", "height"))
        if left < x < left + width and top < y < top + height:
            found.append(title.text)
    return found


@each_chart
def test_a_users_words_stay_text_and_each_mark_has_its_link(chart):
    expected = {"$a$"} if isinstance(chart, Curves) else {"$a$", *WORDS}
    assert expected <= {each.text for each in find(chart, "text")}
    assert [each.get("href") for each in find(chart, "a")] == [mark.address for mark in MARKS]


@pytest.mark.filterwarnings("error")
def test_any_script_is_written_without_a_font_for_it():
    assert "東京🍕" in as_svg(Dots([Mark("東京🍕", 1)], "score"))


@pytest.mark.parametrize("chart", CHARTS[:3], ids=lambda chart: type(chart).__name__)
def test_a_dot_lies_under_its_own_tooltip(chart):
    dots = [each for each in find(chart, "path") if each.get("fill") in (FLOW, "#0072b2")]
    tips = [tips_at(chart, *middle(dot)) for dot in dots[:3]]
    assert [tip.split(": ")[-1] for (tip,) in tips] == [
        "1 (0.5 to 1.5)",
        "2 (1.5 to 2.5)",
        "3 (2.5 to 3.5)",
    ]


def test_a_cell_has_the_colour_of_its_sign_under_its_own_tooltip():
    marks = {("a", 0): Mark("", 2, None, "?a"), ("b", 2): Mark("", -2, None, "?b")}
    chart = by_layer({"fall": marks})
    for colour, tip in ((FOR, "Layer 0, a: 2"), (AGAINST, "Layer 2, b: -2")):
        cell = next(each for each in find(chart, "path") if each.get("fill") == colour)
        left, top, right, bottom, _ = map(float, re.findall(r"[\d.]+", cell.get("d")))
        assert tips_at(chart, (left + right) / 2, (top + bottom) / 2) == [tip]


def test_maps_side_by_side_share_a_scale_and_mark_exact_and_unknown_cells():
    weak, strong = (
        {("a", 0): Mark("", 1, exact=True)},
        {("a", 0): Mark("", -4), ("a", 1): Mark("", 0)},
    )
    figure, spots = by_layer({"weak": weak, "strong": strong}).draw()
    first, second = (axes for axes in figure.axes if axes.get_title("left"))
    assert {axes.collections[0].get_clim() for axes in (first, second)} == {(-4, 4)}
    assert [line.get_xydata().tolist() for line in first.lines + second.lines] == [[[0.5, 0.5]]]
    (stroke,) = first.patches + second.patches
    assert stroke.get_path().vertices.tolist() == [[1, 1], [2, 0]]
    assert [spot.tip.endswith("exact") for spot in spots] == [True, False, False]
    apart = share_scale([by_layer({"weak": weak}), by_layer({"strong": strong})])
    assert {chart.draw()[0].axes[0].collections[0].get_clim() for chart in apart} == {(-4, 4)}


def test_rows_whose_names_begin_alike_stay_apart():
    marks = {("a long name of a span, " + end, 0): Mark("", 1, None, end) for end in "ab"}
    assert len(find(by_layer({"size": marks}), "a")) == 2


def test_an_interval_that_leaves_the_axis_ends_in_arrows():
    figure, _ = Dots([*MARKS, Mark("wide", 2, (-98, 102))], "score").draw()
    (axes,) = figure.axes
    arrows = {line.get_marker(): line.get_xydata().tolist() for line in axes.lines}
    assert [*arrows["<"], *arrows[">"]] == [[end, 3] for end in axes.get_xlim()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [None, 0, float("nan")])
def test_a_chart_with_nothing_to_show_is_drawn(value):
    mark = Mark("a", value)
    for chart in (
        Dots([mark], "score"),
        Curves({"flow": {0: mark}}, "layer", "score"),
        Lines({"a": [mark]}, "score"),
        Maps({"score": {(0, 0): mark}}, ["a"], ["b"]),
    ):
        assert "score" in as_svg(chart) and "nan," not in as_svg(chart)


def test_threads_draw_the_same_and_leave_the_callers_settings_alone():
    with matplotlib.rc_context({"text.usetex": True}), ThreadPoolExecutor(4) as pool:
        before = dict(matplotlib.rcParams)
        drawn = [*pool.map(as_svg, CHARTS * 2)]
        assert dict(matplotlib.rcParams) == before
    assert drawn == [*map(as_svg, CHARTS)] * 2


@each_chart
def test_a_chart_is_drawn_once_whatever_its_links(chart, monkeypatch):
    assert recent.recent_svg(chart) == as_svg(chart)
    monkeypatch.setattr(recent, "as_svg", drawing := Mock(wraps=as_svg))
    elsewhere = chart.relinked(lambda address: address and f'{address}&layer="2"')
    assert recent.recent_svg(elsewhere) == as_svg(elsewhere) != as_svg(chart)
    assert not drawing.called


def test_a_chart_is_drawn_again_for_other_numbers_or_whole_labels():
    label = '<a href="0" and a label too long to be shown whole'
    first, second = (Dots([Mark(label, value, address="?a")], "score") for value in (1, 2))
    assert recent.recent_svg(first) == as_svg(first) != as_svg(second) == recent.recent_svg(second)
    shortened, before = as_svg(first), WHOLE_LABELS.set(True)
    try:
        assert recent.recent_svg(first) == as_svg(first) != shortened
    finally:
        WHOLE_LABELS.reset(before)


@each_chart
@pytest.mark.filterwarnings("error")
def test_a_chart_makes_a_figure_of_any_size(chart):
    figure, _ = chart.draw((3.3, 2.5))
    figure.savefig(file := io.BytesIO(), format="pdf")
    assert b"/MediaBox [ 0 0 237.6 180 ]" in file.getvalue()
