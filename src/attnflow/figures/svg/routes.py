"""A few routes through a network, each as a line that steps from node to node."""

from collections.abc import Sequence

from markupsafe import Markup

from attnflow.figures.svg.elements import (
    FAINT,
    FLOW,
    LIT,
    RULE,
    element,
    line,
    picture,
    text,
    widest,
)
from attnflow.flow.routes import Route

_COLOURS = (LIT, FLOW, "#b0457e", "#8a7a1e", FAINT)
_TOP, _PITCH, _WIDTH = 34, 34, 520


def draw_routes(routes: Sequence[Route], labels: Sequence[str], n_layers: int) -> Markup:
    """A row for each node on a route. A move is drawn at the layer where most of it is made."""
    nodes = sorted({node for route in routes for node in route.positions})
    left, step = widest(labels[node] for node in nodes) + 16, _WIDTH / n_layers
    rows = {node: _TOP + _PITCH * (n + 0.5) for n, node in enumerate(nodes)}
    parts = [text("layer", left - 8, 20, "end", fill=FAINT)]
    for layer in range(0, n_layers, -(-n_layers // 15)):
        parts.append(text(str(layer), left + step * (layer + 0.5), 20, "middle", fill=FAINT))
    for node, y in rows.items():
        parts += [line(left, y, left + _WIDTH, y, RULE), text(labels[node], left - 8, y + 4, "end")]
    bottom = _TOP + _PITCH * len(nodes)
    for n, (route, colour) in enumerate(zip(routes, _COLOURS, strict=False)):
        ys = [rows[node] + 3 * (n - (len(routes) - 1) / 2) for node in route.positions]
        points = [(float(left), ys[0])]
        for layer, before, after in zip(route.layers, ys, ys[1:], strict=False):
            start = max(left + step * layer, points[-1][0])
            points += [(start, before), (start + step, after)]
        points.append((left + _WIDTH, ys[-1]))
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        stroke = {"stroke": colour, "stroke_width": 1.5 + 3.5 * route.share / routes[0].share}
        tip = " → ".join(labels[node] for node in route.positions)
        parts.append(element("polyline", points=path, fill="none", tip=tip, **stroke))
        parts.append(text(f"━ {route.share:.1%}", left + 80 * n, bottom + 16, fill=colour))
    parts.append(text("of the flow", left - 8, bottom + 16, "end", fill=FAINT))
    return picture(left + _WIDTH + 8, bottom + 26, "The strongest routes", parts)
