"""A run's report: one HTML page that needs no network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from attnflow.figures.charts import chart
from attnflow.helpers.text import place, printable
from attnflow.version import VERSION

if TYPE_CHECKING:
    from attnflow.db.read.report_data import ReportData
    from attnflow.db.read.status import Status
    from attnflow.db.runs import RunSpec

_LONGEST_TEXT = 300


def render_report(run: "RunSpec", status: "Status", data: "ReportData") -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("attnflow.figures"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": _text, "number": _number, "count": "{:,}".format}
    return environment.get_template("report.html").render(
        run=run,
        status=status,
        data=data,
        charts=_charts(data, run.settings.capacity_name) if status.done else {},
        place=place,
        version=VERSION,
    )


def _charts(data: "ReportData", capacity: str) -> dict[str, str]:
    def column(rows: Sequence[Any], name: str) -> list[Any]:
        return [getattr(row, name) for row in rows]

    heads, lengths, layers = data.by_head, data.by_length, data.by_layer
    numbers = column(layers, "layer")
    kinds = {
        "special": "special tokens",
        **({"punctuation": "punctuation"} if data.has_tokens else {}),
    }
    taken = {
        f"{label}: {name}": column(layers, f"{what}_{kind}")
        for kind, label in kinds.items()
        for what, name in (("flow", "flow"), ("attention", capacity))
    }
    return {
        "heads": chart(
            column(heads, "key"),
            {"": column(heads, "flow_per_token")},
            "head",
            "maximum flow per token",
            bars=True,
        ),
        "lengths": chart(
            column(lengths, "key"),
            {"": column(lengths, "flow_per_token")},
            "tokens in the sentence",
            "maximum flow per token",
        ),
        "cut": chart(
            numbers, {"": column(layers, "cut_share")}, "layer", "mean share of the cut", bars=True
        ),
        "entropy": chart(
            numbers,
            {
                "flow": column(layers, "flow_entropy"),
                capacity: column(layers, "attention_entropy"),
            },
            "layer",
            "mean entropy of the edges, nats",
        ),
        "shares": chart(numbers, taken, "layer", "share of the layer, by key"),
    }


def _text(value: object) -> str:
    text = printable(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _number(value: float | None, form: str = ".3f") -> str:
    return "" if value is None else format(value, form)
