"""Queries and the report with 100,000 sentences stored."""

from copy import copy
from functools import partial
from itertools import count, cycle
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import delete, insert, select, update

import attnflow
from attnflow.db import memory
from attnflow.db.database import Database
from attnflow.db.runs import all_runs
from attnflow.db.schema import tables
from attnflow.db.stores import read_measures
from attnflow.db.summaries import update_summaries
from attnflow.db.tally import Tally
from benchmarks.common import race, report
from benchmarks.processes import DATABASES, analyse, attnflow_command, empty_database, scratch
from support.results import select as fetch

STORED = 100_000
_SOLVED = 500
_ONE = "WHERE run = 'big' AND sentence = 54321"
_SCAN = "SELECT avg(flow_share), count(token) FROM token_flows"
_TOP = """SELECT word, head, flow_share, flow_share_sd FROM word_summary
    WHERE run = 'big' AND n >= 100 ORDER BY flow_share DESC LIMIT 20"""
_QUERIES = {
    "one sentence's token_flows": f"SELECT * FROM token_flows {_ONE}",
    "one sentence's word_flows": f"SELECT * FROM word_flows {_ONE}",
    "a summary of each head": (
        "SELECT head, avg(max_flow / n_tokens) FROM head_flows WHERE run = 'big' GROUP BY 1"
    ),
    "head_summary": "SELECT * FROM head_summary WHERE run = 'big'",
    "word_summary's top 20": _TOP,
}
_FORMS, _SUMMED = 100_000, 1_000_000


def main(lines: list[str]) -> None:
    lines = lines[:: max(len(lines) // _SOLVED, 1)][:_SOLVED]
    columns = [_measure(kind, lines) for kind in DATABASES]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report(f"{len(lines)} sentences, copied up to {STORED:,}", ["", *DATABASES], rows)


def _measure(kind: str, lines: list[str]) -> dict[str, float]:
    with empty_database(kind) as db, Database(db) as database, scratch() as folder:
        attnflow.run(lines, db, name="big", progress=False)
        analyse(database)
        scan = race({"": partial(fetch, db, _SCAN)})[""]
        exports = _exports(db, folder)
        word_sums = _word_sums(database)
        multiply(database, 1, len(lines))
        (spec,) = database.transact(all_runs, write=False)
        summing = race({"": partial(update_summaries, database, spec)}, rounds=1)[""]
        seconds = race({name: partial(fetch, db, text) for name, text in _QUERIES.items()})
        page = folder / "report.html"
        reported = attnflow_command("report", "big", "--db", db, "-o", page)
        _widen_vocabulary(database)
        _add_summed(database)
        word = "SELECT * FROM word_summary WHERE run = 'big' AND word = 'the'"
        many = {
            f"at {_SUMMED:,} sentences: head_summary": _QUERIES["head_summary"],
            f"there, one word among {_FORMS:,} forms": word,
            "there, the top 20 of the frequent ones": _TOP,
            "there, the top 20 of all": _TOP.replace("AND n >= 100", ""),
        }
        seconds |= race({name: partial(fetch, db, text) for name, text in many.items()})
        return {
            "summing, ms for each sentence": 1000 * summing / STORED,
            **{f"export {way}, ms a sentence": 1000 * s / len(lines) for way, s in exports.items()},
            "export: the view's time / that in memory": exports["by the view"]
            / exports["in memory"],
            "word_summary of 100 sentences: DuckDB's time / NumPy's": word_sums,
            **{f"{name}, ms": 1000 * value for name, value in seconds.items()},
            "a full scan of token_flows, ms for each sentence": 1000 * scan / len(lines),
            "the report, s": reported.seconds,
            "the report, MB": page.stat().st_size / 1e6,
            "the report, peak MiB": reported.peak_mib,
        }


def _exports(db: str, folder: Path) -> dict[str, float]:
    """token_flows: to partitioned Parquet, and to one file through the view."""
    run, numbers = attnflow.load("big", db), count()

    def by_the_view() -> None:
        with patch.object(memory, "names_in", lambda view: set()):
            run.export(folder / "a.parquet", "token_flows")

    ways = {"in memory": lambda: run.export(folder / f"{next(numbers)}", "token_flows")}
    return race(ways | {"by the view": by_the_view}, rounds=2)


def _word_sums(database: Database) -> float:
    """As a solver sums its task, against the same from the view `word_flows` in memory."""
    (run,), some = database.transact(all_runs, write=False), range(100)
    with database.read() as connection:
        measures = read_measures(database, connection, run, some)
        store = memory.read_into_memory(database, connection, run, some, "word_flows")
    sums = "word, head, count(*), avg(flow_share), stddev(flow_share)"
    in_sql = partial(store.select, "word_flows", sums, "WHERE level = 0 GROUP BY word, head")
    seconds = race({"DuckDB": in_sql, "NumPy": lambda: Tally().add_measures(copy(measures))})
    return seconds["DuckDB"] / seconds["NumPy"]


def _widen_vocabulary(database: Database) -> None:
    """A summary's time depends on the word forms, not on the sentences. The added are rare."""
    sums = tables.sums
    with database.write() as connection:
        forms = select(sums).where(sums.c.kind == "word")
        rows = [row._asdict() for row in connection.execute(forms)]
        more = zip(range(_FORMS - len(rows)), cycle(rows))
        rare = [row | {"name": f"form {n}", "n": 1 + n % 99} for n, row in more]
        database.insert(connection, sums, rare)
    analyse(database)


def _add_summed(database: Database) -> None:
    """A summary reads no flow of a sentence that is summed, so those are not copied."""
    table = tables.sentences
    with database.write() as connection:
        for offset in range(STORED, _SUMMED, STORED):
            moved = (c + offset if c.name == "sentence" else c for c in table.c)
            rows = select(*moved).where(table.c.sentence < STORED)
            connection.execute(insert(table).from_select(table.c.keys(), rows))
        connection.execute(update(tables.runs).values(total=_SUMMED, done=_SUMMED, summed=_SUMMED))
    analyse(database)


def multiply(database: Database, run_id: int, count: int, *, summed: bool = False) -> None:
    """Copy a run's rows under new indices. Solving them all would measure nothing more here.

    If they are to be `summed` already, its sums are multiplied too.
    """
    times, runs, sums = -(-STORED // count), tables.runs, tables.sums
    with database.write() as connection:
        stored = [
            row._asdict() for row in connection.execute(select(sums).filter_by(run_id=run_id))
        ]
        connection.execute(delete(sums).filter_by(run_id=run_id))
        for row in stored:
            row["n"], row["sums"][1:] = row["n"] * times, row["sums"][1:] * times
        database.insert(connection, sums, stored * summed)
        if not summed:
            connection.execute(
                update(tables.sentences).filter_by(run_id=run_id).values(summed=None)
            )
    for offset in range(count, count * times, count):
        with database.write() as connection:
            for table in (tables.sentences, tables.tokens, tables.words, tables.heads):
                moved = (c + offset if c.name == "sentence" else c for c in table.c)
                rows = select(*moved).where(table.c.run_id == run_id, table.c.sentence < count)
                connection.execute(insert(table).from_select(table.c.keys(), rows))
    with database.write() as connection:
        counts = dict.fromkeys(["total", "done"], count * times) | {
            "summed": count * times * summed
        }
        connection.execute(update(runs).filter_by(id=run_id).values(counts))
    analyse(database)
