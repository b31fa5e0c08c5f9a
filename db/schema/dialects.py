"""The pieces of SQL that differ between the stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Column

SeriesColumn = Column[Any]


@dataclass(frozen=True)
class Unnested:
    """The SQL for a row `u` for each record of a series. `u[name]` is that for a field."""

    join: str
    index: str  # Of the record, from 0.
    fields: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.fields[name]

    def integer(self, name: str) -> str:
        return f"CAST({self[name]} AS INTEGER)"

    def listed(self, *names: str) -> str:
        return ", ".join(f"{self[name]} AS {name}" for name in names)


class Element(NamedTuple):
    """The SQL for one number of a series."""

    value: str
    join: str = ""


class Dialect:
    """SQLite's. A series is a column of the row `h`."""

    real, json = "REAL", "TEXT"

    def time(self, seconds: str) -> str:
        return f"datetime({seconds}, 'unixepoch')"

    def join(self, table: str, on: str) -> str:
        # CROSS fixes the order: from the run down, each step on a primary key.
        return f"CROSS JOIN {table} ON {on}"

    def below(self, table: str, alias: str, also: str = "") -> str:
        """The join from the sentence `s` to its rows in another table."""
        on = f"{alias}.run_id = s.run_id AND {alias}.sentence = s.sentence"
        name = "attnflow_" + table.removeprefix("attnflow_")
        return self.join(f"{name} {alias}", f"{on} AND {also}" if also else on)

    def unnest(self, series: SeriesColumn, first: str = "") -> Unnested:
        """If `first` is given, only that many records are needed."""
        return self.pick(f"h.{series.name}", series.info["fields"])

    def pick(self, series: str, names: Sequence[str]) -> Unnested:
        """`unnest` for a short series with many fields, of which a query reads few."""
        fields = {name: f"json_extract(u.value, '$[{n}]')" for n, name in enumerate(names)}
        return Unnested(f"CROSS JOIN json_each({series}) u", "u.key", fields)

    def element(self, series: SeriesColumn, index: str, name: str) -> Element:
        place = f"'$[' || max({index}, 0) || '][{series.info['fields'].index(name)}]'"
        return Element(f"json_extract(h.{series.name}, {place})")

    def field(self, json: str, *path: str) -> str:
        """A JSON field as text. No name on the path may contain a double quote."""
        place = json + ", " + literal("$" + "".join(f'."{name}"' for name in path))
        return (
            f"CASE json_type({place}) WHEN 'true' THEN 'true' WHEN 'false' THEN 'false' "
            f"ELSE CAST(json_extract({place}) AS TEXT) END"
        )

    def item(self, json: str, name: str, index: int) -> str:
        """Of a field that is a list of texts."""
        return f"json_extract({json}, '$.{name}[{index}]')"

    def holds(self, text: str, part: str) -> str:
        return f"instr({text}, {literal(part)}) > 0"

    def json_array(self, column: str) -> str:
        """An aggregate: all of a column's values, as the text of a JSON array."""
        return f"json_group_array({column})"

    def named_sums(self, run_id: int, kind: str, names: str) -> str:
        """A condition for the rows of `attnflow_sums` with a name from the text of a JSON array."""
        listed = f"name IN (SELECT value FROM json_each({names}))"
        return f"run_id = {run_id} AND kind = '{kind}' AND {listed}"


class PostgresDialect(Dialect):
    # A sum of `real` would itself be kept in `real`.
    real, json = "double precision", "jsonb"

    def time(self, seconds: str) -> str:
        return f"to_timestamp({seconds})"

    def join(self, table: str, on: str) -> str:
        return f"JOIN {table} ON {on}"

    def unnest(self, series: SeriesColumn, first: str = "") -> Unnested:
        numbered = dict(enumerate(series.info["fields"], 1))
        records = f"[1:{first}]" if first else ""
        slices = ", ".join(f"h.{series.name}[{n}:{n}]{records}" for n in numbered)
        aliases = ", ".join(f"c{n}" for n in numbered)
        return Unnested(
            f"CROSS JOIN LATERAL unnest({slices}) WITH ORDINALITY u({aliases}, n)",
            "CAST(u.n - 1 AS INTEGER)",
            {name: f"CAST(u.c{n} AS {self.real})" for n, name in numbered.items()},
        )

    def pick(self, series: str, names: Sequence[str]) -> Unnested:
        fields = {name: f"{series}[{n}][u.n]" for n, name in enumerate(names, 1)}
        join = f"CROSS JOIN LATERAL generate_subscripts({series}, 2) u(n)"
        return Unnested(join, "u.n - 1", fields)

    def element(self, series: SeriesColumn, index: str, name: str) -> Element:
        return Element(f"h.{series.name}[{series.info['fields'].index(name) + 1}][{index} + 1]")

    def field(self, json: str, *path: str) -> str:
        *outer, last = map(literal, path)
        return f"({' -> '.join([json, *outer])} ->> {last})"

    def item(self, json: str, name: str, index: int) -> str:
        return f"({json} -> '{name}' ->> {index})"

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


class DuckDialect(Dialect):
    """For queries on files, and for `db/memory.py`, where a series is a table of its records."""

    real = "DOUBLE"

    def join(self, table: str, on: str) -> str:
        return f"JOIN {table} ON {on}"

    def unnest(self, series: SeriesColumn, first: str = "") -> Unnested:
        fields = {name: f'CAST(u."{name}" AS DOUBLE)' for name in series.info["fields"]}
        join = f"JOIN {series.info['holds']} u ON {self._same_row(series, 'u')}"
        return Unnested(join, "u.n", fields)

    def element(self, series: SeriesColumn, index: str, name: str) -> Element:
        on = f"{self._same_row(series, 'e')} AND e.n = {index}"
        return Element(f"e.{name}", f"LEFT JOIN {series.info['holds']} e ON {on}")

    def field(self, json: str, *path: str) -> str:
        pointer = "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in path)
        return f"json_extract_string({json}, {literal(pointer)})"

    def item(self, json: str, name: str, index: int) -> str:
        return self.field(json, name, str(index))

    def _same_row(self, series: SeriesColumn, alias: str) -> str:
        keys = (key.name for key in series.table.primary_key if key.name != "run_id")
        return " AND ".join(f"{alias}.{key} = h.{key}" for key in keys)


def dialect_named(name: str) -> Dialect:
    return {"sqlite": Dialect, "postgresql": PostgresDialect, "duckdb": DuckDialect}[name]()


def literal(text: str) -> str:
    """Text as an SQL string, the same in every store."""
    return "'" + text.replace("'", "''") + "'"
