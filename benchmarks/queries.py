"""Queries and the report with 100,000 sentences stored, and the disk that they take."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import attnflow
from attnflow.db import tables
from attnflow.db.database import Database
from attnflow.db.query import query
from benchmarks.common import race, read_corpus, report

_STORED = 100_000
_SOLVED = 500
_ONE = "WHERE run = 'big' AND sentence = 54321"
_QUERIES = {
    "one sentence's token_flows": f"SELECT * FROM token_flows {_ONE}",
    "one sentence's word_flows": f"SELECT * FROM word_flows {_ONE}",
    "a summary of each head": (
        "SELECT head, avg(max_flow / n_tokens) FROM head_flows WHERE run = 'big' GROUP BY 1"
    ),
}


def main(corpus: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.servers import PostgresServer

    lines = read_corpus(corpus)
    lines = lines[:: max(len(lines) // _SOLVED, 1)][:_SOLVED]
    columns = []
    for kind in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if kind == "PostgreSQL":
                stack.callback((server := PostgresServer()).remove)
            columns.append(
                _measure(
                    server.new_database() if kind == "PostgreSQL" else str(folder / "flows.db"),
                    lines,
                    folder,
                )
            )
    rows = [[name, *(float(f"{column[name]:.3g}") for column in columns)] for name in columns[0]]
    report(f"{len(lines)} sentences, copied up to {_STORED:,}", ["", "SQLite", "PostgreSQL"], rows)


def _measure(db: str, lines: list[str], folder: Path) -> dict[str, float]:
    run = attnflow.run(lines, db, name="big", progress=False)
    with Database(db) as database:

        def fetch(statement: str) -> Callable[[], list[tuple[object, ...]]]:
            def rows() -> list[tuple[object, ...]]:
                with query(database, statement) as result:
                    return list(result.each())

            return rows

        _analyse(database)
        scan = race({"": fetch("SELECT avg(flow_share), count(token) FROM token_flows")})[""]
        total = _multiply(database, len(lines))
        found = {
            f"{name}, ms": 1000 * seconds
            for name, seconds in race(
                {name: fetch(text) for name, text in _QUERIES.items()}
            ).items()
        }
        found["a full scan of token_flows, ms for each sentence"] = 1000 * scan / len(lines)
        size = (
            fetch("SELECT pg_database_size(current_database())")()[0][0]
            if "://" in db
            else Path(db).stat().st_size
        )
    began = time.perf_counter()
    run.report(page := folder / "report.html")
    found["the report, s"], found["the report, MB"] = (
        time.perf_counter() - began,
        page.stat().st_size / 1e6,
    )
    found["disk, KB for each sentence"] = size / total / 1000
    return found


def _multiply(database: Database, count: int) -> int:
    """Copy the run's rows under new indices. Solving them all would measure nothing more here."""
    total = -(-_STORED // count) * count
    for offset in range(count, total, count):
        with database.write() as connection:
            for table in (
                tables.sentences,
                tables.tokens,
                tables.words,
                tables.heads,
                tables.profiles,
            ):
                columns = ", ".join(
                    f"sentence + {offset}" if c.name == "sentence" else f'"{c.name}"'
                    for c in table.c
                )
                connection.exec_driver_sql(
                    f"INSERT INTO {table.name} SELECT {columns} FROM {table.name} WHERE "
                    f"run_id = 1 AND sentence < {count}"
                )
    with database.write() as connection:
        connection.exec_driver_sql(f"UPDATE attnflow_runs SET total = {total}, done = {total}")
    _analyse(database)
    return total


def _analyse(database: Database) -> None:
    """What PostgreSQL's autovacuum does by itself within a minute."""
    with database.write() as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")
