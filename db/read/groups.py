"""A run's finished sentences, and the groups that a field divides them into."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec, read_run
from attnflow.db.schema.dialects import Dialect, dialect_named, literal
from attnflow.errors import SettingsError

# Columns that a user may name instead of a metadata field. A metadata field with the same name
# wins, unless `splits_records`.
_COLUMNS = {name: name for name in ("field", "source", "prediction", "explained", "record")}
_COLUMNS |= {"id": "external_id", "external_id": "external_id"}
_SAMPLED = 200


class Member(NamedTuple):
    sentence: int
    n_tokens: int
    group: str
    key: str | None  # Its value of `pair_by`, which its partner shares.


def count_sentences(database: Database, run: RunSpec) -> tuple[int, int]:
    """The number of all sentences, and of those that are done."""
    row = database.transact(read_run, run.id, write=False)
    return row.total, row.done


def finished(database: Database, run: RunSpec, among: Sequence[int] | None) -> dict[int, int]:
    """The lengths of the finished sentences, by index. `among` limits which are read."""
    some = "" if among is None else f"AND sentence IN ({', '.join(map(str, among))})"
    done = f"run = {literal(run.name)} AND state = 'done' {some}"
    return dict(fetch(database, f"SELECT sentence, n_tokens FROM sentences WHERE {done}").rows)


def members(database: Database, run: RunSpec, by: str, pair_by: str | None) -> list[Member]:
    sql = dialect_named(database.dialect)
    group, key = (field_sql(database, run, name, sql) if name else "NULL" for name in (by, pair_by))
    rows = fetch(
        database,
        f"""SELECT sentence, n_tokens, {group}, {key} FROM sentences
        WHERE run = {literal(run.name)} AND state = 'done' ORDER BY sentence""",
    ).rows
    if found := [Member(*row) for row in rows if row[2] is not None]:
        return found
    raise SettingsError(
        f"No finished sentence of {run.name} has a {by!r}; {describe_fields(database, run)}."
    )


def field_names(database: Database, run: RunSpec) -> list[str]:
    """The names in the metadata of the run's first sentences."""
    first = f"SELECT meta FROM sentences WHERE run = {literal(run.name)} AND sentence < {_SAMPLED}"
    return [
        *{name: 0 for (meta,) in fetch(database, first).rows for name in json.loads(meta or "{}")}
    ]


def describe_fields(database: Database, run: RunSpec) -> str:
    names = [repr(name[:40]) for name in field_names(database, run)[:20]]
    has = f"its metadata has {', '.join(names)}" if names else "it has no metadata"
    return f"{has}, and there are the columns field, source, id, record and prediction"


def splits_records(database: Database, run: RunSpec, name: str) -> bool:
    """Whether this names the column `field`, in a run whose records each gave several texts."""
    first = f"run = {literal(run.name)} AND sentence < {_SAMPLED}"
    fields = f"SELECT DISTINCT field FROM sentences WHERE {first} AND field IS NOT NULL"
    return name.strip().casefold() == "field" and len(fetch(database, fields).rows) > 1


def field_sql(database: Database, run: RunSpec, name: str, sql: Dialect) -> str:
    """SQL for a field of `sentences`, as text. Case is ignored unless that is ambiguous."""
    typed, known = name.strip().casefold(), field_names(database, run)
    alike = [each for each in known if each.strip().casefold() == typed]
    if typed in _COLUMNS and (not alike or splits_records(database, run, name)):
        return f"CAST({_COLUMNS[typed]} AS TEXT)"
    if '"' in name or not name.isprintable():
        raise SettingsError(f"A field's name cannot hold quotes or control characters: {name!r}.")
    if not alike and name.partition(".")[0] in known:
        return sql.field("meta", *name.split("."))
    return sql.field("meta", alike[0] if len(alike) == 1 else name)
