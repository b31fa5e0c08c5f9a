"""Lines over a few runs in order, with their intervals."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from attnflow.figures.svg.charts import Mark, axis_ends, axis_ticks
from attnflow.figures.svg.elements import (
    FAINT,
    RULE,
    element,
    line,
    link,
    picture,
    short,
    text,
    widest,
)

# Okabe and Ito's, which differ in every common kind of colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 26.0, 340, 180


def lines(series: Mapping[str, Sequence[Mark]], y_axis: str) -> Markup:
    """Each series has a mark for every run, which is the mark's label."""
    runs = [short(mark.label, 20) for mark in next(iter(series.values()))]
    ticks = axis_ticks(axis_ends([mark for marks in series.values() for mark in marks]))
    step, bottom = _WIDTH / len(runs), _TOP + _HEIGHT

    def height(value: float) -> float:
        return _TOP + _HEIGHT * min(max((ticks[-1] - value) / (ticks[-1] - ticks[0]), 0), 1)

    parts, slanted = [text(y_axis, 0, 12)], widest(runs) > step
    for tick in ticks:
        parts.append(
            line(_LEFT, height(tick), _LEFT + _WIDTH, height(tick), RULE if tick else FAINT)
        )
        parts.append(text(f"{tick:.6g}", _LEFT - 6, height(tick) + 4, "end", fill=FAINT))
    for n, run in enumerate(runs):
        x, y = _LEFT + step * (n + 0.5), bottom + 16
        turned = f"rotate(-50 {x} {y})" if slanted else None
        parts.append(text(run, x, y, "end" if slanted else "middle", fill=FAINT, transform=turned))
    for row, ((name, marks), colour) in enumerate(zip(series.items(), COLOURS, strict=False)):
        shift = min(3, step / 16) * (
            row - (len(series) - 1) / 2
        )  # So that no interval hides another.
        points = [
            (_LEFT + step * (n + 0.5) + shift, height(m.value or 0)) for n, m in enumerate(marks)
        ]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(element("polyline", points=path, fill="none", stroke=colour, stroke_width=1.5))
        for (x, y), (run, value, interval, address) in zip(points, marks, strict=True):
            drawn = [element("circle", cx=x, cy=y, r=3, fill=colour)]
            tip = f"{name}, {run}: {value:.4g}"
            if interval:
                drawn.append(line(x, height(interval[0]), x, height(interval[1]), colour))
                tip += " ({:.4g} to {:.4g})".format(*interval)
            parts.append(link(address, *drawn, tip=tip, tabbed=False))
        parts.append(text(f"━ {short(name)}", _LEFT + _WIDTH + 8, _TOP + 8 + 18 * row, fill=colour))
    width = _LEFT + _WIDTH + 32 + widest(map(short, series))
    return picture(width, bottom + 26 + 0.8 * widest(runs) * slanted, f"{y_axis}, by run", parts)
