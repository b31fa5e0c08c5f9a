"""A circuit by layer: the input at the bottom, the logits at the top, and a curve for each edge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from attnflow.core.circuits.graph import INPUT, LOGITS, PORTS, Edge, Graph
from attnflow.figures.charts.chart import POINTS, Chart, Mark, Relink, Spot, add_legend, plain_axes
from attnflow.figures.svg.elements import AGAINST, FAINT, FOR, INK, RULE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In pixels. A layer's MLP stands in a row of its own, above its heads.
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW, _LEAST_WIDTH = 48, 17, 60, 42, 760
_PORT_SHIFTS = {"q": -15, "k": 0, "v": 15, None: 0}
_THINNEST, _THICKEST = 0.4, 4.0  # points
_GOLDEN = 0.618  # Steps of this size spread evenly, so few boxes stand right above one another.


class _Place(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class Wiring(Chart):
    graph: Graph
    scores: Mapping[Edge, float]
    parts: Mapping[str, Mark]  # The tip and link of each part that has one.
    n_edges: int  # In the circuit, of which `scores` may have only some.

    @property
    def label(self) -> str:
        return "The circuit's edges, by layer"

    @property
    def pixels(self) -> tuple[float, float]:
        return self._width + 70, _ROW * len(self._rows) + 40

    def relinked(self, relink: Relink) -> Self:
        return replace(self, parts={name: x.relinked(relink) for name, x in self.parts.items()})

    @cached_property
    def _rows(self) -> list[list[str]]:
        """The parts that run together, from the input up."""
        used = {INPUT, LOGITS, *(name for edge in self.scores for name in edge[:2])}
        by_stage = defaultdict(list)
        for name, stage in zip(self.graph.parts, self.graph.stages, strict=True):
            if name in used:
                by_stage[stage].append(name)
        return [*by_stage.values()]

    @property
    def _width(self) -> float:
        return max(_LEAST_WIDTH, _COLUMN * (max(map(len, self._rows)) + 1))

    @cached_property
    def _places(self) -> dict[str, _Place]:
        places = {}
        for row, names in enumerate(self._rows):
            room = self._width / len(names)
            shift = 0.5 if names[0] in (INPUT, LOGITS) else (row * _GOLDEN) % 1
            for n, name in enumerate(names):
                x = n * room + _COLUMN / 2 + shift * (room - _COLUMN)
                places[name] = _Place(x, row * _ROW)
        return places

    def fill(self, figure: Figure) -> list[Spot]:
        axes = plain_axes(figure)
        axes.set(xlim=(0, self._width), ylim=(-_ROW / 2, _ROW * (len(self._rows) - 0.5)), xticks=[])
        self._name_layers(axes)
        if len(self.scores) < self.n_edges:
            drawn = f"The leading {len(self.scores):,} of {self.n_edges:,} edges"
            axes.set_title(drawn, loc="right", fontsize=POINTS)
        spots = [*self._draw_edges(axes), *self._draw_parts(axes)]
        _shrink_marks(axes, min(1, *np.divide(figure.bbox.size, self.pixels)))
        return spots

    def _name_layers(self, axes: Axes) -> None:
        rows = defaultdict(list)
        for row, (name, *_) in enumerate(self._rows[1:-1], 1):
            rows[(self.graph.stages[self.graph.parts.index(name)] - 1) // 2].append(row)
        middles = [_ROW * np.mean(each) for each in rows.values()]
        axes.set_yticks(middles, [f"layer {layer}" for layer in rows])
        for each in rows.values():
            axes.axhline(_ROW * (each[0] - 0.5), color=RULE, linewidth=0.6, zorder=0)
        axes.axhline(_ROW * (len(self._rows) - 1.5), color=RULE, linewidth=0.6, zorder=0)

    def _draw_edges(self, axes: Axes) -> list[Spot]:
        from matplotlib.patches import PathPatch
        from matplotlib.path import Path

        largest, spots = max(map(abs, self.scores.values())) or 1, []
        ends: list[_Place] = []
        for edge, score in sorted(self.scores.items(), key=lambda item: abs(item[1])):
            start, end = self._places[edge.sender], self._places[edge.receiver]
            start = _Place(start.x, start.y + _BOX_HEIGHT / 2)
            end = _Place(end.x + _PORT_SHIFTS[edge.port], end.y - _BOX_HEIGHT / 2)
            middle = _Place((start.x + end.x) / 2, (start.y + end.y) / 2)
            points = [start, (start.x, middle.y), (end.x, middle.y), end]
            curve = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
            width = _THINNEST + (_THICKEST - _THINNEST) * abs(score) / largest
            colour = AGAINST if score < 0 else FOR
            axes.add_artist(PathPatch(curve, fill=False, edgecolor=colour, linewidth=width))
            ends += [start, end]
            tip = Mark("", score).tip(f"{edge.sender} to {edge.receiver} {edge.port or ''}".strip())
            spots.append(Spot((middle, middle), axes.transData, tip, None))
        # An edge that only passes a box is drawn across it, and has no dot there.
        axes.plot(*np.transpose(sorted({*ends})), "o", color=INK, markersize=2.5)
        for colour, name in ((FOR, "raises the score"), (AGAINST, "lowers it")):
            axes.plot([], [], color=colour, label=name)
        add_legend(axes)
        return spots

    def _draw_parts(self, axes: Axes) -> list[Spot]:
        from matplotlib.patches import Rectangle

        spots = []
        for name, (x, y) in self._places.items():
            corner = x - _BOX_WIDTH / 2, y - _BOX_HEIGHT / 2
            fill = "white" if "." in name else RULE
            box = Rectangle(corner, _BOX_WIDTH, _BOX_HEIGHT, fc=fill, ec=FAINT, lw=0.8, zorder=0.5)
            axes.add_artist(box)
            axes.text(x, y, name, ha="center", va="center", fontsize=POINTS)
            for port in self._ports_of(name):
                at = x + _PORT_SHIFTS[port] - 5, corner[1] - 2
                axes.text(*at, port, ha="center", va="top", fontsize=POINTS - 2)
            if mark := self.parts.get(name):
                corners = corner, (corner[0] + _BOX_WIDTH, corner[1] + _BOX_HEIGHT)
                spots.append(
                    Spot(corners, axes.transData, mark.tip(mark.label), mark.address, True)
                )
        return spots

    def _ports_of(self, name: str) -> Sequence[str]:
        fed = {edge.port for edge in self.scores if edge.receiver == name}
        return [port for port in PORTS if port in fed]


def _shrink_marks(axes: Axes, factor: float) -> None:
    """In a smaller figure the boxes shrink, but letters, lines and dots would not."""
    for text in axes.texts:
        text.set_fontsize(float(text.get_fontsize()) * factor)
    for patch in axes.patches:
        patch.set_linewidth(patch.get_linewidth() * factor)
    for line in axes.lines:
        line.set_markersize(line.get_markersize() * factor)
    axes.tick_params(labelsize=POINTS * factor)
