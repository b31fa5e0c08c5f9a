"""Reading, tokenizing and storing a corpus, and one ten times as long."""

import itertools
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

from attnflow.api.launch import prepare
from attnflow.api.run import Run
from attnflow.db.queue.grouping import CLUSTER_BATCH_TOKENS
from benchmarks.common import race, report, with_ratio
from benchmarks.processes import empty_database, python, scratch

_SIZES = (100_000, 1_000_000)
_TIMED = 4096


def main(lines: list[str]) -> None:
    rows = []
    for size in _SIZES:
        with scratch() as folder, empty_database("PostgreSQL") as db:
            with (path := folder / "corpus.jsonl").open("w") as file:
                for number, text in zip(range(size), itertools.cycle(lines)):
                    print(json.dumps({"id": number, "text": text, "label": number % 2}), file=file)
            finished = python("benchmarks.ingest", path, size, db)
        seconds, alone = map(float, finished.output.split())
        rows.append([f"{size:,}", seconds, seconds / alone, finished.peak_mib])
    columns = ["sentences", "seconds, start-up aside", "over the tokenizer's", "peak MiB"]
    report("Ingesting JSON Lines into PostgreSQL", columns, with_ratio(rows))


def _ingest(path: Path, size: int, db: str) -> tuple[float, float]:
    """Its seconds, and those of transformers' tokenizer alone. Both tokenize on one thread."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with path.open() as file:
        texts = [json.loads(line)["text"] for line in itertools.islice(file, _TIMED)]
    with prepare(["Load the tokenizer."], None, {}, CLUSTER_BATCH_TOKENS, writing=False) as plan:
        alone = partial(plan.tokenizer._backend, texts, return_offsets_mapping=True)
        tokenizing = race({"": alone}, rounds=5)[""] * size / len(texts)
    began = time.perf_counter()
    with prepare(path, db, {}, CLUSTER_BATCH_TOKENS) as plan:
        plan.store(spec := plan.open_run(lambda name: "a call"))
        assert Run(plan.database, spec).status().pending == size
    return time.perf_counter() - began, tokenizing


if __name__ == "__main__":
    print(*_ingest(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
