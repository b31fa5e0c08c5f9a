"""The panels of a sentence's picture that show its networks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from attnflow.core.arrays import Floats
from attnflow.core.options.wording import head_name
from attnflow.figures.charts.chart import shades_of
from attnflow.figures.real_heads import head_maps, head_title, how_to_read
from attnflow.figures.svg.elements import CUT, FAINT, FLOW, RULE
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows

LAYERS_IN_A_ROW = 6
_ALL_LAYERS_UP_TO = 12
_MOST_CELLS = 64
_NARROW_INCHES = 6.4
_MOST_EDGES = 250  # in each layer


def _n_leading(analysis: SentenceFlows) -> int:
    """How many tokens set no scale. In a decoder, the first that is kept reads only itself."""
    first_kept = int(analysis.encoding["kept"].argmax())
    return min(first_kept + 1, len(analysis.labels) - 1) if analysis.causal else 0


def default_layers(analysis: SentenceFlows, index: int) -> list[int]:
    """All layers of a shallow model. For a deep one, the layer in each sixth of its depth where
    most flow passes between different tokens, not counting a decoder's first token.
    """
    leading = _n_leading(analysis)
    flows = analysis.flows.flows_without_bypass[index][:, :, leading:]
    moving = flows.sum((1, 2)) - np.trace(flows, -leading, 1, 2)
    if len(moving) <= _ALL_LAYERS_UP_TO:
        return [*range(len(moving))]
    sixths = np.array_split(np.arange(len(moving)), LAYERS_IN_A_ROW)
    return [int(part[moving[part].argmax()]) for part in sixths]


def draw_matrices(
    panel: SubFigure, analysis: SentenceFlows, index: int, labels: list[str], layers: Sequence[int]
) -> None:
    """Each layer's attention matrix above its flow matrix, as in the paper's figures 2 and 3."""
    n_layers, n_tokens = len(layers), len(labels)
    step = -(-n_tokens // _MOST_CELLS)
    weights = "weights" if analysis.settings.weighting.explains else "attention"
    pairs = {
        weights: _pool(analysis.flows.attention_without_bypass[index, layers], step),
        "flow": _pool(analysis.flows.flows_without_bypass[index, layers], step),
    }
    # A decoder's first key, or its last layer, would take the whole scale and leave the rest blank.
    skip = -(-_n_leading(analysis) // step)
    apart = 0 < skip < pairs["flow"].shape[-1]
    top = np.median(pairs[weights][..., skip:].max((1, 2))) if apart else pairs[weights].max()
    norm = PowerNorm(0.5, 0, float(top) or 1)
    columns, images = min(n_layers, LAYERS_IN_A_ROW), {}
    grid = panel.subplots(2 * -(-n_layers // columns), columns, squeeze=False)
    ticks = _ticks(labels, 20 if n_tokens <= 20 else 12, analysis.flow.nodes[index].sum(0))
    edge = -(-n_tokens // step) * step - 0.5
    for axes in grid.flat:
        axes.set(visible=False, frame_on=False, xticks=[], yticks=[])
    for n, layer in enumerate(layers):
        for below, (name, matrices) in enumerate(pairs.items()):
            axes = grid[2 * (n // columns) + below, n % columns]
            images[name] = axes.imshow(
                matrices[n],
                norm=norm,
                cmap=shades_of(FLOW if below else FAINT),
                extent=(-0.5, edge, edge, -0.5),
                interpolation="nearest",
            )
            axes.set(visible=True, frame_on=True)
            axes.spines[:].set_color(RULE)
            axes.set_title(f"layer {layer}: {name}", fontsize=9)
            if below:
                axes.set_xticks(*ticks, rotation=90, fontsize=7)
            if n % columns == 0:
                axes.set_yticks(*ticks, fontsize=7 if len(ticks[0]) < 16 else 5.5)
    key: Any = {"extend": "max" if apart else "neither", "label": "square-root scale"}
    for below, image in enumerate(images.values()):
        panel.colorbar(image, ax=grid[below], pad=0.01, shrink=0.85, **key)
    name = head_name(analysis.settings, analysis.heads[index])
    pooled = f" Each cell is the largest of {step} x {step}." if step > 1 else ""
    depth = analysis.attention.shape[1]
    some = f", {n_layers} of {depth} layers" * (n_layers < depth)
    first = " The largest lie past the scale." * apart
    panel.suptitle(
        f"{name.capitalize()}{some}: rows are queries, and columns keys.{pooled}{first}", wrap=True
    )


def draw_network(
    panel: SubFigure, analysis: SentenceFlows, index: int, labels: list[str], layers: range
) -> None:
    flow, axes = analysis.flow, panel.subplots()
    edges, side, nodes = flow.edges[index], flow.source_side[index], flow.nodes[index]
    own = _n_leading(analysis)
    widest, pen = float(edges[:, own:].max()) or 1, min(7, 50 / len(labels) ** 0.5)
    narrow = panel.bbox.width < _NARROW_INCHES * panel.dpi
    pen /= 1 + narrow
    for layer in layers:
        matrix = edges[layer]
        tails, heads = np.unravel_index(np.argsort(matrix, axis=None)[-_MOST_EDGES:], matrix.shape)
        lines = [
            [(layer, tail), (layer + 1, head)] for tail, head in zip(tails, heads, strict=True)
        ]
        colours = np.where(side[layer, tails] & ~side[layer + 1, heads], CUT, FLOW).tolist()
        widths = pen * np.minimum(matrix[tails, heads] / widest, 1)
        axes.add_collection(LineCollection(lines, linewidths=widths, colors=colours, alpha=0.7))
    shown = slice(layers.start, layers.stop + 1)
    levels, positions = np.indices(nodes.shape)[:, shown]
    nodes, side = nodes[shown], side[shown]
    sizes = min(20, 300 / len(labels)) + 2 * pen**2 * nodes / (nodes.max() or 1)
    fills = np.where(side, "#222222", "white").ravel()
    axes.scatter(levels, positions, sizes, fills, edgecolors="#222222", linewidths=0.5, zorder=3)
    axes.set_yticks(*_ticks(labels, 40, nodes.sum(0)), fontsize=8)
    axes.set_xticks(levels[:: -(-len(levels) // (11 if narrow else 32)), 0])
    axes.set(xlabel="level", ylim=(len(labels) * 1.01 - 0.5, -0.5 - len(labels) * 0.01))
    axes.spines[:].set_visible(False)
    dot: Any = {"marker": "o", "linestyle": "", "color": "#222222"}
    keys = [
        Line2D([], [], color=FLOW, linewidth=3, label="flow"),
        Line2D([], [], color=CUT, linewidth=3, label="across the minimum cut"),
        Line2D([], [], label="source side", **dot),
        Line2D([], [], label="sink side", markerfacecolor="white", **dot),
    ]
    room: Any = {"ncols": 2, "fontsize": 7} if narrow else {"ncols": 4}
    axes.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, **room)
    most = f" Each layer's {_MOST_EDGES} widest are drawn." if edges[0].size > _MOST_EDGES else ""
    most += " The first token's are capped." * bool(edges.max() > widest)
    panel.suptitle(
        f"Its network: maximum flow {analysis.max_flow[index]:.4f}. Edges are as wide as "
        f"their flow.{most}",
        wrap=True,
    )


def draw_heads(panel: SubFigure, analysis: SentenceFlows, labels: list[str]) -> None:
    values, inputs, cuts = panel.subplots(1, 3, sharey=True, width_ratios=[1, 3.2, 1.6])
    rows = range(len(analysis.heads))
    values.barh(rows, analysis.max_flow, color=FLOW)
    values.set_yticks(
        rows, [head_title(analysis.settings, head) for head in analysis.heads], fontsize=8
    )
    values.set_title("maximum flow", fontsize=9)
    first = np.nan_to_num(shares(analysis.flow.nodes[:, 0]))
    cells: Any = {"aspect": "auto", "interpolation": "nearest"}
    norm = PowerNorm(0.5, 0, float(first.max()) or 1)
    image = inputs.imshow(first, cmap=shades_of(FLOW), norm=norm, **cells)
    inputs.set_xticks(*_ticks(labels, 50, first.sum(0)), rotation=90, fontsize=7)
    inputs.set_frame_on(False)  # It would hide the first and last token of a long text.
    inputs.set_title("each token's share of level 0", fontsize=9)
    panel.colorbar(image, ax=inputs, pad=0.01)
    image = cuts.imshow(analysis.flow.cut_shares, cmap=shades_of(CUT), vmin=0, vmax=1, **cells)
    cuts.locator_params("x", integer=True, min_n_ticks=1)
    cuts.set_title("each layer's share of the cut", fontsize=9)
    panel.colorbar(image, ax=cuts, pad=0.02)
    chains = "All chains; each joins the heads of one index in every layer"
    panel.suptitle(chains if analysis.settings.chained else "The whole network")


def draw_real_heads(panel: SubFigure, analysis: SentenceFlows) -> None:
    maps, both = head_maps(analysis), panel.subplots(1, 2, squeeze=False).flat
    largest = np.nan_to_num([*maps.values()]).max() or 1
    for axes, title, colour in zip(both, maps, (FLOW, CUT), strict=True):
        scale: Any = {"cmap": shades_of(colour), "vmin": 0, "vmax": largest}
        image = axes.imshow(maps[title].T, aspect="auto", interpolation="nearest", **scale)
        axes.locator_params(integer=True, min_n_ticks=1, nbins=12)
        axes.set(xlabel="layer", ylabel="head")
        axes.set_title(title, fontsize="medium")
        panel.colorbar(image, ax=axes, pad=0.02, format=PercentFormatter(1))
    panel.suptitle(f"Each real head\n{how_to_read(analysis.settings)}".strip(), wrap=True)


def _pool(matrices: Floats, step: int) -> Floats:
    """The largest of each block, so that one strong edge among thousands still shows."""
    starts = np.arange(0, matrices.shape[-1], step)
    return np.maximum.reduceat(np.maximum.reduceat(matrices, starts, axis=-1), starts, axis=-2)


def _ticks(labels: list[str], most: int, weights: Floats) -> tuple[list[int], list[str]]:
    """Label every token if all fit. Otherwise label the heaviest that do not overlap."""
    if len(labels) <= most:
        return list(range(len(labels))), labels
    chosen: list[int] = []
    for position in np.argsort(-weights, kind="stable").tolist():
        if all(abs(position - other) >= len(labels) / most for other in chosen):
            chosen.append(position)
    return sorted(chosen), [f"{labels[position]} {position}" for position in sorted(chosen)]
