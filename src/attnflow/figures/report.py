"""A run's report: one HTML page that needs no network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from attnflow.figures.charts import chart
from attnflow.figures.text import place, printable
from attnflow.version import VERSION

if TYPE_CHECKING:
    from attnflow.db.runs import RunSpec
    from attnflow.db.status import Status
    from attnflow.db.survey import Survey

_LONGEST_TEXT = 300


def render_report(run: "RunSpec", status: "Status", survey: "Survey") -> str:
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
        survey=survey,
        charts=_charts(survey, run.settings.capacity_name) if status.done else {},
        place=place,
        version=VERSION,
    )


def _charts(survey: "Survey", capacity: str) -> dict[str, str]:
    def column(rows: Sequence[Any], name: str) -> list[Any]:
        return [getattr(row, name) for row in rows]

    heads, lengths, layers = survey.by_head, survey.by_length, survey.by_layer
    numbers = column(layers, "layer")
    kinds = {
        "special": "special tokens",
        **({"punctuation": "punctuation"} if survey.has_tokens else {}),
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
