"""Three runs or more of one corpus, in order, such as the checkpoints of one training."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from attnflow.comparison.findings import Rows, notes_on, provenance_of
from attnflow.comparison.gather import RunningComparison
from attnflow.comparison.sides import Side, two_runs
from attnflow.errors import ComparisonError

PARTS = {
    "overall": "overall",
    "head": "heads",
    "layer": "layers",
    "real_head": "real_heads",
    "word": "words",
}
_LEAST_SENTENCES = 2  # of a word


@dataclass(frozen=True, eq=False, repr=False)
class TrendFindings:
    """A row has its `measure`, `run` and count `n`; the `mean`; and the `change` since the first
    run, sentence by sentence. Both have 95% intervals. All runs are read on the same sentences.
    """

    runs: list[str]
    n: int
    sampled: bool
    notes: list[str]
    provenance: dict[str, list[str]]
    overall: Rows
    heads: Rows
    layers: Rows
    real_heads: Rows
    words: Rows
    """The words in two or more sentences. Those that changed most clearly come first."""

    @classmethod
    def of(
        cls,
        runs: Sequence[Side],
        sample: int | None,
        seed: int,
        tell: Callable[[int, int], None] = lambda done, total: None,
    ) -> Self:
        names = [side.label for side in runs]
        if len({(side.database.uuid, side.run.id) for side in runs}) < len(runs):
            raise ComparisonError(f"A run is named twice in {', '.join(names)}; name each once.")
        pairs = [two_runs(runs[0], side, None, seed) for side in runs[1:]]
        common = sorted(set.intersection(*({n for n, _ in each.a.sentences} for each in pairs)))
        if not common:
            raise ComparisonError("No sentence is finished in all the runs; see `attnflow status`.")
        chosen = {*random.Random(seed).sample(common, min(sample or len(common), len(common)))}
        lines: dict[tuple[str, str, Any], Rows] = defaultdict(list)
        notes, provenance = [], provenance_of(runs)
        for number, pair in enumerate(pairs):
            a, b = (
                s._replace(sentences=[x for x in s.sentences if x[0] in chosen]) for s in pair[:2]
            )
            sides, before = pair._replace(a=a, b=b, of=len(common)), number * len(chosen)
            with a.unless_deleted(), b.unless_deleted():
                found = RunningComparison(sides)
                found.read(lambda done: tell(before + done, len(pairs) * len(chosen)))  # noqa: B023
                said = [*pair.notes, *notes_on(sides, found, len(chosen))]
            sides_named = f"With A as {a.label} and B as {b.label}: "
            notes += [sides_named * (" in A" in x) + x for x in said if "--shuffle-words" not in x]
            if "positions" in found.agreement:
                notes.append(f"{a.label} and {b.label} have their words in different orders.")
            for (part, measure), sums in found.differences.items():
                for key, n, (first, mean, change) in sums.means(
                    _LEAST_SENTENCES if part == "word" else 1
                ):
                    about = _named(part, key, a.run.n_heads) | {"measure": measure, "n": n}
                    if not number:
                        unchanged = {"change": 0.0, "change_interval": None}
                        lines[part, measure, key].append(
                            about | {"run": a.label} | first.named("mean") | unchanged
                        )
                    row = about | {"run": b.label} | mean.named("mean") | change.named("change")
                    lines[part, measure, key].append(row)
        whole = {key: rows for key, rows in lines.items() if len(rows) == len(runs)}
        order = sorted(whole, key=lambda key: (key[1], -movement(whole[key]) * (key[0] == "word")))
        parts = ([row for key in order if key[0] == part for row in whole[key]] for part in PARTS)
        about_all = len(chosen), len(chosen) < len(common), [*dict.fromkeys(notes)]
        return cls(names, *about_all, provenance, *parts)


def movement(line: Rows) -> float:
    """The largest distance from 0 to the interval of a change. Rare words rank last."""
    ends = [row["change_interval"] for row in line if row["change_interval"]]
    clearest = max((max(low, -high) for low, high in ends), default=-1e9)
    return float(clearest - 1e6 * (line[0]["n"] < 5))


def _named(part: str, key: Any, n_heads: int) -> dict[str, Any]:
    if part == "real_head":
        return {"layer": key // n_heads, "head": key % n_heads}
    return {} if part == "overall" else {part: key}
