"""python -m benchmarks.alignment FILE [PAIRS]

How well t5-small's scores link German words to English ones. Each line of the file is JSON with
`en`, `de`, and the links `sure` and `possible`: [German, English] indices of words between spaces.

With `PAIRS`, it times that many evenly spread pairs instead, with and without their steps' flows.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import attnflow
from benchmarks.common import race, report

_TASK = "translate English to German: "


def main(pairs: list[dict[str, Any]]) -> None:
    sure, possible = (
        {(n, *link) for n, pair in enumerate(pairs) for link in pair[kind]}
        for kind in ("sure", "possible")
    )
    rows = []
    for preset in ("explain", "abnar"):
        with tempfile.TemporaryDirectory() as folder:
            run = _run(pairs, folder, preset=preset)
            for method, links in _links(run, pairs).items():
                hits = len(links & sure) + len(links & (sure | possible))
                rows.append([method, 1 - hits / (len(links) + len(sure))])
    report(f"{len(pairs)} pairs", ["score", "alignment error (Och and Ney)"], rows)


def time_flows(pairs: list[dict[str, Any]]) -> None:
    """`relevance-flow` takes two closest flows for each step, and `relevance` takes none."""

    def explain(**options: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            assert not _run(pairs, folder, preset="explain", **options).status().failed

    ways = {"explain": explain, "relevance alone": partial(explain, scores="relevance")}
    seconds = race(ways, rounds=2)
    rows = [[name, each, each / seconds["relevance alone"]] for name, each in seconds.items()]
    report(f"Explaining {len(pairs)} translations", ["scores", "seconds", "ratio"], rows)


def _run(pairs: list[dict[str, Any]], folder: str, **options: Any) -> attnflow.Run:
    corpus = [{"text": _TASK + pair["en"], "de": pair["de"]} for pair in pairs]
    path = Path(folder, "a.db")
    return attnflow.run(corpus, path, model="t5-small", answer_field="de", **options)


def _links(run: attnflow.Run, pairs: list[dict[str, Any]]) -> dict[str, set[tuple[int, ...]]]:
    """Each German word with the English one that scores highest."""
    scores = run.to_pandas("answer_word_scores").query(f"char_start >= {len(_TASK)}")
    written = run.to_pandas("answer_tokens").groupby(["sentence", "word_index"]).char_end.max()
    ends = written.to_dict()
    scores["de"], scores["en"] = zip(
        *(
            (
                pairs[row.sentence]["de"].count(" ", 0, ends[row.sentence, row.answer_word_index]),
                pairs[row.sentence]["en"].count(" ", 0, row.char_start - len(_TASK)),
            )
            for row in scores.itertuples()
        ),
        strict=True,
    )
    sums = scores.groupby(["method", "sentence", "de", "en"]).score.sum()
    best = sums.groupby(level=[0, 1, 2]).idxmax()
    return {method: {link[1:] for link in best[method]} for method in run.settings["scores"]}


if __name__ == "__main__":
    given = [*map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())]
    if len(sys.argv) > 2:
        stride = max(len(given) // int(sys.argv[2]), 1)
        time_flows(given[stride // 2 :: stride])
    else:
        main(given)
