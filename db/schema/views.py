"""The public views. They are dropped before any migration, and made anew after it."""

from collections.abc import Sequence

from sqlalchemy import Connection

# Each view, with the columns that identify its rows within a run.
ORDER = {
    "runs": "run",
    "sentences": "sentence",
    "tokens": "sentence, position",
    "words": "sentence, word_index",
    "head_flows": "sentence, head",
    "layer_flows": "sentence, head, layer",
    "token_flows": "sentence, head, level, position",
    "word_flows": "sentence, head, level, word_index",
    "edge_flows": "sentence, head, layer, query_position, key_position",
    "token_scores": "sentence, head, method, target, position",
}
NAMES = tuple(ORDER)


class _SqliteSpelling:
    """The pieces of a view that each database spells in its own way."""

    real, json = "REAL", "TEXT"

    def time(self, seconds: str) -> str:
        return f"datetime({seconds}, 'unixepoch')"

    def join(self, table: str, on: str) -> str:
        # CROSS fixes the order: from the run down, each step on a primary key.
        return f"CROSS JOIN {table} ON {on}"

    def unnest(self, series: str, n_columns: int) -> tuple[str, str, Sequence[str]]:
        """The join that gives a series' rows, each row's index, and its columns."""
        columns = [f"json_extract(u.value, '$[{column}]')" for column in range(n_columns)]
        return f"CROSS JOIN json_each({series}) u", "u.key", columns

    def element(self, series: str, index: str, column: int) -> str:
        return f"json_extract({series}, '$[' || max({index}, 0) || '][{column}]')"


class _PostgresSpelling(_SqliteSpelling):
    # A sum of `real` would itself be kept in `real`.
    real, json = "double precision", "jsonb"

    def time(self, seconds: str) -> str:
        return f"to_timestamp({seconds})"

    def join(self, table: str, on: str) -> str:
        return f"JOIN {table} ON {on}"

    def unnest(self, series: str, n_columns: int) -> tuple[str, str, Sequence[str]]:
        numbers = range(1, n_columns + 1)
        slices = ", ".join(f"{series}[{n}:{n}]" for n in numbers)
        names = ", ".join(f"c{n}" for n in numbers)
        join = f"CROSS JOIN LATERAL unnest({slices}) WITH ORDINALITY u({names}, n)"
        columns = [f"CAST(u.c{n} AS {self.real})" for n in numbers]
        return join, "CAST(u.n - 1 AS INTEGER)", columns

    def element(self, series: str, index: str, column: int) -> str:
        return f"{series}[{column + 1}][{index} + 1]"


def create_views(connection: Connection) -> None:
    on_server = connection.dialect.name == "postgresql"
    queries = _queries(_PostgresSpelling() if on_server else _SqliteSpelling())
    for name in NAMES:
        statement = f"CREATE VIEW {name} AS {queries[name]}"
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def drop_views(connection: Connection) -> None:
    for name in reversed(NAMES):
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")


def _queries(sql: _SqliteSpelling) -> dict[str, str]:
    def below(table: str, alias: str, also: str = "") -> str:
        on = f"{alias}.run_id = s.run_id AND {alias}.sentence = s.sentence"
        return sql.join(f"attnflow_{table} {alias}", f"{on} AND {also}" if also else on)

    key = "r.name AS run, s.sentence"
    sentences = f"attnflow_runs r {sql.join('attnflow_sentences s', 's.run_id = r.id')}"
    done = f"{sentences} AND s.state = 'done'"
    layers, layer, measures = sql.unnest("h.layers", 5)
    nodes, node, (flow, attention) = sql.unnest("h.nodes", 2)
    edges, _, edge = sql.unnest("e.edges", 4)
    scores, _, score = sql.unnest("c.scores", 4)
    level = f"{node} / s.n_tokens"
    keyed_layer = f"{level} - CASE r.direction WHEN 'key-to-query' THEN 0 ELSE 1 END"
    amounts = {
        "flow": flow,
        "attention": attention,
        "flow_share": f"{flow} / NULLIF(h.max_flow, 0)",
        "attention_share": f"{attention} / NULLIF({sql.element('h.layers', keyed_layer, 5)}, 0)",
    }
    node_rows = f"""{done} {below("heads", "h")}
        {nodes} {below("tokens", "t", f"t.position = {node} % s.n_tokens")}"""
    same_word = "w.run_id = f.run_id AND w.sentence = f.sentence AND w.word_index = f.word_index"
    return {
        "runs": f"""
            SELECT name AS run, model, revision, n_layers, n_heads, direction,
                CAST(settings AS {sql.json}) AS settings,
                CASE WHEN finished_at IS NOT NULL THEN 'done' WHEN cancelled THEN 'cancelled'
                    WHEN reading THEN 'reading' ELSE 'running' END AS state,
                total, done, failed, truncated,
                {sql.time("created_at")} AS created_at, {sql.time("progressed_at")} AS updated_at,
                {sql.time("finished_at")} AS finished_at, version
            FROM attnflow_runs""",
        "sentences": f"""
            SELECT {key}, s.external_id, s.text, s.source, s.line, s.record, s.field, s.n_tokens,
                s.truncated, s.state, CASE s.state WHEN 'failed' THEN s.error END AS error,
                CAST(s.meta AS {sql.json}) AS meta, s.prediction, s.probability
            FROM {sentences}""",
        "tokens": f"""
            SELECT {key}, t.position, t.token, t.is_special, t.char_start, t.char_end, t.word_index
            FROM {sentences} {below("tokens", "t")}""",
        "words": f"""
            SELECT {key}, w.word_index, w.word, w.char_start, w.char_end, w.n_tokens,
                CAST(w.tags AS {sql.json}) AS tags
            FROM {sentences} {below("words", "w")}""",
        "head_flows": f"""
            SELECT {key}, h.head, s.n_tokens, h.max_flow,
                NULLIF(h.bottleneck_layer, -1) AS bottleneck_layer
            FROM {done} {below("heads", "h")}""",
        "layer_flows": f"""
            SELECT {key}, h.head, {layer} AS layer, {measures[0]} AS cut_share,
                {measures[1]} AS flow_entropy, {measures[2]} AS attention_entropy,
                {measures[3]} AS flow_special_share, {measures[4]} AS attention_special_share
            FROM {done} {below("heads", "h")} {layers}""",
        "token_flows": f"""
            SELECT {key}, h.head, {level} AS level, t.position, t.token, t.is_special,
                {", ".join(f"{value} AS {name}" for name, value in amounts.items())}
            FROM {node_rows}""",
        "word_flows": f"""
            SELECT f.run, f.sentence, f.head, f.level, f.word_index, w.word, w.n_tokens,
                CAST(w.tags AS {sql.json}) AS tags, {", ".join(f"f.{name}" for name in amounts)}
            FROM (
                SELECT {key}, s.run_id, h.head, {level} AS level, t.word_index,
                    {", ".join(f"sum({value}) AS {name}" for name, value in amounts.items())}
                FROM {node_rows} AND t.word_index IS NOT NULL
                GROUP BY r.name, s.run_id, s.sentence, h.head, {level}, t.word_index
            ) f {sql.join("attnflow_words w", same_word)}""",
        "edge_flows": f"""
            SELECT {key}, e.head, e.layer, CAST({edge[0]} AS INTEGER) AS query_position,
                CAST({edge[1]} AS INTEGER) AS key_position, {edge[2]} AS attention,
                {edge[3]} AS flow
            FROM {done} {below("edges", "e")} {edges}""",
        "token_scores": f"""
            SELECT {key}, c.head, t.position, t.token, c.method,
                CAST({score[1]} AS INTEGER) AS target, {score[2]} AS score, {score[3]} AS error
            FROM {done} {below("scores", "c")} {scores}
                {below("tokens", "t", f"t.position = CAST({score[0]} AS INTEGER)")}""",
    }
