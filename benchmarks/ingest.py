"""Reading, tokenizing and storing a corpus, and one ten times as long."""

import itertools
import json
import sys
import time
from pathlib import Path

from attnflow.api.launch import prepare
from attnflow.api.run import Run
from attnflow.producer.batching import CLUSTER_BATCH_TOKENS
from benchmarks.common import report, with_ratio
from benchmarks.processes import python, scratch

_SIZES = (100_000, 1_000_000)


def main(lines: list[str]) -> None:
    rows = []
    for size in _SIZES:
        with scratch() as folder:
            with (path := folder / "corpus.jsonl").open("w") as file:
                for number, text in zip(range(size), itertools.cycle(lines)):
                    print(json.dumps({"id": number, "text": text, "label": number % 2}), file=file)
            finished = python("benchmarks.ingest", path, size)
        rows.append([f"{size:,}", float(finished.output), finished.peak_mib])
    columns = ["sentences", "seconds, start-up aside", "peak MiB"]
    report("Ingesting JSON Lines into SQLite", columns, with_ratio(rows))


def _ingest(path: Path, size: int) -> float:
    with prepare(["Load the tokenizer."], None, {}, CLUSTER_BATCH_TOKENS, writing=False):
        began = time.perf_counter()
    with prepare(path, path.with_suffix(".db"), {}, CLUSTER_BATCH_TOKENS) as plan:
        plan.store(spec := plan.open_run())
        assert Run(plan.database, spec).status().pending == size
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_ingest(Path(sys.argv[1]), int(sys.argv[2])))
