"""python -m benchmarks.citing XQUAD.jsonl N [right|decoy|own|absent]...

How well each ranking of sentences cites, on N questions with three paragraphs each: for the right
answer, for the model's own answer, and with the answer's words in a second, irrelevant sentence.
`absent` gives the context effect of the right answer, with its paragraph and without.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attnflow
from attnflow.core.text.citations import LEAST_EFFECT
from attnflow.helpers.intervals import Estimate
from benchmarks.common import report
from benchmarks.processes import scratch

_OPTIONS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompt": "{passages}\n\nQuestion: {question}",
    "context_field": "passages",
    "evidence_field": "place",
    "offsets_in": "whole",
    "chat": True,
    "spans": "sentences",
}
_DECOYS = (
    "A sticker on an old suitcase reads {}.",
    "Someone had scribbled {} on the back of a receipt.",
    "The password of the guest network was {}.",
)
_QUICK = "mean-attention,relevance,relevance-flow"  # The ablations take most of the time.
_TESTS: dict[str, tuple[str, bool, dict[str, Any]]] = {
    "right": ("The right answer", False, {"answer_field": "answer"}),
    "decoy": ("With a decoy", True, {"answer_field": "answer", "methods": _QUICK}),
    "own": (
        "The model's own answer",
        False,
        {"generate": 20, "methods": f"{_QUICK},leave-one-out"},
    ),
}


def questions(file: Path, count: int, *, decoy: bool = False) -> Iterator[dict[str, Any]]:
    records = [json.loads(line) for line in file.read_text("utf-8").splitlines()]
    contexts, rng = sorted({record["context"] for record in records}), random.Random(0)
    for n, record in enumerate(rng.sample(records, count)):
        own, (answer, *_), (start, *_) = record["context"], *record["answers"].values()
        passages = rng.sample([each for each in contexts if each != own], 2)
        passages[0] += f" {_DECOYS[n % len(_DECOYS)].format(answer)}" * decoy
        passages = rng.sample([own, *passages], 3)
        start += sum(len(each) + 1 for each in passages[: passages.index(own)])
        place = [start, start + len(answer)]
        yield {
            "passages": passages,
            "question": record["question"],
            "answer": answer,
            "place": place,
        }


def main(file: Path, count: int, tests: list[str]) -> None:
    for test in tests or [*_TESTS, "absent"]:
        if test == "absent":
            _report_absent(file, count)
            continue
        title, decoy, options = _TESTS[test]
        found = attnflow.evaluate([*questions(file, count, decoy=decoy)], **_OPTIONS | options)
        rows = [(row["method"], row) for row in found.to_list()]
        rows += [(f"{row['method']} less relevance", row) for row in found.to_list("relevance")]
        cells = [[name, *(str(Estimate.in_row(row, m)) for m in found.names)] for name, row in rows]
        report(f"{title}: {len(found.sentences)} questions", ["ranking", *found.names], cells)


def _report_absent(file: Path, count: int) -> None:
    """The context effect needs no backward pass, so these runs take plain attention."""
    shared = {name: _OPTIONS[name] for name in ("model", "prompt", "context_field", "chat")}
    options = shared | {"answer_field": "answer", "nodes": "spans", "heads": "mean"}
    rows, asked = [], [*questions(file, count)]
    for title, corpus in (("with its paragraph", asked), ("without", [*map(_absent, asked)])):
        with scratch() as folder:
            spans = attnflow.run(corpus, folder / "a.db", **options).to_pandas("answer_spans")
        effects = spans.query("answer_span == 0").context_effect
        rows.append([title, int((effects > LEAST_EFFECT).sum()), effects.median()])
    columns = ["answer", f"context effect over {LEAST_EFFECT}", "median context effect"]
    report(f"The right answer: {count} questions", columns, rows)


def _absent(question: dict[str, Any]) -> dict[str, Any]:
    passages, start = [], 0
    for passage in question["passages"]:
        if not start <= question["place"][0] < start + len(passage):
            passages.append(passage)
        start += len(passage) + 1
    return question | {"passages": passages}


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
