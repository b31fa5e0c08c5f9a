"""python -m benchmarks.citing XQUAD.jsonl N [right|decoy|own|absent]...

How well each ranking of sentences cites, on N questions with three paragraphs each: for the right
answer, for the model's own answer, and with the answer's words in a second, irrelevant sentence.
`absent` counts how often an answer is said to rest on the context, with its paragraph and without.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import attnflow
from attnflow.helpers.intervals import Estimate
from benchmarks.common import report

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
    rows = []
    for title, present in (("with its paragraph", True), ("without", False)):
        found = [_cite(question, present) for question in questions(file, count)]
        shares = [max([0, *(s.share for s in each.sources if not s.is_question)]) for each in found]
        rows.append([title, sum(each.rests_on_context for each in found), median(shares)])
    columns = ["answer", "rests on the context", "median share of the first source"]
    report(f"The right answer: {count} questions", columns, rows)


def _cite(question: dict[str, Any], present: bool) -> attnflow.Citation:
    passages, start = [], 0
    for passage in question["passages"]:
        if present or not start <= question["place"][0] < start + len(passage):
            passages.append(passage)
        start += len(passage) + 1
    text = _OPTIONS["prompt"].format(passages="\n".join(passages), question=question["question"])
    options = {"preset": "cite", "chat": True, "answer": question["answer"]}
    return attnflow.analyze(text, _OPTIONS["model"], **options).citations()[0]


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
