"""A chart as SVG for a page: Matplotlib's drawing, under a link and a tooltip for each mark.

Matplotlib lays out and draws everything, but through the small backend below. Its own SVG backend
keeps text as text, and its ids the same each time, only by rcParams, which every thread of the
explorer shares with the user's notebook. On the charts of real runs it also wrote at least a
quarter more, and for most of them took about 1.5 times as long.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.backend_bases import FigureCanvasBase, GraphicsContextBase, RendererBase
from matplotlib.colors import to_hex, to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Transform
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from attnflow.figures.charts.chart import DPI, Chart, Spot
from attnflow.figures.svg.elements import box, element, link, picture, text, widest

_ANCHORS = {"left": ("start", 0), "center": ("middle", 0.5), "right": ("end", 1)}
_PIXELS_IN_A_POINT = DPI / 72
_LEAST_SPOT = 8  # pixels


def as_svg(chart: Chart) -> Markup:
    figure, spots = chart.draw()
    width, height = figure.bbox.size
    renderer = _Canvas(figure).get_renderer()
    figure.draw(renderer)
    links = element("g", *_links(spots, height), **{"class": "spots"})
    return picture(width, height, chart.label, [*renderer.elements, links])


def _links(spots: Iterable[Spot], height: float) -> Iterable[str]:
    for spot in spots:
        corners = spot.transform.transform(spot.corners)
        x, y = corners.mean(0).tolist()
        wide, tall = np.maximum(abs(corners[1] - corners[0]), _LEAST_SPOT).tolist()
        area = box(x - wide / 2, height - y - tall / 2, wide, tall, "transparent")
        yield link(spot.address, area, tip=spot.tip, tabbed=spot.tabbed)


class _Renderer(RendererBase):
    """Writes plain lines, shapes and text. It neither clips nor draws images."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__()
        self.elements: list[str] = []
        self._size = width, height
        self._downwards = Affine2D().scale(1, -1).translate(0, height)

    def get_canvas_width_height(self) -> tuple[float, float]:
        return self._size

    def points_to_pixels(self, points: ArrayLike) -> ArrayLike:
        return np.multiply(points, _PIXELS_IN_A_POINT)

    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: object
    ) -> tuple[float, float, float]:
        """An estimate, since the browser chooses the font. It needs no font for any script."""
        size = prop.get_size_in_points() * _PIXELS_IN_A_POINT
        return widest([s]) * size / 12, size, 0.22 * size

    def draw_path(
        self,
        gc: GraphicsContextBase,
        path: Path,
        transform: Transform,
        rgbFace: ColorType | None = None,
    ) -> None:
        width = gc.get_linewidth() * _PIXELS_IN_A_POINT if gc.get_rgb()[3] else 0
        lines = path.to_polygons(transform + self._downwards, closed_only=False)
        lines = [line for line in lines if np.isfinite(line).all()]  # NaN is "nothing to draw".
        points = (" ".join(f"{x:.1f},{y:.1f}" for x, y in np.asarray(line)) for line in lines)
        fill = to_hex(rgbFace) if rgbFace is not None and to_rgba(rgbFace)[3] else "none"
        stroke = to_hex(gc.get_rgb()) if width else None
        if outline := "".join(f"M{each}" for each in points):
            self.elements.append(
                element("path", d=outline, fill=fill, stroke=stroke, stroke_width=width or None)
            )

    def draw_quad_mesh(
        self,
        gc: GraphicsContextBase,
        master_transform: Transform,
        meshWidth: int,
        meshHeight: int,
        coordinates: ArrayLike,
        offsets: object,
        offsetTrans: Transform,
        facecolors: Sequence[ColorType],
        antialiased: bool,
        edgecolors: object,
    ) -> None:
        """A map's cells, as one path for each colour. A path for each cell is far slower."""
        corners = (master_transform + self._downwards).transform(np.reshape(coordinates, (-1, 2)))
        grid = corners.reshape(meshHeight + 1, meshWidth + 1, 2)
        cells = np.concatenate([grid[:-1, :-1], grid[1:, 1:]], axis=2).reshape(-1, 4)
        colours, which = np.unique(to_rgba_array(facecolors), axis=0, return_inverse=True)
        for number, (red, green, blue, opacity) in enumerate(colours.tolist()):
            if opacity:
                own = cells[which.ravel() == number].tolist()
                outline = "".join(f"M{a:.1f},{b:.1f}H{c:.1f}V{d:.1f}H{a:.1f}" for a, b, c, d in own)
                fill = to_hex((red, green, blue))
                self.elements.append(
                    element("path", d=outline, fill=fill, shape_rendering="crispEdges")
                )

    def draw_text(
        self,
        gc: GraphicsContextBase,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: object = False,
        mtext: Text | None = None,
    ) -> None:
        """(x, y) is where the text starts. It is anchored instead, as its width is a guess."""
        width, size, _ = self.get_text_width_height_descent(s, prop, ismath)
        anchor, part = _ANCHORS[mtext.get_horizontalalignment() if mtext else "left"]
        x += part * width * math.cos(math.radians(angle))
        y -= part * width * math.sin(math.radians(angle))
        turned = f"rotate({-angle:g} {x:.1f} {y:.1f})" if angle else None
        weight = "bold" if prop.get_weight() == "bold" else None
        self.elements.append(
            text(s, x, y, anchor, font_size=size, font_weight=weight, transform=turned)
        )


class _Canvas(FigureCanvasBase):
    """A figure's layout asks its canvas for the renderer that measures text."""

    def __init__(self, figure: Figure) -> None:
        super().__init__(figure)
        self._renderer = _Renderer(*figure.bbox.size)

    def get_renderer(self) -> _Renderer:
        return self._renderer
