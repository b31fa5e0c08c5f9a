"""A run's signed scores, for its report. With several heads, they are the heads' mean."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from attnflow.db.schema.dialects import literal

Rows = list[SimpleNamespace]

_LABELS, _WORDS = 4, 10


class Explanations(NamedTuple):
    examples: Rows  # Rows of `sentences`, each with the `words` that have a score.
    labels: Rows  # The commonest, each with the `words` that speak most for it.


def read_explanations(
    select: Callable[[str], Rows], method: str, sample: str, examples: str, least: int
) -> Explanations:
    """`sample` and `examples` are conditions that choose sentences."""

    def scores(among: str) -> str:
        return f"""(SELECT sentence, word_index, word, avg(score) AS score FROM word_scores
            WHERE {among} AND method = {literal(method)} GROUP BY 1, 2, 3) scores"""

    shown = select(f"SELECT * FROM sentences WHERE {examples} ORDER BY sentence")
    words = select(f"""
        SELECT sentence, char_start, char_end, score FROM {scores(examples)}
        JOIN (SELECT * FROM words WHERE {examples}) words USING (sentence, word_index)
        ORDER BY sentence, word_index""")
    for row in shown:
        row.words = [
            (w.char_start, w.char_end, w.score) for w in words if w.sentence == row.sentence
        ]
    labels = select(f"""
        SELECT explained, count(*) AS sentences FROM sentences WHERE {sample}
        AND explained IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_LABELS}""")
    means = select(f"""
        SELECT explained, word, count(*) AS occurrences, avg(score) AS score FROM {scores(sample)}
        JOIN (SELECT sentence, explained FROM sentences WHERE {sample}) labels USING (sentence)
        GROUP BY 1, 2 HAVING count(*) >= {least} AND avg(score) > 0 ORDER BY 4 DESC, 2""")
    for label in labels:
        label.words = [row for row in means if row.explained == label.explained][:_WORDS]
    return Explanations(shown, [label for label in labels if label.words])
