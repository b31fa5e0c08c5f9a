"""The aggregates behind a run's report.

They come from the run's sums. The sentences that are shown, and the two figures that no sums hold,
come from a sample of bounded size.
"""

import random
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from attnflow.db.database import Database
from attnflow.db.read.explanations import Explanations, Rows, read_explanations
from attnflow.db.read.query import query
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal
from attnflow.db.schema.sums import MEASURES
from attnflow.db.summaries import moments, read_sums
from attnflow.helpers.intervals import Estimate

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
        self._sums = read_sums(database, run, [kind for kind in MEASURES if kind != "word"])

    def gather(self, total: int, done: int) -> ReportData:
        failed, truncated = self._listed("state = 'failed'"), self._listed("truncated")
        found = ReportData(self._run.settings.store != "heads", failed, truncated)
        if not done:
            return found
        drawn = self._draw(total, done)
        sample = self._within(drawn, _SAMPLE_SENTENCES, _SAMPLE_NODES) or drawn[:1]
        found.sample_size = len(sample)
        found.by_head = self._groups("head", "key")
        found.by_length = sorted(self._named("length", "key", int), key=lambda row: row.key)
        found.by_layer = self._groups("layer", "layer")
        found.by_real_head = self._groups("real head", "number")
        for row in found.by_real_head:
            row.layer, row.head = divmod(row.number, self._run.n_heads)
        if method := self._run.settings.signed_score:
            among, few = self._among(sample), self._among(sample[:_EXAMPLE_SENTENCES])
            least = min(1 + len(sample) // 200, 10)
            found.explanations = read_explanations(self._select, method, among, few, least)
        if found.has_tokens:
            self._add_punctuation(found.by_layer, sample)
            found.least_occurrences = min(1 + done // 100, 10) + done // 10_000
            words = self._words(found.least_occurrences)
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

    def _groups(self, kind: str, key: str, name: str = "") -> Rows:
        """Each with its measures' means, and in `reach` the half widths of their intervals."""
        series, rows = self._sums.get((kind, name)), []
        for index, group in enumerate(() if series is None else series[0]):
            assert series is not None
            each = {m: Estimate.of_sums(*s[:, index]) for m, s in moments(kind, series).items()}
            reach = {m: e.interval[1] - e.interval[0] if e.interval else 0 for m, e in each.items()}
            means = {measure: estimate.mean for measure, estimate in each.items()}
            halves = {measure: width / 2 for measure, width in reach.items()}
            rows.append(SimpleNamespace(**means, **{key: int(group)}, reach=halves))
        return rows

    def _named(self, kind: str, key: str, convert: Callable[[str], Any]) -> Rows:
        return [
            SimpleNamespace(**vars(row) | {key: convert(name)})
            for each, name in self._sums
            if each == kind
            for row in self._groups(kind, key, name)
        ]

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

    def _words(self, least: int) -> Rows:
        rows = []
        for (kind, word), series in self._sums.items():
            if kind == "key" and (occurrences := int(series[1, 0])) >= least:
                (known, flow, _), (_, attention, _) = (
                    m[:, 0] for m in moments(kind, series).values()
                )
                if known and attention > 0:
                    ratio = flow / attention
                    rows.append(SimpleNamespace(word=word, occurrences=occurrences, ratio=ratio))
        return sorted(rows, key=lambda row: (-row.ratio, row.word))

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
