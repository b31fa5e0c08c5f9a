"""The views of whole networks, their layers, and their real heads."""

from attnflow.core.series import LAYERS
from attnflow.db.schema.dialects import Dialect
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import ABOUT_SPAN, SENTENCE, Definitions, View, results


def _head_flows(sql: Dialect) -> View:
    return View(
        "sentence, head",
        f"""{SENTENCE}, h.head, s.n_tokens, h.max_flow,
        NULLIF(h.bottleneck_layer, -1) AS bottleneck_layer""",
        results(sql, "heads"),
    )


def _layer_flows(sql: Dialect) -> View:
    u = sql.unnest(SERIES["layers"])
    return View(
        "sentence, head, layer",
        f"{SENTENCE}, h.head, {u.index} AS layer, {u.listed(*LAYERS)}",
        f"{results(sql, 'heads')} {u.join}",
    )


def _layer_head_flows(sql: Dialect) -> View:
    u = sql.unnest(SERIES["layer_heads"])
    signed = sql.element(SERIES["head_relevance"], u.index, "relevance")
    return View(
        "sentence, layer, head",
        f"""{SENTENCE}, {u.index} / r.n_heads AS layer, {u.index} % r.n_heads AS head,
        {u.listed("attention", "flow", "cut_share")},
        CAST({signed.value} AS {sql.real}) AS relevance""",
        f"{results(sql, 'heads')} {u.join} {signed.join}",
    )


def _layer_head_scores(sql: Dialect) -> View:
    u = sql.unnest(SERIES["span_head_scores"])
    return View(
        "sentence, layer, head, span",
        f"""{SENTENCE},
        {u.index} / s.n_spans / r.n_heads AS layer, {u.index} / s.n_spans % r.n_heads AS head,
        t.span, t.name, {u.listed("score")}, {ABOUT_SPAN}""",
        f"""{results(sql, "heads")} {u.join}
        {sql.below("spans", "t", f"t.span = {u.index} % s.n_spans")}""",
    )


VIEWS: Definitions = {
    "head_flows": _head_flows,
    "layer_flows": _layer_flows,
    "layer_head_flows": _layer_head_flows,
    "layer_head_scores": _layer_head_scores,
}
