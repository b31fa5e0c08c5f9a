"""The pieces of SQL that differ between the databases."""

from collections.abc import Sequence

Unnested = tuple[str, str, dict[str, str]]


class SqliteDialect:
    real, json = "REAL", "TEXT"

    def time(self, seconds: str) -> str:
        return f"datetime({seconds}, 'unixepoch')"

    def join(self, table: str, on: str) -> str:
        # CROSS fixes the order: from the run down, each step on a primary key.
        return f"CROSS JOIN {table} ON {on}"

    def below(self, table: str, alias: str, also: str = "") -> str:
        """The join from the sentence `s` to its rows in another table."""
        on = f"{alias}.run_id = s.run_id AND {alias}.sentence = s.sentence"
        return self.join(f"attnflow_{table} {alias}", f"{on} AND {also}" if also else on)

    def unnest(self, series: str, names: Sequence[str], first: str = "") -> Unnested:
        """Turn a series into rows: returns SQL for the join, the row's index, and each column. If
        `first` is given, only that many rows are needed.
        """
        columns = {name: f"json_extract(u.value, '$[{n}]')" for n, name in enumerate(names)}
        return f"CROSS JOIN json_each({series}) u", "u.key", columns

    def pick(self, series: str, names: Sequence[str]) -> Unnested:
        """`unnest` for a short series with many columns, of which a query reads few."""
        return self.unnest(series, names)

    def element(self, series: str, index: str, column: int) -> str:
        return f"json_extract({series}, '$[' || max({index}, 0) || '][{column}]')"

    def field(self, json: str, *path: str) -> str:
        """A JSON field as text. No name on the path may contain a double quote."""
        place = json + ", " + literal("$" + "".join(f'."{name}"' for name in path))
        return (
            f"CASE json_type({place}) WHEN 'true' THEN 'true' WHEN 'false' THEN 'false' "
            f"ELSE CAST(json_extract({place}) AS TEXT) END"
        )

    def holds(self, text: str, part: str) -> str:
        return f"instr({text}, {literal(part)}) > 0"

    def json_array(self, column: str) -> str:
        """An aggregate: all of a column's values, as the text of a JSON array."""
        return f"json_group_array({column})"

    def named_sums(self, run_id: int, kind: str, names: str) -> str:
        """A condition for the rows of `attnflow_sums` with a name from the text of a JSON array."""
        listed = f"name IN (SELECT value FROM json_each({names}))"
        return f"run_id = {run_id} AND kind = '{kind}' AND {listed}"


class PostgresDialect(SqliteDialect):
    # A sum of `real` would itself be kept in `real`.
    real, json = "double precision", "jsonb"

    def time(self, seconds: str) -> str:
        return f"to_timestamp({seconds})"

    def join(self, table: str, on: str) -> str:
        return f"JOIN {table} ON {on}"

    def unnest(self, series: str, names: Sequence[str], first: str = "") -> Unnested:
        numbers = range(1, len(names) + 1)
        slices = ", ".join(f"{series}[{n}:{n}]{first and f'[1:{first}]'}" for n in numbers)
        aliases = ", ".join(f"c{n}" for n in numbers)
        join = f"CROSS JOIN LATERAL unnest({slices}) WITH ORDINALITY u({aliases}, n)"
        columns = {name: f"CAST(u.c{n} AS {self.real})" for n, name in enumerate(names, 1)}
        return join, "CAST(u.n - 1 AS INTEGER)", columns

    def pick(self, series: str, names: Sequence[str]) -> Unnested:
        columns = {name: f"{series}[{n}][u.n]" for n, name in enumerate(names, 1)}
        return f"CROSS JOIN LATERAL generate_subscripts({series}, 2) u(n)", "u.n - 1", columns

    def element(self, series: str, index: str, column: int) -> str:
        return f"{series}[{column + 1}][{index} + 1]"

    def field(self, json: str, *path: str) -> str:
        *outer, last = map(literal, path)
        return f"({' -> '.join([json, *outer])} ->> {last})"

    def holds(self, text: str, part: str) -> str:
        return f"strpos({text}, {literal(part)}) > 0"

    def json_array(self, column: str) -> str:
        return f"CAST(array_to_json(array_agg({column})) AS TEXT)"

    def named_sums(self, run_id: int, kind: str, names: str) -> str:
        # Without statistics on a new run, the planner would compare each of its rows with each
        # name. Asking for the first row from a key makes it use the primary key.
        key, wanted = "run_id, kind, name", f"({run_id}, '{kind}', wanted)"
        first = f"SELECT ctid, {key} FROM attnflow_sums WHERE ({key}) >= {wanted} ORDER BY {key}"
        return f"""ctid = ANY(ARRAY(
            SELECT ctid FROM json_array_elements_text(CAST({names} AS json)) wanted,
            LATERAL ({first} LIMIT 1) found WHERE (({key}) = {wanted}) IS TRUE))"""


def dialect_named(dialect: str) -> SqliteDialect:
    return PostgresDialect() if dialect == "postgresql" else SqliteDialect()


def literal(text: str) -> str:
    """Text as an SQL string, the same on both databases."""
    return "'" + text.replace("'", "''") + "'"
