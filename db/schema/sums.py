"""How a run's running sums are stored. Means and standard deviations follow from them.

A stored array is (column, group), where a group is a head or a layer, for example. The columns are
the group's number, its count of sentences or of a word's occurrences, and then for each measure
the count, sum and sum of squares of the values that are not NULL.
"""

from collections.abc import Sequence

# The measures of each kind of summary. Their order is a storage format: only ever append to a list.
MEASURES: dict[str, Sequence[str]] = {
    "head": ["flow_per_token"],
    "word": [
        *("flow_share", "shapley", "leave-one-out", "solo", "pair-flow", "rollout"),
        *("pair-flow-corrected", "rollout-corrected", "gradient-flow", "gradient-rollout"),
        *("net-flow", "net-attention", "relevance", "relevance-flow"),
        *("saliency", "sink", "cut-share"),
    ],
    # In the kinds below, a sentence's or a word's value is its mean over the run's heads.
    "length": ["flow_per_token"],
    "layer": [
        *("cut_share", "flow_entropy", "attention_entropy", "entropy_fall", "concentrated"),
        *("flow_special", "attention_special"),
    ],
    "real head": ["flow_share", "cut_share"],
    "key": ["flow_share", "attention_share"],  # Of a word, as a key of layer 0.
}
OF_WORDS = ("word", "key")  # The kinds that have an array for each word.
MOMENTS = ("known", "total", "squares")
LONGEST_WORD = 200  # in characters. PostgreSQL cannot index much longer ones.


def series_columns(kind: str) -> list[str]:
    measures = (name.replace("-", "_") for name in MEASURES[kind])
    return ["head", "n", *(f"{name}_{moment}" for name in measures for moment in MOMENTS)]
