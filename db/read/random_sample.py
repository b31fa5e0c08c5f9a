"""What a page reads from a random sample of a run's sentences, because no stored sums hold it."""

import random
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import accumulate
from math import inf
from types import SimpleNamespace
from typing import Any

from attnflow.core.text.records import Word
from attnflow.core.text.unread import Ranges, unread_ranges
from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.db.runs import NO_SENTENCE, RunSpec, Scope
from attnflow.db.schema.dialects import literal
from attnflow.helpers.text import count

_SENTENCES, _NODES = 2500, 3_000_000


class Drawn:
    """Finished sentences in a seeded random order. A sample takes the first of them."""

    def __init__(self, database: Database, run: RunSpec, total: int, done: int) -> None:
        self._database, self._run, self._total, self._done = database, run, total, done

    def sample(self) -> "Sample":
        """As large a one as is quick to read, and never an empty one."""
        sample = self.first(_SENTENCES, _NODES)
        return sample if sample.size else self.first(1)

    def first(self, n_sentences: int, n_nodes: float = inf) -> "Sample":
        """Within a limit on their number, and on their stored nodes."""
        run, first = self._run, self._lengths[:n_sentences]
        per_token = max(run.network.n_stored_levels, 1) * len(run.heads)
        fitting = sum(n * per_token <= n_nodes for n in accumulate(length for _, length in first))
        return Sample(self._database, run, [index for index, _ in first[:fitting]])

    def describe(self, sample: "Sample") -> str:
        if sample.size < self._done:
            among = count(self._done, "sentence")
            return f"This comes from a random sample of {sample.size:,} of the {among}."
        return f"This covers all {count(sample.size, 'sentence')}."

    @cached_property
    def _lengths(self) -> list[tuple[int, int]]:
        rng, which = random.Random(0), f"run = {literal(self._run.name)} AND state = 'done'"
        if self._done > 8 * _SENTENCES:
            size = min(2 * _SENTENCES * self._total // self._done, 200_000)
            which += (
                f" AND sentence IN ({', '.join(map(str, rng.sample(range(self._total), size)))})"
            )
        listed = f"SELECT sentence, n_tokens FROM sentences WHERE {which} ORDER BY 1"
        rng.shuffle(rows := fetch(self._database, listed).rows)
        return rows


class Sample:
    """Some finished sentences. With several heads, a word's score is its mean over the heads."""

    def __init__(self, database: Database, run: RunSpec, indices: list[int]) -> None:
        self._database, self._run, self.size = database, run, len(indices)
        self.indices = sorted(indices)
        self._scope = Scope(run, indices or [NO_SENTENCE])
        listed = ", ".join(map(str, indices)) or "NULL"
        self._these = f"run = {literal(run.name)} AND sentence IN ({listed})"
        self._scores = f"""(SELECT sentence, word_index, word, avg(score) AS score FROM word_scores
            WHERE {self._these} AND method = {literal(run.settings.signed_score or "")}
            GROUP BY 1, 2, 3) scores"""

    def sentences(self) -> list[SimpleNamespace]:
        """The rows of the view `sentences`."""
        statement = f"SELECT * FROM sentences WHERE {self._these} ORDER BY sentence"
        columns, rows, _ = fetch(self._database, statement)
        return [SimpleNamespace(**dict(zip(columns, row, strict=True))) for row in rows]

    def scored_words(self) -> dict[int, list[Any]]:
        """By sentence: the first character, the end and the signed score of each word."""
        return self._by_first_column(f"""SELECT sentence, char_start, char_end, score
            FROM {self._scores} JOIN (SELECT * FROM words WHERE {self._these}) words
            USING (sentence, word_index) ORDER BY sentence, word_index""")

    def unread(self) -> dict[int, Ranges]:
        """By sentence: the ranges of characters that truncation cut off."""
        by_sentence = self._by_first_column(f"""
            SELECT sentence, word, char_start, char_end, n_tokens FROM words WHERE {self._these}
            AND sentence IN (SELECT sentence FROM sentences WHERE {self._these} AND truncated)
            ORDER BY sentence, word_index""")
        return {
            sentence: unread_ranges(
                [Word(*row[:3]) for row in rows], {n for n, row in enumerate(rows) if row[3]}
            )
            for sentence, rows in by_sentence.items()
        }

    def words_by_label(self, n_labels: int, least: int) -> dict[str, list[Any]]:
        """For the commonest explained labels: each word, by its mean score from the highest.

        A row is the word, its occurrences (`least` or more), and the sums of its scores and of
        their squares.
        """
        labels = self._rows(f"""SELECT explained FROM sentences WHERE {self._these}
            AND explained IS NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {n_labels}""")
        words = self._by_first_column(f"""SELECT explained, word, count(score), sum(score),
            sum(score * score)
            FROM {self._scores}
            JOIN (SELECT sentence, explained FROM sentences WHERE {self._these}) s USING (sentence)
            GROUP BY 1, 2 HAVING count(score) >= {least} ORDER BY avg(score) DESC, 2""")
        return {label: words[label] for (label,) in labels}

    def nodes(self) -> dict[int, list[Any]]:
        """By sentence: each node's token, share of the flow and share of the attention."""
        return self._by_first_column(f"""SELECT sentence, token, flow_share, attention_share
            FROM token_flows WHERE {self._these} ORDER BY sentence, head, level, position""")

    def punctuation(self) -> list[list[Any]]:
        """Each layer, with the mean shares of flow and attention that punctuation takes as keys."""
        tokens = self._rows(f"SELECT DISTINCT token FROM tokens WHERE {self._these}")
        marks = [literal(token) for (token,) in tokens if _is_punctuation(token)] or ["NULL"]
        sums = self._by_first_column(f"""SELECT level, sum(flow_share), sum(attention_share)
            FROM token_flows WHERE {self._these} AND token IN ({", ".join(marks)}) GROUP BY 1""")
        networks, first = self.size * len(self._run.heads), not self._run.settings.keys_first
        stored = min(self._run.n_layers, self._run.network.n_stored_levels - first)
        return [
            [layer, *((total or 0) / networks for total in sums.get(layer + first, [(0, 0)])[0])]
            for layer in range(stored)
        ]

    def _rows(self, statement: str) -> list[Any]:
        return fetch(self._database, statement, self._scope).rows

    def _by_first_column(self, statement: str) -> dict[Any, list[Any]]:
        found = defaultdict(list)
        for row in self._rows(statement):
            found[row[0]].append(row[1:])
        return found


def _is_punctuation(token: str) -> bool:
    return all(unicodedata.category(character).startswith("P") for character in token)
