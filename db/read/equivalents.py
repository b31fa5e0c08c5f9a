"""The SQL that a page shows beside a figure. Each query gives the figure's numbers from the views.

The figures themselves come from the stored sums or arrays, which is much faster.
"""

from attnflow.db.read.measured import OF_PREDICTIONS
from attnflow.db.schema.dialects import literal

_OVERALL = "\n        UNION ALL ".join(
    f"SELECT run, sentence, '{name}' AS measure, {amount} AS amount FROM {view}"
    for name, amount, view in [
        ("flow_per_token", "max_flow / n_tokens", "head_flows"),
        *((name, column, "sentences") for name, column in OF_PREDICTIONS.items()),
    ]
)
_FALL = "attention_entropy - flow_entropy"
_OF_LAYERS = {
    "entropy_fall": _FALL,
    "concentrated": f"CAST(CAST({_FALL} > 0 AS INTEGER) AS DOUBLE PRECISION)",
    "flow_special": "flow_special_share",
    "attention_special": "attention_special_share",
}
# For each part of a page: the columns that it is grouped by, and the rows and the value of each
# measure that is not simply a column of the part's usual view.
_PARTS = {
    "overall": ("measure", {"": (f"({_OVERALL}) m", "amount")}),
    "heads": ("head", {"flow_per_token": ("head_flows", "max_flow / n_tokens")}),
    "lengths": ("n_tokens", {"flow_per_token": ("head_flows", "max_flow / n_tokens")}),
    "layers": ("layer", {}),
    "real_heads": (
        "layer, head",
        {
            "flow_share": (
                "layer_head_flows JOIN (SELECT run, sentence, max_flow FROM head_flows) h "
                "USING (run, sentence)",
                "flow / NULLIF(max_flow, 0)",
            )
        },
    ),
    "words": (
        "word",
        {"flow_share": ("(SELECT * FROM word_flows WHERE level = 0) w", "flow_share")},
    ),
}


def means_sql(run: str, part: str, measure: str) -> str:
    """A measure's mean over a run's sentences, for each head, length or layer."""
    keys = _PARTS[part][0]
    return f"""SELECT {keys}, count(value) AS n, avg(value) AS {measure}, stddev(value) AS sd
FROM ({_by_sentence(part, measure, [run])}
) v GROUP BY {keys} ORDER BY {keys}"""


def words_sql(run: str, head: int, measure: str, least: int, descending: bool, most: int) -> str:
    name = measure.replace("-", "_")
    return f"""SELECT word, n, {name}, {name}_sd FROM word_summary
WHERE run = {literal(run)} AND head = {head} AND n >= {least} AND {name} IS NOT NULL
ORDER BY {name}{" DESC" * descending} LIMIT {most}"""


def ratios_sql(run: str, level: int, least: int, gaining: bool, most: int) -> str:
    ratio = "sum(flow) / NULLIF(sum(attention), 0)"
    return f"""SELECT word, count(*) AS n, {ratio} AS ratio FROM (
    SELECT word, avg(flow_share) AS flow, avg(attention_share) AS attention FROM word_flows
    WHERE run = {literal(run)} AND level = {level} GROUP BY sentence, word_index, word
) w GROUP BY word HAVING count(*) >= {least} AND {ratio} {">" if gaining else "<"} 1
ORDER BY ratio{" DESC" * gaining}, word LIMIT {most}"""


def differences_sql(
    part: str, measure: str, runs: list[str], sides: list[str], pair: str | None, only: str = ""
) -> str:
    """`sides` are two conditions on the view `sentences`. A pair has one value of `pair`.

    `only` continues a WHERE clause, to take a sample.
    """
    keys = _PARTS[part][0]
    tables = [f"v AS ({_by_sentence(part, measure, runs, only)}\n)"]
    for name, side in zip("ab", sides, strict=True):
        tables.append(f"""{name} AS (
    SELECT {keys}, {pair or "NULL"} AS pair, value
    FROM v JOIN sentences USING (run, sentence) WHERE {side} AND value IS NOT NULL
)""")
    start = f"WITH {', '.join(tables)}\nSELECT {keys}, "
    if pair is None:
        both = "(SELECT 'A' AS side, a.* FROM a UNION ALL SELECT 'B', b.* FROM b) sides"
        return f"""{start}side, count(*) AS n, avg(value) AS mean, stddev(value) AS sd
FROM {both} GROUP BY {keys}, side ORDER BY {keys}, side"""
    return f"""{start}count(*) AS n, avg(a.value) AS a, avg(b.value) AS b,
    avg(b.value - a.value) AS difference, stddev(b.value - a.value) AS sd
FROM a JOIN b USING ({keys}, pair) GROUP BY {keys} ORDER BY {keys}"""


def _by_sentence(part: str, measure: str, runs: list[str], only: str = "") -> str:
    keys, special = _PARTS[part]
    usual = {
        "layers": ("layer_flows", _OF_LAYERS.get(measure, measure)),
        "real_heads": ("layer_head_flows", measure),
        "words": (f"(SELECT * FROM word_scores WHERE method = {literal(measure)}) w", "score"),
    }
    rows, value = special.get(measure) or usual[part]
    listed = f"run, sentence, {keys}"
    return f"""
    SELECT {listed}, avg({value}) AS value
    FROM {rows}
    WHERE run IN ({", ".join(map(literal, runs))}){only} GROUP BY {listed}"""
