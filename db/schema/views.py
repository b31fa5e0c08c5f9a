"""The public views, which are recreated after any migration. New columns go at the end."""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, Table

from attnflow.core.batches import (
    ANSWER_SPAN_SERIES,
    ANSWER_WORD_SERIES,
    EDGE_SERIES,
    LAYER_HEAD_SERIES,
    LAYER_MEASURES,
    LAYER_SERIES,
    NODE_SERIES,
    PATCH_SERIES,
    SCORE_SERIES,
    STEP_SERIES,
    TOKEN_PATCH_SERIES,
)
from attnflow.db.schema import tables
from attnflow.db.schema.dialects import SqliteDialect, dialect_named
from attnflow.db.schema.summary_views import summary_source
from attnflow.db.schema.sums import MEASURES
from attnflow.db.schema.token_sums import sum_by_word

# By name: a column's SQL, and its type in an export.
Shown = dict[str, tuple[str, type]]


class View(NamedTuple):
    order: str  # The columns that identify its rows within a run.
    columns: Shown
    source: str


def create_views(connection: Connection) -> None:
    # On a server, dropping a view would lose its grants, and users' own views would forbid it.
    on_server = connection.dialect.name == "postgresql"
    for name, query in queries(connection.dialect.name).items():
        if not on_server:
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
        statement = f"CREATE {'OR REPLACE' * on_server} VIEW {name} AS {query}"
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def queries(dialect: str) -> dict[str, str]:
    views = _views(dialect_named(dialect))
    return {name: f"SELECT {_listed(v.columns)} FROM {v.source}" for name, v in views.items()}


def _listed(columns: Shown) -> str:
    return ", ".join(f"{value} AS {name}" for name, (value, _) in columns.items())


def _views(sql: SqliteDialect) -> dict[str, View]:
    def some(table: Table, alias: str, names: str) -> Shown:
        return {
            c.name: (
                f"CAST({alias}.{c.name} AS {sql.json})"
                if "json" in c.info
                else f"{alias}.{c.name}",
                c.type.python_type,
            )
            for c in map(table.c.__getitem__, names.split())
        }

    def whole(table: Table, alias: str, first: str) -> Shown:
        shown = (c.name for c in table.c if "hidden" not in c.info and not c.primary_key)
        return some(table, alias, " ".join([first, *shown]))

    def numbers(columns: dict[str, str], *integers: str) -> Shown:
        return {
            name: (f"CAST({value} AS INTEGER)", int) if name in integers else (value, float)
            for name, value in columns.items()
        }

    def by_word(token_rows: str, keys: Shown, amounts: Shown) -> str:
        bare = ({name: value for name, (value, _) in each.items()} for each in (keys, amounts))
        return sum_by_word(sql, token_rows, *bare)

    def outer(columns: Shown) -> Shown:
        return {name: (f"f.{name}", kind) for name, (_, kind) in columns.items()}

    below = sql.below
    key: Shown = {"run": ("r.name", str), "sentence": ("s.sentence", int)}
    head: Shown = key | {"head": ("h.head", int)}
    own = "r.parent_id IS NULL"  # An experiment's child run is hidden.
    sentences = f"attnflow_runs r {sql.join('attnflow_sentences s', f's.run_id = r.id AND {own}')}"
    done = f"{sentences} AND s.state = 'done'"
    layers, layer, measures = sql.unnest("h.layers", LAYER_SERIES)
    real_heads, real_head, parts = sql.unnest("h.layer_heads", LAYER_HEAD_SERIES)
    signed = sql.element("h.head_relevance", real_head, 0)
    head_spans, head_span, read = sql.unnest("h.head_scores", ["score"])
    patched, _, patch = sql.unnest("h.parts", PATCH_SERIES)
    patched_tokens, _, token_patch = sql.unnest("h.tokens", TOKEN_PATCH_SERIES)
    patched_at = f"t.position = CAST({token_patch['position']} AS INTEGER)"
    kind_of_part = f"CASE WHEN {patch['head']} IS NULL THEN 'mlp' ELSE 'head' END"
    patch_columns = key | {"part": (kind_of_part, str)} | numbers(patch, "layer", "head")
    exact_head = f"""(SELECT CAST(x.exact AS {sql.real}) FROM attnflow_exact_heads x
        WHERE x.run_id = s.run_id AND x.sentence = s.sentence
        AND x.layer = CAST({patch["layer"]} AS INTEGER)
        AND x.head = CAST({patch["head"]} AS INTEGER))"""
    edges, _, edge = sql.unnest("h.edges", EDGE_SERIES)
    scores, _, score = sql.unnest("h.scores", SCORE_SERIES)
    scored = f"CAST({score.pop('position')} AS INTEGER)"

    def by_level(series: str, width: str, table: str, place: str) -> tuple[Shown, Shown, str]:
        """Of a series of nodes: the keys, the amounts, and the rows, with `table` joined as t."""
        nodes, node, amounts = sql.unnest(f"h.{series}", NODE_SERIES)
        level = f"{node} / s.{width}"
        keyed_layer = f"{level} - CASE r.direction WHEN 'key-to-query' THEN 0 ELSE 1 END"
        total = sql.element("h.layers", keyed_layer, LAYER_SERIES.index("attention_total"))
        amounts["flow_share"] = f"{amounts['flow']} / NULLIF(h.max_flow, 0)"
        amounts["attention_share"] = f"{amounts['attention']} / NULLIF({total}, 0)"
        rows = f"""{done} {below("heads", "h")}
        {nodes} {below(table, "t", f"t.{place} = {node} % s.{width}")}"""
        return head | {"level": (level, int)}, numbers(amounts), rows

    def part(text: str, alias: str) -> tuple[str, type]:
        start, end = f"{alias}.char_start", f"{alias}.char_end"
        return f"substr(s.{text}, {start} + 1, {end} - {start})", str

    at_level, amounts, node_rows = by_level("nodes", "n_tokens", "tokens", "position")
    span_level, span_amounts, span_rows = by_level("span_nodes", "n_spans", "spans", "span")
    span = some(tables.spans, "t", "span name")
    about_span = {"text": part("text", "t")} | some(tables.spans, "t", "field item role")
    span_pairs, _, cited = sql.unnest("h.spans", ANSWER_SPAN_SERIES)
    citing = f"a.answer_span = CAST({cited['answer_span']} AS INTEGER)"
    state = """CASE WHEN finished_at IS NOT NULL THEN 'done' WHEN cancelled THEN 'cancelled'
        WHEN reading THEN 'reading' ELSE 'running' END"""
    times = {
        "created_at": "created_at",
        "updated_at": "progressed_at",
        "finished_at": "finished_at",
    }
    score_rows = f"""{done} {below("scores", "h")}
        {scores} {below("tokens", "t", f"t.position = {scored}")}"""
    method = (
        head | some(tables.scores, "h", "method") | numbers({"target": score["target"]}, "target")
    )
    role = some(tables.tokens, "t", "role")
    steps, _, step = sql.unnest("h.tokens", STEP_SERIES)
    word_pairs, _, pair = sql.unnest("h.words", ANSWER_WORD_SERIES)
    source = f"t.position = CAST({step.pop('position')} AS INTEGER)"
    answer_word, prompt_word = (f"CAST({pair[name]} AS INTEGER)" for name in ANSWER_WORD_SERIES[:2])
    written = f"""(SELECT min(a.word) FROM attnflow_answer_tokens a
        WHERE a.run_id = s.run_id AND a.sentence = s.sentence AND a.word_index = {answer_word})"""

    mean_max_flow = """(SELECT avg(h.max_flow) FROM attnflow_heads h
        WHERE s.state = 'done' AND h.run_id = s.run_id AND h.sentence = s.sentence)"""

    def summary(kind: str, order: str, names: Shown) -> View:
        columns = (name.replace("-", "_") for name in MEASURES[kind])
        shown = {f"{n}{end}": (f"f.{n}{end}", float) for n in columns for end in ("", "_sd")}
        counts: Shown = {"head": ("f.head", int), "n": ("f.n", int)}
        return View(
            order, {"run": ("f.run", str)} | names | counts | shown, summary_source(sql, kind)
        )

    first = "external_id text source line record field n_tokens truncated state error meta"
    return {
        "runs": View(
            "run",
            {"run": key["run"]}
            | some(tables.runs, "r", "model revision n_layers n_heads direction settings")
            | {"state": (state, str)}
            | some(tables.runs, "r", "total done failed truncated")
            | {name: (sql.time(column), datetime) for name, column in times.items()}
            | some(tables.runs, "r", "version caveat attention_layers provenance"),
            f"attnflow_runs r WHERE {own}",
        ),
        "sentences": View(
            "sentence",
            key
            | whole(tables.sentences, "s", first)
            | {"error": ("CASE s.state WHEN 'failed' THEN s.error END", str)}
            | {"mean_max_flow": (f"coalesce(s.mean_max_flow, {mean_max_flow})", float)}
            | {"n_unread_tokens": ("CASE WHEN s.truncated THEN s.n_unread_tokens ELSE 0 END", int)},
            sentences,
        ),
        "tokens": View(
            "sentence, position",
            key | whole(tables.tokens, "t", "position token is_special"),
            f"{sentences} {below('tokens', 't')}",
        ),
        "words": View(
            "sentence, word_index",
            key | whole(tables.words, "w", "word_index word"),
            f"{sentences} {below('words', 'w')}",
        ),
        "head_flows": View(
            "sentence, head",
            head
            | some(tables.sentences, "s", "n_tokens")
            | whole(tables.heads, "h", "max_flow")
            | {"bottleneck_layer": ("NULLIF(h.bottleneck_layer, -1)", int)},
            f"{done} {below('heads', 'h')}",
        ),
        "layer_flows": View(
            "sentence, head, layer",
            head | {"layer": (layer, int)} | numbers({n: measures[n] for n in LAYER_MEASURES}),
            f"{done} {below('heads', 'h')} {layers}",
        ),
        "token_flows": View(
            "sentence, head, level, position",
            at_level | some(tables.tokens, "t", "position token is_special") | amounts | role,
            node_rows,
        ),
        "word_flows": View(
            "sentence, head, level, word_index",
            outer(at_level)
            | some(tables.words, "f", "word_index")
            | some(tables.words, "w", "word n_tokens tags")
            | numbers({name: f"f.{name}" for name in amounts}),
            by_word(node_rows, at_level, amounts),
        ),
        "edge_flows": View(
            "sentence, head, layer, query_position, key_position",
            head | {"layer": ("h.layer", int)} | numbers(edge, "query_position", "key_position"),
            f"{done} {below('edges', 'h')} {edges}",
        ),
        "token_scores": View(
            "sentence, head, method, target, position",
            head
            | some(tables.tokens, "t", "position token")
            | some(tables.scores, "h", "method")
            | numbers(score, "target")
            | role,
            score_rows,
        ),
        "layer_head_flows": View(
            "sentence, layer, head",
            key
            | {
                "layer": (f"{real_head} / r.n_heads", int),
                "head": (f"{real_head} % r.n_heads", int),
            }
            | numbers(parts | {"relevance": f"CAST({signed} AS {sql.real})"}),
            f"{done} {below('heads', 'h')} {real_heads}",
        ),
        "word_scores": View(
            "sentence, head, method, target, word_index",
            outer(head)
            | some(tables.words, "w", "word_index word tags")
            | outer(method)
            | numbers({"score": "f.score"})
            | some(tables.words, "w", "role"),
            by_word(score_rows, method, numbers({"score": score["score"]})),
        ),
        "knockouts": View(
            "sentence, what, rank",
            key | whole(tables.knockouts, "k", "what rank"),
            f"{sentences} {below('knockouts', 'k')}",
        ),
        "answer_tokens": View(
            "sentence, step",
            key | whole(tables.answer_tokens, "a", "step token"),
            f"{sentences} {below('answer_tokens', 'a')}",
        ),
        "answer_scores": View(
            "sentence, head, method, step, position",
            head
            | numbers({"step": step["step"]}, "step")
            | some(tables.tokens, "t", "position token")
            | some(tables.answer_scores, "h", "method")
            | numbers(step, "step")
            | some(tables.tokens, "t", "is_special role"),
            f"{done} {below('answer_scores', 'h')} {steps} {below('tokens', 't', source)}",
        ),
        "answer_word_scores": View(
            "sentence, head, method, answer_word_index, word_index",
            head
            | {"answer_word_index": (answer_word, int), "answer_word": (written, str)}
            | some(tables.words, "w", "word_index word")
            | some(tables.answer_scores, "h", "method")
            | numbers({"score": pair["score"]})
            | some(tables.words, "w", "char_start role"),
            f"""{done} {below("answer_scores", "h")} {word_pairs}
            {below("words", "w", f"w.word_index = {prompt_word}")}""",
        ),
        "head_summary": summary("head", "head", {}),
        "word_summary": summary("word", "word, head", {"word": ("f.name", str)}),
        "spans": View(
            "sentence, span",
            key | span | some(tables.spans, "t", "char_start char_end") | about_span,
            f"{sentences} {below('spans', 't')}",
        ),
        "answer_spans": View(
            "sentence, answer_span",
            key | whole(tables.answer_spans, "a", "answer_span") | {"text": part("answer", "a")},
            f"{sentences} {below('answer_spans', 'a')}",
        ),
        "span_flows": View(
            "sentence, head, level, span", span_level | span | span_amounts | about_span, span_rows
        ),
        "span_edge_flows": View(
            "sentence, head, layer, query_span, key_span",
            head
            | {"layer": ("h.layer", int)}
            | numbers(
                {name.replace("position", "span"): each for name, each in edge.items()},
                "query_span",
                "key_span",
            ),
            f"{done} {below('span_edges', 'h')} {edges}",
        ),
        "span_scores": View(
            "sentence, head, method, target, span",
            head | span | method | numbers(score, "target") | about_span,
            f"""{done} {below("span_scores", "h")}
            {scores} {below("spans", "t", f"t.span = {scored}")}""",
        ),
        "layer_head_scores": View(
            "sentence, layer, head, span",
            key
            | {
                "layer": (f"{head_span} / s.n_spans / r.n_heads", int),
                "head": (f"{head_span} / s.n_spans % r.n_heads", int),
            }
            | span
            | numbers(read)
            | about_span,
            f"""{done} {below("heads", "h")}
            {head_spans} {below("spans", "t", f"t.span = {head_span} % s.n_spans")}""",
        ),
        "counterfactuals": View(
            "sentence", key | whole(tables.patches, "h", "field"), f"{done} {below('patches', 'h')}"
        ),
        "patches": View(
            "sentence, part, layer, head",
            patch_columns | numbers({"exact": f"coalesce({patch['exact']}, {exact_head})"}),
            f"{done} {below('patches', 'h')} {patched}",
        ),
        "token_patches": View(
            "sentence, part, layer, head, position",
            patch_columns | some(tables.tokens, "t", "position token span"),
            f"""{done} {below("patches", "h")}
            {patched_tokens} {below("tokens", "t", patched_at)}""",
        ),
        "answer_span_scores": View(
            "sentence, head, method, answer_span, span",
            head
            | some(tables.answer_spans, "a", "answer_span")
            | {"answer_text": part("answer", "a")}
            | span
            | some(tables.answer_scores, "h", "method")
            | numbers({"score": cited["score"]})
            | about_span,
            f"""{done} {below("answer_scores", "h")} {span_pairs}
            {below("answer_spans", "a", citing)}
            {below("spans", "t", f"t.span = CAST({cited['span']} AS INTEGER)")}""",
        ),
    }


VIEWS = _views(SqliteDialect())
NAMES = tuple(VIEWS)
