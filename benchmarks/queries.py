"""Queries and the report with 100,000 sentences stored."""

from functools import partial

from sqlalchemy import insert, select

import attnflow
from attnflow.db.database import Database
from attnflow.db.schema import tables
from benchmarks.common import race, report
from benchmarks.processes import DATABASES, analyse, attnflow_command, empty_database, scratch
from support.results import select as fetch

_STORED = 100_000
_SOLVED = 500
_ONE = "WHERE run = 'big' AND sentence = 54321"
_SCAN = "SELECT avg(flow_share), count(token) FROM token_flows"
_QUERIES = {
    "one sentence's token_flows": f"SELECT * FROM token_flows {_ONE}",
    "one sentence's word_flows": f"SELECT * FROM word_flows {_ONE}",
    "a summary of each head": (
        "SELECT head, avg(max_flow / n_tokens) FROM head_flows WHERE run = 'big' GROUP BY 1"
    ),
}


def main(lines: list[str]) -> None:
    lines = lines[:: max(len(lines) // _SOLVED, 1)][:_SOLVED]
    columns = [_measure(kind, lines) for kind in DATABASES]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report(f"{len(lines)} sentences, copied up to {_STORED:,}", ["", *DATABASES], rows)


def _measure(kind: str, lines: list[str]) -> dict[str, float]:
    with empty_database(kind) as db, Database(db) as database, scratch() as folder:
        attnflow.run(lines, db, name="big", progress=False)
        analyse(database)
        scan = race({"": partial(fetch, db, _SCAN)})[""]
        _multiply(database, len(lines))
        seconds = race({name: partial(fetch, db, text) for name, text in _QUERIES.items()})
        page = folder / "report.html"
        reported = attnflow_command("report", "big", "--db", db, "-o", page)
        return {
            **{f"{name}, ms": 1000 * value for name, value in seconds.items()},
            "a full scan of token_flows, ms for each sentence": 1000 * scan / len(lines),
            "the report, s": reported.seconds,
            "the report, MB": page.stat().st_size / 1e6,
            "the report, peak MiB": reported.peak_mib,
        }


def _multiply(database: Database, count: int) -> None:
    """Copy the run's rows under new indices. Solving them all would measure nothing more here."""
    total = -(-_STORED // count) * count
    for offset in range(count, total, count):
        with database.write() as connection:
            for table in (tables.sentences, tables.tokens, tables.words, tables.heads):
                moved = (c + offset if c.name == "sentence" else c for c in table.c)
                rows = select(*moved).where(table.c.run_id == 1, table.c.sentence < count)
                connection.execute(insert(table).from_select(table.c.keys(), rows))
    with database.write() as connection:
        connection.exec_driver_sql(f"UPDATE attnflow_runs SET total = {total}, done = {total}")
    analyse(database)
