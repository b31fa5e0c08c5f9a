"""A run's report: one HTML page that needs no network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from attnflow.core.options.settings import Settings
from attnflow.db.read.report_data import ReportData
from attnflow.db.read.status import Status
from attnflow.db.runs import RunSpec
from attnflow.figures.explanation import Piece, shade, verdict
from attnflow.figures.pages.charts import as_svg, chart
from attnflow.figures.pages.sections import templates
from attnflow.figures.plots.maps import COLOURS, draw_map
from attnflow.figures.real_heads import how_to_read
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import place, printable
from attnflow.version import VERSION

_LONGEST_TEXT = 300


def render_report(
    run: RunSpec, status: Status, data: ReportData, knockouts: list[dict[str, Any]]
) -> str:
    environment = templates().overlay()
    environment.filters = environment.filters | {
        "text": _text,
        "number": _number,
        "count": "{:,}".format,
    }
    return environment.get_template("report.html").render(
        run=run,
        status=status,
        data=data,
        charts=_charts(data, run.settings) | _maps(data, run) if status.done else {},
        head_labels=[run.settings.head_label(head) for head in run.heads],
        how_to_read=how_to_read,
        place=place,
        knockouts=knockouts,
        estimate=Estimate.in_row,
        shade=shade,
        verdict=verdict,
        Piece=Piece,
        mark=lambda piece, titled=True: Markup(piece.as_html(titled)),
        version=VERSION,
    )


def _charts(data: ReportData, settings: Settings) -> dict[str, str]:
    def draw(rows: Sequence[Any], x: str, series: dict[str, str], *labels: str, **how: Any) -> str:
        heights = {label: [getattr(row, name) for row in rows] for label, name in series.items()}
        reaches = {
            label: [row.reach.get(name, 0) for row in rows] for label, name in series.items()
        }
        return chart([getattr(row, x) for row in rows], heights, reaches, *labels, **how)

    capacity = settings.capacity_name
    kinds = {"special": "special tokens"} | (
        {"punctuation": "punctuation"} if data.has_tokens else {}
    )
    taken = {
        f"{label}: {name}": f"{what}_{kind}"
        for kind, label in kinds.items()
        for what, name in (("flow", "flow"), ("attention", capacity))
    }
    flow, per_token, layers = {"": "flow_per_token"}, "maximum flow per token", data.by_layer
    entropies = {"flow": "flow_entropy", capacity: "attention_entropy"}
    return {
        "heads": draw(
            data.by_head, "key", flow, "head", per_token, bars=True, name_tick=settings.head_label
        ),
        "lengths": draw(data.by_length, "key", flow, "tokens in the sentence", per_token),
        "cut": draw(
            layers, "layer", {"": "cut_share"}, "layer", "mean share of the cut", bars=True
        ),
        "entropy": draw(layers, "layer", entropies, "layer", "mean entropy of the edges, nats"),
        "shares": draw(layers, "layer", taken, "layer", "share of the layer, by key"),
    }


def _maps(data: ReportData, run: RunSpec) -> dict[str, str]:
    titles = {"flow_share": "mean share of its layer's flow", "cut_share": "mean share of the cut"}
    maps = {}
    for (name, title), colours in zip(titles.items(), COLOURS, strict=True):
        if shares := [getattr(row, name) for row in data.by_real_head]:
            grid = np.array(shares, float).reshape(run.n_layers, run.n_heads)
            maps[name] = as_svg(partial(draw_map, shares=grid, title=title, colours=colours))
    return maps


def _text(value: object) -> str:
    text = printable(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _number(value: float | None, form: str = ".3f") -> str:
    return "" if value is None else format(value, form)
