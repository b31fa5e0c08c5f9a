"""A million sentences into files, beside a tenth of that, with recorded attention for the model.

It reports the run, the cookbook's slowest query and the explorer's slowest page. It needs 25 GB.
"""

import os
import pickle
import re
import sys
import time
import urllib.request
from pathlib import Path

from benchmarks import ROOT
from benchmarks.common import report, size_of
from benchmarks.forward import attention_of
from benchmarks.processes import attnflow_command, python, scratch
from benchmarks.replay import replay, write_labelled
from support.cluster import ATTNFLOW, Process
from support.servers import free_port

_SIZES = (100_000, 1_000_000)
_SEARCHES = (
    *("start=99900", "text=the", "word=the", "meta=label=1", "bottleneck=2"),
    *("sort=flow_per_token&head=3", "sort=unusual", "text=a&word=the&meta=label=1&sort=unusual"),
)
_PAGES = (
    *("", "run?run=bert", "sentence?run=bert&sentence=54321", "compare?run=bert&by=label"),
    *(f"sentences?run=bert&{each}" for each in _SEARCHES),
)


def main(lines: list[str]) -> None:
    with scratch() as folder:
        (recording := folder / "attention.pickle").write_bytes(pickle.dumps(attention_of(lines)))
        columns = [_measure(lines, recording, size) for size in _SIZES]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report("Replayed into files, with SQLite", ["", *(f"{size:,}" for size in _SIZES)], rows)


def _measure(lines: list[str], recording: Path, size: int) -> dict[str, float]:
    with scratch() as folder:
        corpus = write_labelled(folder / "corpus.jsonl", lines, size)
        (home := folder / "run").mkdir()
        ran = python("benchmarks.million", corpus, recording, db := home / "flows.db")
        found = {"the run, s": float(ran.output), "the run, peak MiB": float(ran.peak_mib)}
        found["disk, GB"] = size_of(home) / 1e9
        for number, query in enumerate(_cookbook(), 1):
            asked = attnflow_command("sql", query, "--db", db)
            found[f"cookbook query {number}, s with start-up"] = asked.seconds
            found[f"cookbook query {number}, peak MiB"] = asked.peak_mib
        return found | _pages(db, folder)


def _cookbook() -> list[str]:
    """All on the one run. Those for other kinds of run find nothing."""
    manual = (ROOT / "docs/views.md").read_text(encoding="utf-8").replace("'reviews'", "'bert'")
    return re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)


def _pages(db: Path, folder: Path) -> dict[str, float]:
    server = Process([*ATTNFLOW, "explore", "--db", db, "--port", free_port()], folder, os.environ)
    try:
        url, seconds = server.printed_address("Explorer"), {}
        for page in (*_PAGES, *_PAGES):  # The first round imports all that the pages need.
            began = time.perf_counter()
            with urllib.request.urlopen(f"{url}/{page}") as answer:
                assert b"<h1>" in answer.read()
            seconds[f"/{page}, s"] = time.perf_counter() - began
        return seconds
    finally:
        server.kill()


def _run(corpus: Path, recording: Path, db: Path) -> float:
    recorded = pickle.loads(recording.read_bytes())
    run, _, seconds = replay(corpus, db, *recorded, name="bert", files=db.with_name("flows"))
    status = run.status()
    assert (status.state, status.done) == ("done", status.total)
    return seconds


if __name__ == "__main__":
    print(_run(*map(Path, sys.argv[1:])))
