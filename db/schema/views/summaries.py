"""The views of summaries: the stored sums, plus the sentences that are not yet summed."""

from functools import partial

from attnflow.db.schema.dialects import Dialect
from attnflow.db.schema.sums import LONGEST_WORD, MEASURES, series_columns
from attnflow.db.schema.tables import SERIES
from attnflow.db.schema.views.view import Definitions, View
from attnflow.db.schema.views.word_sums import sum_by_word

_BEHIND = "r.done <> coalesce(r.summed, 0)"
_ALL_BUT_ROUNDING = 1 - 1e-13  # Equal values have a deviation of 0.


def _summary(kind: str, sql: Dialect) -> View:
    measures = ", ".join(f"f.{name}, f.{name}_sd" for name in _names(kind))
    key, named = ("word, head", "f.name AS word, ") if kind == "word" else ("head", "")
    return View(key, f"f.run, {named}f.head, f.n, {measures}", _source(sql, kind))


def _source(sql: Dialect, kind: str) -> str:
    """A FROM clause, `f`, with each measure's mean and standard deviation.

    A run whose sums are up to date is read apart: it needs no GROUP BY, which would take seconds.
    """
    u = sql.pick("m.sums", series_columns(kind))
    values = {**u.fields, "n": "m.n"}
    of_run = sql.join("attnflow_sums m", f"m.run_id = r.id AND m.kind = '{kind}'")

    def stored(when: str) -> str:
        listed = ", ".join(f"{value} AS {name}" for name, value in values.items())
        source = f"attnflow_runs r {of_run} {u.join}"
        return f"SELECT r.name AS run, m.name, {listed} FROM {source} WHERE {when}"

    live = _sums_of(kind, _words(sql) if kind == "word" else _heads(sql))
    behind = _added_up(kind, f"{stored(_BEHIND)} UNION ALL {live}")
    both = _mean_and_sd(kind, stored(f"NOT {_BEHIND}")), _mean_and_sd(kind, behind)
    return f"({' UNION ALL '.join(both)}) f"


def summary_of_sums(kind: str, sums: str) -> str:
    """A FROM clause with a summary's columns, from rows like the stored sums."""
    return f"(SELECT *, name AS word FROM ({_mean_and_sd(kind, _added_up(kind, sums))}))"


def summary_of_heads(head_flows: str) -> str:
    """Likewise for `head_summary`, from rows like those of `head_flows`."""
    rows = f"SELECT run, '' AS name, head, max_flow / n_tokens AS flow_per_token FROM {head_flows}"
    return summary_of_sums("head", _sums_of("head", rows))


def _names(kind: str) -> list[str]:
    return [name.replace("-", "_") for name in MEASURES[kind]]


def _sums_of(kind: str, rows: str) -> str:
    """From a row for each sentence or word, to rows like the stored sums."""
    moments = ", ".join(
        f"count({n}) AS {n}_known, sum({n}) AS {n}_total, sum({n} * {n}) AS {n}_squares"
        for n in _names(kind)
    )
    keys = "run, name, head"
    return f"SELECT {keys}, count(*) AS n, {moments} FROM ({rows}) f GROUP BY {keys}"


def _added_up(kind: str, sums: str) -> str:
    totals = ", ".join(f"sum({name}) AS {name}" for name in series_columns(kind)[1:])
    return f"SELECT run, name, head, {totals} FROM ({sums}) f GROUP BY run, name, head"


def _mean_and_sd(kind: str, sums: str) -> str:
    each = ", ".join(
        f"""{n}_total / NULLIF({n}_known, 0) AS {n},
        CASE WHEN {n}_known < 2 THEN NULL
            WHEN {n}_total * {n}_total / {n}_known >= {_ALL_BUT_ROUNDING} * {n}_squares THEN 0.0
            ELSE sqrt(({n}_squares - {n}_total * {n}_total / {n}_known) / ({n}_known - 1))
        END AS {n}_sd"""
        for n in _names(kind)
    )
    counts = "CAST(head AS INTEGER) AS head, CAST(n AS BIGINT) AS n"
    return f"SELECT run, name, {counts}, {each} FROM ({sums}) f"


def _unsummed(sql: Dialect, table: str) -> str:
    waiting = f"s.run_id = r.id AND s.state = 'done' AND s.summed IS NULL AND {_BEHIND}"
    return f"attnflow_runs r {sql.join('attnflow_sentences s', waiting)} {sql.below(table, 'h')}"


def _heads(sql: Dialect) -> str:
    return f"""SELECT r.name AS run, '' AS name, h.head, h.max_flow / s.n_tokens AS flow_per_token
        FROM {_unsummed(sql, "heads")}"""


def _words(sql: Dialect) -> str:
    """A row for each occurrence of a word and head, with its measures side by side."""
    nodes = sql.unnest(SERIES["token_flows"], first="s.n_tokens")
    scores = sql.unnest(SERIES["token_scores"])

    def by_word(rows: str, position: str, value: str, measure: str, **keys: str) -> str:
        tokens = f"{rows} {sql.below('tokens', 't', f't.position = {position}')}"
        return f"""SELECT f.run, f.sentence, f.word_index, f.head, f.value, {measure} AS measure,
            substr(w.word, 1, {LONGEST_WORD}) AS name
            FROM {sum_by_word(sql, tokens, keys, {"value": value})}"""

    share = f"{nodes['flow']} / NULLIF(h.max_flow, 0)"
    flows = by_word(f"{_unsummed(sql, 'heads')} {nodes.join}", nodes.index, share, "'flow_share'")
    rows = f"{_unsummed(sql, 'scores')} {scores.join}"
    keys = {"method": "h.method", "target": scores["target"]}
    scored = by_word(rows, scores.integer("node"), scores["score"], "f.method", **keys)
    measures = ", ".join(
        f"avg(CASE measure WHEN '{name}' THEN value END) AS {name.replace('-', '_')}"
        for name in MEASURES["word"]
    )
    return f"""SELECT run, name, head, {measures} FROM ({flows} UNION ALL {scored}) f
        GROUP BY run, name, head, sentence, word_index"""


VIEWS: Definitions = {f"{kind}_summary": partial(_summary, kind) for kind in ("head", "word")}
