"""Running sums, from which a mean and a deviation follow.

They lie in a series. A row is a group, such as a head: its number, how many it has of what is
counted, and then for each measure the count, sum and sum of squares of the values that are known.
"""

from collections.abc import Sequence

from attnflow.core.options.scores import SCORES

# By kind of summary: its measures. These are formats, and so is the order of `SCORES`.
MEASURES: dict[str, Sequence[str]] = {
    "head": ["flow_per_token"],
    "word": ["flow_share", *SCORES],
    # For the report. In these, a sentence's or a word's value is its mean over the heads.
    "length": ["flow_per_token"],
    "layer": [
        *("cut_share", "flow_entropy", "attention_entropy", "entropy_fall", "concentrated"),
        *("flow_special", "attention_special"),
    ],
    "real head": ["flow_share", "cut_share"],
    "key": ["flow_share", "attention_share"],  # Of a word, as a key of layer 0.
}
MOMENTS = ("known", "total", "squares")
LONGEST_WORD = 200  # in characters. PostgreSQL cannot index much longer ones.


def series_columns(kind: str) -> list[str]:
    measures = (name.replace("-", "_") for name in MEASURES[kind])
    return ["head", "n", *(f"{name}_{moment}" for name in measures for moment in MOMENTS)]
