"""A flow network, with its minimum cut and any paths that are lit."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from markupsafe import Markup

from attnflow.core.arrays import Bools, Floats
from attnflow.figures.svg.elements import (
    CUT,
    FAINT,
    FLOW,
    INK,
    LIT,
    element,
    line,
    link,
    picture,
    text,
    widest,
)
from attnflow.figures.svg.token_rows import TokenRows

MOST_EDGES = 2000
_EDGES_AT_FIRST = 400
_TOP = 58


class Addresses(Protocol):
    def of_tokens(self, span: range, level: int) -> str: ...

    def of_edge(self, layer: int, tail: int, head: int) -> str: ...


class Network(NamedTuple):
    edges: Floats  # (layer, tail, head)
    nodes: Floats  # (level, token)
    source_side: Bools
    rows: TokenRows
    lit: Floats | None = None  # The part of `edges` on the chosen paths.

    def draw(self, shown: int | None, addresses: Addresses) -> tuple[Markup, int]:
        """The picture, and `shown` or its default: the percentage of the flow that is drawn.

        The widest edges are visible. The others are hidden, for a slider to bring back.
        """
        rows, n_levels = self.rows, len(self.nodes)
        left, step = widest(rows.labels) + 22, float(np.clip(900 / (n_levels - 1), 28, 130))
        pitch = 26.0 if len(rows.spans) < 20 else 16.0
        xs, ys = left + step * np.arange(n_levels), _TOP + pitch * np.arange(len(rows.spans))
        crossing = self.source_side[:-1, :, None] & ~self.source_side[1:, None]
        whole = [(self.edges * ~crossing, FLOW), (self.edges * crossing, CUT)]
        whole += [] if self.lit is None else [(self.lit, LIT)]
        kinds = [(rows.largest(flows, 2, 1), colour) for flows, colour in whole]
        parts, widths = [*self._key(left)], np.maximum(kinds[0][0], kinds[1][0])
        ranked = [
            _ranked(np.array([flows for flows, _ in part])) for part in (kinds[:2], kinds[2:])
        ]
        if shown is None:
            shown = min(int(before[_EDGES_AT_FIRST:].min(initial=100)) for _, before in ranked)
        for first, (places, before) in zip((0, 2), ranked, strict=True):
            if not places:
                continue
            kind, *place = places[0]
            pen = min(7, pitch / 3) / (top := kinds[first + kind][0][*place])
            faded = self.lit is not None and not first
            drawn = []
            for (kind, layer, tail, head), at in reversed([*zip(places, before, strict=True)]):
                flows, colour = kinds[first + kind]
                flow, (start, end) = flows[layer, tail, head], (rows.spans[n] for n in (tail, head))
                stroke = line(
                    *(xs[layer], ys[tail], xs[layer + 1], ys[head], colour),
                    stroke_width=round(
                        max(pen * flow, 0.3) if not first else 1 + pen * flow * (top / flow) ** 0.5,
                        2,
                    ),
                    data_at=round(at, 1),
                    display="none" if at and at >= shown else None,
                )
                single = len(start) == len(end) == 1
                address = addresses.of_edge(layer, start[0], end[0]) if single else None
                tip = f"Layer {layer}: {rows.labels[tail]} → {rows.labels[head]}, flow {flow:.3g}"
                tip += f" of its {widths[layer, tail, head]:.3g} on these paths" * bool(first)
                tip += ". Click to knock it out." * bool(address)
                drawn.append(link(address, stroke, tip=tip, tabbed=False))
            parts.append(element("g", *drawn, stroke_opacity=0.12 if faded else 0.75))
        parts += self._nodes(xs, ys, addresses)
        parts += [text(str(n), x, _TOP - 16, "middle", fill=FAINT) for n, x in enumerate(xs)]
        parts.append(text("level", left - 16, _TOP - 16, "end", fill=FAINT))
        return picture(max(xs[-1] + 16, left + 620), ys[-1] + 14, "The network", parts), max(
            shown, 1
        )

    def _nodes(self, xs: Floats, ys: Floats, addresses: Addresses) -> Iterator[str]:
        flows = self.rows.largest(self.nodes, 1)
        sources, sinks = (self.rows.largest(s, 1) for s in (self.source_side, ~self.source_side))
        for row, (span, label) in enumerate(zip(*self.rows, strict=True)):
            merged = {"fill": FAINT, "font_style": "italic"} if span[1:] else {}
            name = text(label, xs[0] - 12, ys[row] + 4, "end", **merged)
            tip = "Open these tokens" if merged else "Light the paths from this token"
            yield link(addresses.of_tokens(span, 0), name, tip=tip)
            for level, flow in enumerate(flows[:, row]):
                fill = ("#9aa5b1" if sinks[level, row] else INK) if sources[level, row] else "white"
                radius = round(2 + 3.5 * (flow / (flows.max() or 1)) ** 0.5, 1)
                dot = element(
                    "circle",
                    cx=xs[level],
                    cy=ys[row],
                    r=radius,
                    fill=fill,
                    stroke=INK,
                    stroke_width=0.6,
                )
                tip = f"{label} on level {level}: flow {flow:.3g}"
                yield link(addresses.of_tokens(span, level), dot, tip=tip, tabbed=False)

    def _key(self, x: float) -> Iterator[str]:
        strokes = {"flow": FLOW, "across the minimum cut": CUT}
        for name, colour in (
            strokes | ({} if self.lit is None else {"the chosen paths": LIT})
        ).items():
            yield line(x, 12, x + 18, 12, colour, stroke_width=4) + text(name, x + 23, 16)
            x += widest([name]) + 28
        for name, fill in {"source side": INK, "sink side": "white"}.items():
            yield element("circle", cx=x + 5, cy=12, r=4, fill=fill, stroke=INK)
            yield text(name, x + 14, 16)
            x += widest([name]) + 20


def _ranked(flows: Floats) -> tuple[list[list[int]], Floats]:
    """The indices of the widest edges, and for each the percentage of flow on wider edges."""
    order = np.argsort(-flows, axis=None, kind="stable")[:MOST_EDGES]
    widths = flows.flat[order]
    order, widths = order[kept := widths > 1e-9 * flows.max(initial=0)], widths[kept]
    places = np.transpose(np.unravel_index(order, flows.shape)).tolist() if len(order) else []
    return places, 100 * (np.cumsum(widths) - widths) / (flows.sum() or 1)
