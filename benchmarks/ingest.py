"""Reading, tokenizing and storing a corpus, and one ten times as long."""

import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import read_corpus, report

_SIZES = (100_000, 1_000_000)


def main(corpus: Path) -> None:
    lines, rows = read_corpus(corpus), []
    for size in _SIZES:
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1) as fresh,
        ):
            with (path := Path(folder, "corpus.jsonl")).open("w") as file:
                for number, text in zip(range(size), itertools.cycle(lines)):
                    print(json.dumps({"id": number, "text": text, "label": number % 2}), file=file)
            rows.append([f"{size:,}", *fresh.apply(_ingest, (path, size))])
    rows.append(
        [
            "ratio",
            *(
                round(large / small, 2)
                for small, large in zip(rows[0][1:], rows[1][1:], strict=True)
            ),
        ]
    )
    report("Ingesting JSON Lines into SQLite", ["sentences", "seconds", "peak MiB"], rows)


def _ingest(path: Path, size: int) -> tuple[float, int]:
    from attnflow.figures.progress import Progress
    from attnflow.launch import prepare
    from attnflow.producer.batching import CLUSTER_BATCH_TOKENS
    from attnflow.stored import Run

    with prepare(["Load the tokenizer."], None, {}, CLUSTER_BATCH_TOKENS, storing=False):
        began = time.perf_counter()
    with prepare(path, path.with_suffix(".db"), {}, CLUSTER_BATCH_TOKENS) as plan:
        plan.store(spec := plan.open_run(), Progress(shown=False), lambda: None)
        seconds = time.perf_counter() - began
        assert Run(plan.database, spec).status().pending == size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(seconds, 1), peak >> (20 if sys.platform == "darwin" else 10)
