"""The same 100,000 sentences in SQLite and in files: their size, and the time of long queries."""

import time
from functools import partial
from pathlib import Path

import numpy as np

import attnflow
from benchmarks.common import race, report, size_of
from benchmarks.forward import attention_of
from benchmarks.processes import scratch
from benchmarks.replay import replay, write_labelled

_SENTENCES = 100_000
_STORES = {
    "SQLite": {},
    "files": {"files": True},
    "files, --store inputs": {"files": True, "store": "inputs"},
}
_QUERIES = {
    "the README's query": """SELECT token, avg(flow_share) AS share FROM token_flows
        WHERE level = 0 GROUP BY token ORDER BY share DESC LIMIT 10""",
    "a mean by head and level": """SELECT head, level, avg(flow_share) FROM token_flows
        GROUP BY head, level ORDER BY head, level""",
    "word_flows joined to sentences": """SELECT s.meta ->> 'label', head, avg(flow_share)
        FROM word_flows JOIN sentences s USING (run, sentence) WHERE level = 0
        GROUP BY 1, 2 ORDER BY 1, 2""",
}


def main(lines: list[str]) -> None:
    recorded = attention_of(lines)
    with scratch() as folder:
        corpus, dbs = write_labelled(folder / "corpus.jsonl", lines, _SENTENCES), {}
        for number, (store, options) in enumerate(_STORES.items()):
            (home := folder / str(number)).mkdir()
            dbs[store], files = home / "flows.db", home / "flows" if options.get("files") else None
            replay(corpus, dbs[store], *recorded, **options | {"files": files})
        sizes = [[store, size_of(db.parent) / _SENTENCES / 1000] for store, db in dbs.items()]
        report("Disk, with the database", ["", "KB a sentence"], sizes)
        rows = [
            [name, *_time(query, dbs["SQLite"], dbs["files"])] for name, query in _QUERIES.items()
        ]
    report(f"Queries on {_SENTENCES:,} sentences", ["", "SQLite, s", "files, s", "ratio"], rows)


def _time(query: str, in_sqlite: Path, in_files: Path) -> tuple[float, float, float]:
    """SQLite takes minutes, so it has one try. Both must give the same means."""
    began = time.perf_counter()
    expected = attnflow.sql(query, in_sqlite)
    slow = time.perf_counter() - began
    quick = race({"": partial(attnflow.sql, query, in_files)})[""]
    np.testing.assert_allclose(
        attnflow.sql(query, in_files).columns[-1], expected.columns[-1], 1e-6
    )
    return slow, quick, slow / quick
