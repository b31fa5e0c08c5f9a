"""The views of flows, edges and scores: for tokens, the words that they sum to, and spans."""

from functools import partial
from typing import NamedTuple

from attnflow.db.schema.dialects import Dialect, Unnested
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import ABOUT_SPAN, SENTENCE, Definitions, View, results
from attnflow.db.schema.views.word_sums import sum_by_word


class Unit(NamedTuple):
    """How a kind of node is stored."""

    name: str  # As in `Results`.
    table: str  # It has a row for each node.
    place: str  # That table's column for a node's number.
    width: str  # The sentence's column for the number of nodes.


TOKEN = Unit("token", "tokens", "position", "n_tokens")
SPAN = Unit("span", "spans", "span", "n_spans")


class _Flows(NamedTuple):
    """The rows of a flow through nodes `t`. Each field is SQL."""

    level: str
    amounts: dict[str, str]
    source: str

    @property
    def listed(self) -> str:
        return ", ".join(f"{value} AS {name}" for name, value in self.amounts.items())


def _flows(sql: Dialect, unit: Unit) -> _Flows:
    u = sql.unnest(SERIES[f"{unit.name}_flows"])
    level = f"{u.index} / s.{unit.width}"
    # The layer whose keys are on this level.
    layer = f"{level} - CASE r.direction WHEN 'key-to-query' THEN 0 ELSE 1 END"
    total = sql.element(SERIES["layers"], layer, "attention_total")
    amounts = {
        "flow": u["flow"],
        "attention": u["attention"],
        "flow_share": f"{u['flow']} / NULLIF(h.max_flow, 0)",
        "attention_share": f"{u['attention']} / NULLIF({total.value}, 0)",
    }
    node = sql.below(unit.table, "t", f"t.{unit.place} = {u.index} % s.{unit.width}")
    return _Flows(level, amounts, f"{results(sql, 'heads')} {u.join} {total.join} {node}")


def _token_flows(sql: Dialect) -> View:
    flows = _flows(sql, TOKEN)
    return View(
        "sentence, head, level, position",
        f"""{SENTENCE}, h.head, {flows.level} AS level, t.position, t.token, t.is_special,
        {flows.listed}, t.role""",
        flows.source,
    )


def _word_flows(sql: Dialect) -> View:
    flows = _flows(sql, TOKEN)
    return View(
        "sentence, head, level, word_index",
        f"""f.run, f.sentence, f.head, f.level, f.word_index, w.word, w.n_tokens,
        CAST(w.tags AS {sql.json}) AS tags, f.flow, f.attention, f.flow_share, f.attention_share""",
        sum_by_word(sql, flows.source, {"level": flows.level}, flows.amounts),
    )


def _span_flows(sql: Dialect) -> View:
    flows = _flows(sql, SPAN)
    return View(
        "sentence, head, level, span",
        f"{SENTENCE}, h.head, {flows.level} AS level, t.span, t.name, {flows.listed}, {ABOUT_SPAN}",
        flows.source,
    )


def _edge_flows(unit: Unit, sql: Dialect) -> View:
    series = SERIES[f"{unit.name}_edges"]
    u, query, key = sql.unnest(series), f"query_{unit.place}", f"key_{unit.place}"
    return View(
        f"sentence, head, layer, {query}, {key}",
        f"""{SENTENCE}, h.head, h.layer, {u.integer("query")} AS {query},
        {u.integer("key")} AS {key}, {u.listed("attention", "flow")}""",
        f"{results(sql, series.table.name)} {u.join}",
    )


def _scores(sql: Dialect, unit: Unit) -> tuple[Unnested, str]:
    """The scores `u`, and their rows with the nodes `t`."""
    series = SERIES[f"{unit.name}_scores"]
    u = sql.unnest(series)
    node = sql.below(unit.table, "t", f"t.{unit.place} = {u.integer('node')}")
    return u, f"{results(sql, series.table.name)} {u.join} {node}"


def _token_scores(sql: Dialect) -> View:
    u, source = _scores(sql, TOKEN)
    return View(
        "sentence, head, method, target, position",
        f"""{SENTENCE}, h.head, t.position, t.token, h.method, {u.integer("target")} AS target,
        {u.listed("score", "error")}, t.role""",
        source,
        other_types={"error": float},
    )


def _word_scores(sql: Dialect) -> View:
    u, source = _scores(sql, TOKEN)
    keys = {"method": "h.method", "target": u.integer("target")}
    return View(
        "sentence, head, method, target, word_index",
        f"""f.run, f.sentence, f.head, w.word_index, w.word, CAST(w.tags AS {sql.json}) AS tags,
        f.method, f.target, f.score, w.role""",
        sum_by_word(sql, source, keys, {"score": u["score"]}),
    )


def _span_scores(sql: Dialect) -> View:
    u, source = _scores(sql, SPAN)
    return View(
        "sentence, head, method, target, span",
        f"""{SENTENCE}, h.head, t.span, t.name, h.method, {u.integer("target")} AS target,
        {u.listed("score", "error")}, {ABOUT_SPAN}""",
        source,
        other_types={"error": float},
    )


VIEWS: Definitions = {
    "token_flows": _token_flows,
    "word_flows": _word_flows,
    "span_flows": _span_flows,
    "edge_flows": partial(_edge_flows, TOKEN),
    "span_edge_flows": partial(_edge_flows, SPAN),
    "token_scores": _token_scores,
    "word_scores": _word_scores,
    "span_scores": _span_scores,
}
