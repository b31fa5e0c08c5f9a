"""The aggregates behind a run's report.

Heads are summarised over the whole run. Whatever unnests arrays is taken on a sample of bounded
size, so the work and the memory do not grow with the run.
"""

import random
import unicodedata
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from attnflow.db.database import Database
from attnflow.db.read.explanations import Explanations, Rows, read_explanations
from attnflow.db.read.query import literal, query
from attnflow.db.runs import RunSpec

_SAMPLE_SENTENCES, _SAMPLE_NODES = 2500, 3_000_000
_EXAMPLE_SENTENCES, _EXAMPLE_NODES = 40, 300_000
_LISTED = 15


@dataclass
class ReportData:
    has_tokens: bool
    failed: Rows
    truncated: Rows
    sample_size: int = 0
    by_head: Rows = field(default_factory=list)
    by_length: Rows = field(default_factory=list)
    by_layer: Rows = field(default_factory=list)
    by_real_head: Rows = field(default_factory=list)
    least_occurrences: int = 0
    gainers: Rows = field(default_factory=list)
    losers: Rows = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    explanations: Explanations | None = None


def gather(database: Database, run: RunSpec, total: int, done: int) -> ReportData:
    return _Gatherer(database, run).gather(total, done)


class _Gatherer:
    def __init__(self, database: Database, run: RunSpec) -> None:
        self._database, self._run = database, run
        self._mine = f"run = {literal(run.name)}"

    def gather(self, total: int, done: int) -> ReportData:
        failed, truncated = self._listed("state = 'failed'"), self._listed("truncated")
        found = ReportData(self._run.settings.store != "heads", failed, truncated)
        if not done:
            return found
        drawn = self._draw(total, done)
        sample = self._within(drawn, _SAMPLE_SENTENCES, _SAMPLE_NODES) or drawn[:1]
        found.sample_size = len(sample)
        found.by_head = self._flow_per_token("head")
        found.by_length = self._flow_per_token("n_tokens")
        found.by_layer = self._layers(sample)
        if self._run.settings.joint:
            found.by_real_head = self._real_heads(sample)
        if method := self._run.settings.signed_score:
            among, few = self._among(sample), self._among(sample[:_EXAMPLE_SENTENCES])
            least = min(1 + len(sample) // 200, 10)
            found.explanations = read_explanations(self._select, method, among, few, least)
        if found.has_tokens:
            self._add_punctuation(found.by_layer, sample)
            found.least_occurrences = min(1 + len(sample) // 100, 10)
            words = self._words(sample, found.least_occurrences)
            found.gainers = [word for word in words[:_LISTED] if word.ratio > 1]
            found.losers = [word for word in words[::-1][:_LISTED] if word.ratio < 1]
            examples = self._within(drawn, _EXAMPLE_SENTENCES, _EXAMPLE_NODES)
            found.examples = [
                self._example(row) for row in sorted(examples, key=lambda row: row.sentence)
            ]
        return found

    def _select(self, statement: str) -> Rows:
        with query(self._database, statement) as rows:
            return [
                SimpleNamespace(**dict(zip(rows.columns, row, strict=True))) for row in rows.each()
            ]

    def _among(self, sample: Rows) -> str:
        return f"{self._mine} AND sentence IN ({', '.join(str(row.sentence) for row in sample)})"

    def _listed(self, condition: str) -> Rows:
        return self._select(
            "SELECT sentence, source, line, substr(text, 1, 400) AS text, error FROM sentences "
            f"WHERE {self._mine} AND {condition} ORDER BY sentence LIMIT {_LISTED}"
        )

    def _draw(self, total: int, done: int) -> Rows:
        """Finished sentences in a seeded random order; more than enough, if there are."""
        columns = (
            "SELECT sentence, n_tokens, substr(text, 1, 80) AS text FROM sentences WHERE "
            "state = 'done'"
        )
        wanted, rng = 2 * _SAMPLE_SENTENCES, random.Random(0)
        if done <= 4 * wanted:
            rows = self._select(f"{columns} AND {self._mine} ORDER BY sentence")
        else:
            indices = rng.sample(range(total), min(wanted * total // done, 200_000))
            rows = self._select(
                f"{columns} AND {self._mine} AND sentence IN ({', '.join(map(str, indices))}) "
                "ORDER BY sentence"
            )
        rng.shuffle(rows)
        return rows

    def _within(self, drawn: Rows, sentences: int, nodes: int) -> Rows:
        for count, row in enumerate(drawn[:sentences]):
            nodes -= row.n_tokens * (self._run.n_layers + 1) * len(self._run.heads)
            if nodes < 0:
                return drawn[:count]
        return drawn[:sentences]

    def _flow_per_token(self, key: str) -> Rows:
        return self._select(
            f"SELECT {key} AS key, avg(max_flow / n_tokens) AS flow_per_token FROM head_flows "
            f"WHERE {self._mine} GROUP BY 1 ORDER BY 1"
        )

    def _layers(self, sample: Rows) -> Rows:
        return self._select(f"""
            SELECT layer, avg(cut_share) AS cut_share, avg(flow_entropy) AS flow_entropy,
                avg(attention_entropy) AS attention_entropy,
                avg(attention_entropy - flow_entropy) AS entropy_fall,
                CAST(avg(CAST(flow_entropy < attention_entropy AS INTEGER)) AS REAL)
                    AS concentrated,
                avg(flow_special_share) AS flow_special,
                avg(attention_special_share) AS attention_special
            FROM layer_flows WHERE {self._among(sample)} GROUP BY 1 ORDER BY 1""")

    def _real_heads(self, sample: Rows) -> Rows:
        among = self._among(sample)
        return self._select(f"""
            SELECT layer, head, avg(flow / NULLIF(max_flow, 0)) AS flow_share,
                avg(cut_share) AS cut_share
            FROM (SELECT sentence, max_flow FROM head_flows WHERE {among}) whole
            JOIN (SELECT * FROM layer_head_flows WHERE {among}) parts USING (sentence)
            GROUP BY 1, 2 ORDER BY 1, 2""")

    def _add_punctuation(self, layers: Rows, sample: Rows) -> None:
        tokens = self._select(f"SELECT DISTINCT token FROM tokens WHERE {self._among(sample)}")
        marks = (
            ", ".join(literal(row.token) for row in tokens if _is_punctuation(row.token)) or "NULL"
        )
        levels = self._select(f"""
            SELECT level, sum(flow_share) AS flow, sum(attention_share) AS attention
            FROM token_flows WHERE {self._among(sample)} AND token IN ({marks}) GROUP BY 1""")
        networks, by_level = len(sample) * len(self._run.heads), {row.level: row for row in levels}
        for row in layers:
            keys = by_level.get(row.layer + (not self._run.settings.keys_first))
            row.flow_punctuation = ((keys and keys.flow) or 0) / networks
            row.attention_punctuation = ((keys and keys.attention) or 0) / networks

    def _words(self, sample: Rows, least: int) -> Rows:
        n_heads, level = len(self._run.heads), 0 if self._run.settings.keys_first else 1
        return self._select(f"""
            SELECT word, count(*) / {n_heads} AS occurrences,
                sum(flow_share) / sum(attention_share) AS ratio
            FROM word_flows WHERE {self._among(sample)} AND level = {level} GROUP BY word
            HAVING count(*) >= {least * n_heads}
                AND sum(attention_share) > 0 AND sum(flow_share) >= 0
            ORDER BY 3 DESC, 1""")

    def _example(self, row: SimpleNamespace) -> dict[str, Any]:
        nodes = self._select(
            "SELECT token, flow_share, attention_share FROM token_flows WHERE "
            f"{self._among([row])} "
            "ORDER BY head, level, position"
        )
        return {
            "sentence": row.sentence,
            "text": row.text,
            "tokens": [node.token for node in nodes[: row.n_tokens]],
            "flow": [node.flow_share and round(node.flow_share, 4) for node in nodes],
            "attention": [
                node.attention_share and round(node.attention_share, 4) for node in nodes
            ],
        }


def _is_punctuation(token: str) -> bool:
    return all(unicodedata.category(character).startswith("P") for character in token)
