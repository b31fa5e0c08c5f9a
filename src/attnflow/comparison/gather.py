"""Reading both sides of a comparison into running sums, a few hundred sentences at a time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from math import isnan, nan
from typing import Any

import numpy as np

from attnflow.comparison.differences import Differences
from attnflow.comparison.sides import Side, Sides, different_corpora
from attnflow.comparison.tokens import same_tokens
from attnflow.comparison.words import aligned, correlation, distance, unshuffled
from attnflow.core.grouping import mean_by_group, number_keys
from attnflow.db.measures import split_by_memory
from attnflow.db.read.measured import OF_PREDICTIONS, Measured, Words, measure
from attnflow.db.read.texts import read_tokens

_MOST_CHANGED = 50
_AT_ONCE = 2000


class RunningComparison:
    """Call `read` to fill in `differences`, `agreement`, `counts` and `changed`."""

    def __init__(self, sides: Sides) -> None:
        self.sides, runs = sides, (sides.a.run, sides.b.run)
        mine, theirs = (run.network for run in runs)
        self.of_words = [name for name in mine.word_measures if name in theirs.word_measures]
        if runs[0].settings.of_patches:  # Its only word is the image.
            self.of_words = []
        # A sentence's change is that of its words' signed score, or else of their flow.
        signed = mine.signed_word_score if mine.signed_word_score in self.of_words else None
        self.changed_by = signed or next(reversed(self.of_words), "flow_per_token")
        self.same_depth = runs[0].n_layers == runs[1].n_layers
        self.same_shape = self.same_depth and runs[0].n_heads == runs[1].n_heads
        self.heads = [h for h in runs[0].heads if h in runs[1].heads and h >= 0 and self.same_shape]
        self.differences: dict[tuple[str, str], Differences] = defaultdict(
            lambda: Differences(sides.paired)
        )
        self.agreement: dict[str, list[float]] = defaultdict(list)
        self.counts: Counter[str] = Counter()
        self.explained: set[str] = set()  # Enough of the labels to tell if they differ.
        self.changed: list[dict[str, Any]] = []

    def read(self, tell: Callable[[int], None]) -> None:
        """`tell` is called with the number of pairs or sentences read so far."""
        a, b, done = self.sides.a, self.sides.b, 0
        for group in [(a, b)] if self.sides.paired else [(a, None), (None, b)]:
            for rows in _parts([side for side in group if side]):
                found = [side and self._measure(side, rows) for side in group]
                self._add_series(*found)
                if self.sides.paired:
                    self._add_pairs(*filter(None, found))
                    if not self.sides.by:
                        self._compare_tokens(*filter(None, found))
                else:
                    self._add_unpaired_words(*found)
                tell(done := done + len(rows))

    def _measure(self, side: Side, rows: list[int]) -> Measured:
        found = measure(
            side.database, side.run, [side.sentences[n][0] for n in rows], self.of_words
        )
        series = dict(found.series)
        by_head = series["head", "flow_per_token"]
        series["head", "flow_per_token"] = by_head[:, [*map(side.run.heads.index, self.heads)]]
        overall = {("overall", "flow_per_token"): by_head.mean(1, keepdims=True)}
        for name, column in OF_PREDICTIONS.items():
            overall["overall", name] = np.array([[getattr(r, column)] for r in found.about], float)
        self.counts["no flow"] += int((by_head == 0).all(1).sum())
        cut = sum(row.truncated for row in found.about)
        self.counts[f"truncated in {'A' if side is self.sides.a else 'B'}"] += cut
        if len(self.explained) < 2:
            self.explained |= {row.explained for row in found.about if row.answer is None} - {None}
        return found._replace(series=overall | series)

    def _add_series(self, a: Measured | None, b: Measured | None) -> None:
        present = [side.series for side in (a, b) if side]
        alike = {"layer": self.same_depth, "real_head": self.same_shape}
        for key, values in present[0].items():
            if key in present[-1] and alike.get(key[0], True):
                keys = self.heads if key[0] == "head" else range(values.shape[1])
                self.differences[key].add(
                    keys, *(side.series[key] if side else nan for side in (a, b))
                )

    def _add_pairs(self, a: Measured, b: Measured) -> None:
        keys, values = [], []
        flows = (side.series["overall", "flow_per_token"][:, 0].tolist() for side in (a, b))
        for n, (mine, theirs, *flow) in enumerate(zip(a.about, b.about, *flows, strict=True)):
            words = [unshuffled(side.words[n]) for side in (a, b)]
            self._check(mine, theirs, a.words[n], b.words[n], words)
            names, both = aligned(*words)
            keys += [(n, name) for name in names]
            values.append(both)
            change, word = abs(flow[1] - flow[0]), None
            if self.of_words:
                left, right = both[:, (row := self.of_words.index(self.changed_by))]
                change = distance(left, right)
                word = None if isnan(change) else names[np.nanargmax(abs(right - left))]
                self.agreement["words"].append(correlation(left, right))
                if a.words[n].originals != b.words[n].originals and not self.sides.by:
                    places = (side.words[n].values[row] for side in (a, b))
                    self.agreement["positions"].append(correlation(*places))
            if mine.prediction is not None and theirs.prediction is not None:
                self.agreement["predictions"].append(mine.prediction == theirs.prediction)
                self.counts["explained"] += mine.explained != theirs.explained
            if not isnan(change):
                about = {
                    f"{name}_{side}": getattr(each, name)
                    for name in ("sentence", "text", "prediction")
                    for side, each in (("a", mine), ("b", theirs))
                }
                self.changed.append({"change": change, "word": word} | about)
        self.changed = heapq.nlargest(_MOST_CHANGED, self.changed, key=lambda row: row["change"])
        joined = np.concatenate(values, axis=-1)
        self._add_words(keys, np.where(np.isnan(joined).any(0), nan, joined))

    def _compare_tokens(self, a: Measured, b: Measured) -> None:
        indices = [row.sentence for row in a.about]
        mine, theirs = (
            side.database.transact(read_tokens, side.run.id, indices, write=False)
            for side in (self.sides.a, self.sides.b)
        )
        self.counts["other tokens"] += sum(
            not same_tokens(left.text, mine[n], right.text, theirs[n])
            for n, left, right in zip(indices, a.about, b.about, strict=True)
        )

    def _add_unpaired_words(self, a: Measured | None, b: Measured | None) -> None:
        (words,) = (side.words for side in (a, b) if side)
        values = np.concatenate([each.values for each in words], axis=-1)
        keys = [(n, form) for n, each in enumerate(words) for form in each.forms]
        self._add_words(keys, np.array([values if side else values * nan for side in (a, b)]))

    def _add_words(self, keys: list[tuple[int, str]], values: Any) -> None:
        """A word counts once in a sentence, since its occurrences there are not independent."""
        distinct: dict[tuple[int, str], int] = {}
        a, b = mean_by_group(values, number_keys(keys, distinct), len(distinct))
        for row, name in enumerate(self.of_words):
            self.differences["word", name].add([form for _, form in distinct], a[row], b[row])

    def _check(self, mine: Any, theirs: Any, a: Words, b: Words, restored: list[Words]) -> None:
        """Refuse a pair of different texts, unless undoing the shuffle makes them the same."""
        if self.sides.by or mine.text == theirs.text:
            return
        if (a.originals or b.originals) and restored[0].forms == restored[1].forms:
            return
        raise different_corpora(self.sides.a, self.sides.b, mine.sentence, mine.text, theirs.text)


def _parts(sides: list[Side]) -> Iterator[list[int]]:
    """Positions in the sides' lists of sentences, in parts whose results fit well in memory."""
    larger = max((side.run for side in sides), key=lambda run: len(run.heads) * run.n_layers)
    lengths = np.max([[length for _, length in side.sentences] for side in sides], axis=0)
    for start in range(0, len(lengths), _AT_ONCE):
        yield from split_by_memory(larger, [*enumerate(lengths[start : start + _AT_ONCE], start)])
