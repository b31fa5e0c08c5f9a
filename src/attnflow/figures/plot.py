"""A sentence's picture: attention above flow, the network with its cut, and all the heads."""

import io
import logging
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from attnflow.core.arrays import Floats
from attnflow.figures.answers import AnswerPanel
from attnflow.figures.fonts import choose_fonts
from attnflow.figures.maps import COLOURS, draw_map
from attnflow.figures.real_heads import head_maps, how_to_read
from attnflow.figures.shaded_panel import ShadedPanel
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

log = logging.getLogger(__name__)

FLOW, CUT = "#2a6fb0", "#d1392b"
_LAYERS_IN_A_ROW = 6
_MOST_CELLS = 64
_MOST_EDGES = 250  # in each layer
_LABEL_LENGTH = 14


def draw(analysis: SentenceFlows, index: int, form: str) -> bytes:
    """The picture of the head at `index`, as the bytes of a file."""
    labels = [printable(token)[:_LABEL_LENGTH] for token in analysis.tokens]
    title = printable(" ".join(analysis.text.split()))
    title = title if len(title) <= 110 else title[:107] + "..."
    title = "\n".join([title, _facts(analysis), *textwrap.wrap(analysis.caveat or "", 140)])
    leading = [each for kind in (ShadedPanel, AnswerPanel) if (each := kind.of(analysis, index))]
    texts = (text for panel in leading for text in panel.texts)
    families, missing = choose_fonts([*labels, *title.splitlines(), *texts])
    note = ""
    if missing:
        note = (
            "No installed font has some of these characters, shown as □; install one, such "
            "as Noto Sans CJK."
        )
        log.warning("%s", note)
        boxes = dict.fromkeys(map(ord, missing), "□")
        labels, title = [label.translate(boxes) for label in labels], title.translate(boxes)
        leading = [panel.translate(boxes) for panel in leading]
    style: Any = {
        "font.family": families,
        "font.size": 9,
        "text.parse_math": False,
        "text.usetex": False,
    }
    with matplotlib.rc_context(style):
        figure = _compose(analysis, index, labels, f"{title}\n{note}".strip(), leading)
        figure.savefig(out := io.BytesIO(), format=form, dpi=100)
    return out.getvalue()


def _facts(analysis: SentenceFlows) -> str:
    settings = analysis.settings
    solver = "the closest flow" if settings.solver == "closest" else "Dinic's flow"
    facts = [settings.model_name, settings.direction, f"{solver} of {settings.capacity_name}"]
    if analysis.prediction is not None and not (settings.signed_score or settings.answers):
        explained = analysis.explained or settings.label or "that"
        explained += f" rather than {analysis.explained_versus}" * bool(analysis.explained_versus)
        facts.append(f"predicts {analysis.prediction}, explains {explained}")
    return printable(", ".join(facts))


def _compose(
    analysis: SentenceFlows,
    index: int,
    labels: list[str],
    title: str,
    leading: Sequence[Any] = (),
) -> Figure:
    """The `leading` panels show words. With an answer's among them, they are the whole picture."""
    n_heads, n_layers, n_tokens, _ = analysis.attention.shape
    heights = [
        4.6 * -(-n_layers // _LAYERS_IN_A_ROW),
        float(np.clip(1.4 + 0.2 * n_tokens, 3.4, 7.5)),
        2.0 + 0.16 * n_heads,
    ]
    if maps := head_maps(analysis):
        heights.append(1.4 + 0.2 * min(next(iter(maps.values())).shape[1], 24))
    answer = next((panel for panel in leading if isinstance(panel, AnswerPanel)), None)
    heights = [panel.inches for panel in leading] + ([] if answer else heights)
    size = answer.width if answer else 14, sum(heights) + 0.8
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=12)
    panels = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat)
    for part in leading:
        part.draw(panels.pop(0))
    if answer:
        return figure
    top, middle, bottom, *more = panels
    _draw_matrices(top, analysis, index, labels)
    _draw_network(middle, analysis, index, labels)
    _draw_heads(bottom, analysis, labels)
    for panel in more:
        panel.suptitle(f"Each real head\n{how_to_read(analysis.settings)}".strip())
        for axes, title, colours in zip(
            panel.subplots(1, 2, squeeze=False).flat, maps, COLOURS, strict=True
        ):
            draw_map(axes, maps[title], title, colours)
    return figure


def _draw_matrices(
    panel: SubFigure, analysis: SentenceFlows, index: int, labels: list[str]
) -> None:
    """The paper's figures 2 and 3."""
    n_layers, n_tokens = analysis.attention.shape[1], len(labels)
    step = -(-n_tokens // _MOST_CELLS)
    weights = "weights" if analysis.settings.weighting.explains else "attention"
    pairs = {
        weights: _pool(analysis.flows.real_attention[index], step),
        "flow": _pool(analysis.flows.real_flows[index], step),
    }
    norm = PowerNorm(0.5, 0, float(pairs[weights].max()) or 1)
    columns = min(n_layers, _LAYERS_IN_A_ROW)
    grid = panel.subplots(2 * -(-n_layers // columns), columns, squeeze=False)
    ticks = _ticks(labels, 20 if n_tokens <= 20 else 12, analysis.token_flows[index].sum(0))
    edge = -(-n_tokens // step) * step - 0.5
    for axes in grid.flat:
        axes.set(visible=False, frame_on=False, xticks=[], yticks=[])
    for layer in range(n_layers):
        for below, (name, matrices) in enumerate(pairs.items()):
            axes = grid[2 * (layer // columns) + below, layer % columns]
            image = axes.imshow(
                matrices[layer], norm=norm, extent=(-0.5, edge, edge, -0.5), interpolation="nearest"
            )
            axes.set_visible(True)
            axes.set_title(f"layer {layer}: {name}", fontsize=9)
            if below:
                axes.set_xticks(*ticks, rotation=90, fontsize=7)
            if layer % columns == 0:
                axes.set_yticks(*ticks, fontsize=7)
    panel.colorbar(
        image, ax=grid, shrink=min(1.0, 1.6 / len(grid)), pad=0.01, label="square-root scale"
    )
    name = analysis.settings.head_name(analysis.heads[index])
    pooled = f" Each cell is the largest of {step} x {step}." if step > 1 else ""
    panel.suptitle(f"{name.capitalize()}: rows are queries, and columns keys.{pooled}")


def _draw_network(panel: SubFigure, analysis: SentenceFlows, index: int, labels: list[str]) -> None:
    flow, axes = analysis.flow, panel.subplots()
    edges, side, nodes = flow.edges[index], flow.source_side[index], flow.nodes[index]
    widest, pen = float(edges.max()) or 1, min(7, 50 / len(labels) ** 0.5)
    for layer, matrix in enumerate(edges):
        tails, heads = np.unravel_index(np.argsort(matrix, axis=None)[-_MOST_EDGES:], matrix.shape)
        lines = [
            [(layer, tail), (layer + 1, head)] for tail, head in zip(tails, heads, strict=True)
        ]
        colours = np.where(side[layer, tails] & ~side[layer + 1, heads], CUT, FLOW).tolist()
        widths = pen * matrix[tails, heads] / widest
        axes.add_collection(LineCollection(lines, linewidths=widths, colors=colours, alpha=0.7))
    levels, positions = np.indices(nodes.shape)
    sizes = min(20, 300 / len(labels)) + 2 * pen**2 * nodes / (nodes.max() or 1)
    fills = np.where(side, "#222222", "white").ravel()
    axes.scatter(levels, positions, sizes, fills, edgecolors="#222222", linewidths=0.5, zorder=3)
    axes.set_yticks(*_ticks(labels, 40, nodes.sum(0)), fontsize=8)
    axes.set_xticks(range(len(nodes)))
    axes.set(xlabel="level", ylim=(len(labels) * 1.01 - 0.5, -0.5 - len(labels) * 0.01))
    axes.spines[:].set_visible(False)
    dot: Any = {"marker": "o", "linestyle": "", "color": "#222222"}
    keys = [
        Line2D([], [], color=FLOW, linewidth=3, label="flow"),
        Line2D([], [], color=CUT, linewidth=3, label="across the minimum cut"),
        Line2D([], [], label="source side", **dot),
        Line2D([], [], label="sink side", markerfacecolor="white", **dot),
    ]
    axes.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    most = f" Each layer's {_MOST_EDGES} widest are drawn." if edges[0].size > _MOST_EDGES else ""
    panel.suptitle(
        f"Its network: maximum flow {analysis.max_flow[index]:.4f}. Edges are as wide as "
        f"their flow.{most}"
    )


def _draw_heads(panel: SubFigure, analysis: SentenceFlows, labels: list[str]) -> None:
    values, inputs, cuts = panel.subplots(1, 3, sharey=True, width_ratios=[1, 3.2, 1.6])
    rows = range(len(analysis.heads))
    values.barh(rows, analysis.max_flow, color=FLOW)
    values.set_yticks(
        rows,
        ["head " * (head >= 0) + analysis.settings.head_label(head) for head in analysis.heads],
        fontsize=8,
    )
    values.set_title("maximum flow", fontsize=9)
    first = np.nan_to_num(shares(analysis.token_flows[:, 0]))
    cells: Any = {"aspect": "auto", "interpolation": "nearest"}
    norm = PowerNorm(0.5, 0, float(first.max()) or 1)
    image = inputs.imshow(first, cmap="Blues", norm=norm, **cells)
    inputs.set_xticks(*_ticks(labels, 50, first.sum(0)), rotation=90, fontsize=7)
    inputs.set_frame_on(False)  # It would hide the first and last token of a long text.
    inputs.set_title("each token's share of level 0", fontsize=9)
    panel.colorbar(image, ax=inputs, pad=0.01)
    image = cuts.imshow(analysis.flow.cut_shares, cmap="Reds", vmin=0, vmax=1, **cells)
    cuts.locator_params("x", integer=True, min_n_ticks=1)
    cuts.set_title("each layer's share of the cut", fontsize=9)
    panel.colorbar(image, ax=cuts, pad=0.02)
    panel.suptitle("The whole network" if analysis.settings.joint else "All heads")


def _pool(matrices: Floats, step: int) -> Floats:
    """The largest of each block, so that one strong edge among thousands still shows."""
    starts = np.arange(0, matrices.shape[-1], step)
    return np.maximum.reduceat(np.maximum.reduceat(matrices, starts, axis=-1), starts, axis=-2)


def _ticks(labels: list[str], most: int, weights: Floats) -> tuple[list[int], list[str]]:
    """Every token if they fit; otherwise the heaviest that keep their distance, with positions."""
    if len(labels) <= most:
        return list(range(len(labels))), labels
    chosen: list[int] = []
    for position in np.argsort(-weights, kind="stable").tolist():
        if all(abs(position - other) >= len(labels) / most for other in chosen):
            chosen.append(position)
    return sorted(chosen), [f"{labels[position]} {position}" for position in sorted(chosen)]
