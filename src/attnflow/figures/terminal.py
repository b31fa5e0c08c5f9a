"""One sentence's flows in a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from attnflow.figures.text import printable
from attnflow.flow.measures import shares
from attnflow.settings import head_name

if TYPE_CHECKING:
    from attnflow.analysis import Analysis

_LEVEL_WIDTH = 11
_TOKEN_WIDTH = 24


def render(analysis: "Analysis", index: int, width: int) -> Iterator[RenderableType]:
    """Every head's value, then the head at `index` token by token."""
    settings = analysis.settings
    cut = ", truncated" if analysis.truncated else ""
    yield Text(
        printable(f"{settings.model}, {settings.direction}, {len(analysis.tokens)} tokens{cut}")
    )
    yield _heads_table(analysis)
    head = head_name(analysis.heads[index]).capitalize()
    yield Text(f"{head}: each token's share of a level's raw attention and flow, in %")
    tokens = [printable(token) for token in analysis.tokens]
    room = width - min(max(5, *map(cell_len, tokens)), _TOKEN_WIDTH) - 3
    n_levels, step = analysis.token_flows.shape[1], max(room // _LEVEL_WIDTH, 1)
    for start in range(0, n_levels, step):
        yield _levels_table(analysis, index, tokens, range(start, min(start + step, n_levels)))


def _heads_table(analysis: "Analysis") -> Table:
    names = ("head", "max flow", "per token", "bottleneck layer", "its share of the cut")
    table = Table(*(Column(name, justify="right") for name in names), box=box.SIMPLE_HEAD)
    flow = analysis.flow
    for head, value, layer, cut in zip(
        analysis.heads, flow.value, flow.bottleneck_layer, flow.cut_shares, strict=True
    ):
        bottleneck = (str(layer), f"{cut[layer]:.0%}") if layer >= 0 else ("", "")
        table.add_row(
            "mean" if head < 0 else str(head),
            f"{value:.5f}",
            f"{value / len(analysis.tokens):.4f}",
            *bottleneck,
        )
    return table


def _levels_table(analysis: "Analysis", index: int, tokens: list[str], levels: range) -> Table:
    attention, flow = shares(analysis.token_attention[index]), shares(analysis.token_flows[index])
    table = Table(
        Column("token", max_width=_TOKEN_WIDTH, no_wrap=True),
        *(Column(f"level {level}\nattn flow", justify="right") for level in levels),
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
    )
    for position, token in enumerate(tokens):
        cells = (
            Text.assemble(
                _percent(attention[level, position]), " ", _percent(flow[level, position])
            )
            for level in levels
        )
        table.add_row(Text(token), *cells)
    return table


def _percent(share: float) -> str:
    return "   -" if np.isnan(share) else " 100" if share > 0.9995 else f"{100 * share:4.1f}"
