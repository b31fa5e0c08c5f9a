"""The views' rows as NumPy columns, read straight from the stored arrays (the "series").

This is far faster than a query on a view, which takes a step for each number.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow
from sqlalchemy import Connection, Table, TextClause, text

from attnflow.core.batches import (
    EDGE_SERIES,
    LAYER_HEAD_SERIES,
    LAYER_SERIES,
    NODE_SERIES,
    SCORE_SERIES,
)
from attnflow.core.grouping import mean_by_group, sum_by_group
from attnflow.db.columns import Flattened
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.db.schema import tables

# Columns of equal length, with NaN for NULL. The column `owner` is the index of a row's sentence in
# `ResultArrays.sentences`. `token_row` and `word_row` are indices into its `tokens` and `words`.
Columns = dict[str, Any]

VIEWS = (
    *("layer_flows", "layer_head_flows", "token_flows", "word_flows", "edge_flows"),
    *("token_scores", "word_scores"),
)
_NUMBERS_AT_ONCE = 4_000_000


def split_by_memory(
    run: RunSpec, sizes: Sequence[Sequence[int]], edges: bool = False
) -> list[list[int]]:
    """Split (index, length) pairs into lists of indices whose results fit well in memory."""
    indices, lengths = np.fromiter(chain.from_iterable(sizes), int).reshape(-1, 2).T
    pairs = edges or (run.settings.target == "all" and run.settings.scores)
    for_token = (run.n_layers + 1) * (lengths if edges else 1) + (lengths if pairs else 0)
    parts = np.cumsum(len(run.heads) * lengths * for_token) // _NUMBERS_AT_ONCE
    return [indices[parts == part].tolist() for part in np.unique(parts)]


def among(sentences: Sequence[int]) -> TextClause:
    """An SQL condition, with the numbers written out: binding thousands of values is slow."""
    return text(f"sentence IN ({', '.join(map(str, sentences))})")


class ResultArrays:
    """Some finished sentences of a run. A method named after a view gives its rows, in order."""

    def __init__(
        self,
        database: Database,
        connection: Connection,
        run: RunSpec,
        sentences: Sequence[int],
        heads: Sequence[int] | None = None,
    ) -> None:
        self._database, self._connection, self.run = database, connection, run
        self._chosen = among(sentences).text
        self._heads = "" if heads is None else f"AND h.head IN ({', '.join(map(str, heads))})"

    @cached_property
    def sentences(self) -> Any:
        return self._sentences["sentence"].to_numpy()

    @cached_property
    def lengths(self) -> Any:
        return self._sentences["n_tokens"].to_numpy()

    @cached_property
    def tokens(self) -> Any:
        return self._read(tables.tokens, "token", "is_special", "role")

    @cached_property
    def words(self) -> Any:
        return self._read(tables.words, "word_index", "word", "n_tokens", "tags", "role")

    def layer_flows(self) -> Columns:
        return self._layers | {"layer": self._layers["index"]}

    def layer_head_flows(self) -> Columns:
        rows = self._real_heads()
        signed = self._unnest(tables.heads, "head_relevance", ["relevance"])
        rows["relevance"] = np.full(len(rows["owner"]), np.nan)
        rows["relevance"][np.isin(rows["owner"], signed["owner"])] = signed["relevance"]
        return rows

    def token_flows(self) -> Columns:
        rows = self._unnest(tables.heads, "nodes", NODE_SERIES, "max_flow")
        rows["level"], rows["position"] = divmod(rows["index"], self.lengths[rows["owner"]])
        depth = self.run.n_layers
        layer = np.clip(rows["level"] - (not self.run.settings.keys_first), 0, depth - 1)
        totals = self._layers["attention_total"][rows["row"] * depth + layer]
        rows["flow_share"] = share(rows["flow"], rows["max_flow"])
        rows["attention_share"] = share(rows["attention"], totals)
        return self._at_tokens(rows)

    def word_flows(self) -> Columns:
        amounts = ("flow", "attention", "flow_share", "attention_share")
        return self._by_word(self.token_flows(), ("head", "level"), amounts)

    def edge_flows(self) -> Columns:
        return self._unnest(tables.edges, "edges", EDGE_SERIES, "layer")

    def token_scores(self) -> Columns:
        return self._at_tokens(self._unnest(tables.scores, "scores", SCORE_SERIES, "method"))

    def word_scores(self) -> Columns:
        return self._by_word(self.token_scores(), ("head", "method", "target"), ("score",))

    def flow_per_token(self) -> Any:
        """(sentence, head)"""
        return self._in_layer_0("max_flow") / self.lengths[:, None]

    def over_heads(self, column: Any) -> Any:
        """A column of `layer_flows` as (sentence, layer), averaged over the heads."""
        return known_mean(column.reshape(len(self.sentences), -1, self.run.n_layers), axis=1)

    def real_head_shares(self) -> dict[str, Any]:
        """Each real head's share of its layer's flow and of the cut: (sentence, layer and head)."""
        rows, shape = self._real_heads(), (len(self.sentences), -1)
        flow = share(rows["flow"], rows["max_flow"])
        return {"flow_share": flow.reshape(shape), "cut_share": rows["cut_share"].reshape(shape)}

    def word_values(self, measures: Sequence[str]) -> Any:
        """(measure, word, head). A measure is `flow_share` on level 0, or the name of a score."""
        heads = self.run.heads
        values = np.zeros((len(measures), self.n_words, len(heads)))
        scores = self.word_scores() if {*measures} - {"flow_share"} else {}
        for into, name in zip(values, measures, strict=True):
            if name == "flow_share":
                into[:] = self.word_shares("flow", 0)
                continue
            rows = chosen(scores, scores["method"] == name)
            cells = rows["word_row"] * len(heads) + np.searchsorted(heads, rows["head"])
            into.ravel()[:] = mean_by_group(rows["score"], cells, into.size)  # Over any targets.
        return values

    def word_shares(self, amount: str, level: int) -> Any:
        """(word, head): the `flow_share` or `attention_share` of `word_flows`, much faster than
        that method. `level` is 0, or the level of layer 0's keys.
        """
        nodes, tokens = self._lowest_nodes, np.flatnonzero(self.word_rows >= 0)
        owners = np.repeat(np.arange(len(self.lengths)), self.lengths)[tokens]
        places = tokens - _starts(self.lengths)[owners] + level * self.lengths[owners]
        series_starts = _starts(nodes.lengths).reshape(len(self.lengths), -1)
        parts = nodes.numbers[NODE_SERIES.index(amount)][series_starts[owners].T + places]
        wholes = self._in_layer_0("max_flow" if amount == "flow" else "attention_total")
        sums = sum_by_group(share(parts, wholes[owners].T), self.word_rows[tokens], self.n_words)
        sums[:, np.bincount(self.word_rows[tokens], minlength=self.n_words) == 0] = np.nan
        return sums.T

    @cached_property
    def forms(self) -> Any:
        """Only the columns `sentence` and `word` of `words`."""
        return self._read(tables.words, "word")

    @property
    def n_words(self) -> int:
        return len(self.forms)

    @cached_property
    def word_rows(self) -> Any:
        """Each token's row in `words`, or -1 if it belongs to no word."""
        firsts = self.forms["sentence"].to_numpy().searchsorted(self.sentences).repeat(self.lengths)
        indices = self._read(tables.tokens, "word_index")["word_index"].fill_null(-1).to_numpy()
        return np.where(indices < 0, -1, firsts + indices)

    @cached_property
    def _sentences(self) -> Any:
        return self._read(tables.sentences, "n_tokens")

    @cached_property
    def _lowest_nodes(self) -> Flattened:
        levels = 2 - self.run.settings.keys_first
        return self._read_series(tables.heads, "nodes", len(NODE_SERIES), ["head"], levels)

    def _real_heads(self) -> Columns:
        rows = self._unnest(tables.heads, "layer_heads", LAYER_HEAD_SERIES, "max_flow")
        layers, heads = divmod(rows["index"], self.run.n_heads)
        return rows | {"layer": layers, "head": heads}

    def _in_layer_0(self, column: str) -> Any:
        """(sentence, head)"""
        return self._layers[column][:: self.run.n_layers].reshape(len(self.sentences), -1)

    @cached_property
    def _layers(self) -> Columns:
        return self._unnest(tables.heads, "layers", LAYER_SERIES, "max_flow")

    def _at_tokens(self, rows: Columns) -> Columns:
        firsts = _starts(self.lengths)[rows["owner"]]
        return rows | {"token_row": firsts + rows["position"].astype(int)}

    def _by_word(self, rows: Columns, keys: Sequence[str], amounts: Sequence[str]) -> Columns:
        # The rows go through a sentence's tokens once for each value of the keys.
        passes, words = (rows["position"] == 0).cumsum(), self.word_rows[rows["token_row"]]
        kept = np.flatnonzero(words >= 0)
        codes = (passes * self.n_words + words)[kept]
        _, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
        sums = {name: sum_by_group(rows[name][kept], groups, len(firsts)) for name in amounts}
        named = {name: rows[name][kept[firsts]] for name in ("owner", *keys)}
        return named | sums | {"word_row": words[kept[firsts]]}

    def _unnest(self, table: Table, series: str, names: Sequence[str], *more: str) -> Columns:
        """One row for each element of a series. `row` numbers the series, `index` the element."""
        keys = ("sentence", "head", *more)
        found = self._read_series(table, series, len(names), keys)
        row = np.repeat(np.arange(len(found.lengths)), found.lengths)
        index = np.arange(len(row)) - _starts(found.lengths)[row]
        pairs = zip(keys, found.keys, strict=True)
        columns = {key: np.asarray(column, _TYPES.get(key, int)) for key, column in pairs}
        columns["owner"] = self.sentences.searchsorted(columns.pop("sentence"))
        repeated = {name: each[row] for name, each in columns.items()}
        return (
            repeated | {"row": row, "index": index} | dict(zip(names, found.numbers, strict=True))
        )

    def _read(self, table: Table, *names: str) -> Any:
        """Some columns of a table, after `sentence`, as an Arrow record batch."""
        names = ("sentence", *names)
        query = f"""SELECT {", ".join(names)} FROM {table.name}
            WHERE run_id = {self.run.id} AND {self._chosen}
            ORDER BY {", ".join(key.name for key in table.primary_key)}"""
        found = self._database.read_columns(self._connection, names, query)
        kinds = {int: "int64", bool: "bool", str: "string"}
        arrays = [
            pyarrow.array(values).cast(kinds[column.type.python_type])
            for column, values in zip(table.c[names], found, strict=True)
        ]
        return pyarrow.record_batch(arrays, names)

    def _read_series(
        self, table: Table, series: str, width: int, keys: Sequence[str], levels: int | None = None
    ) -> Flattened:
        """In the order of the table's key. Of `nodes`, only the lowest `levels` may be needed."""
        return self._database.backend.read_series(
            self._connection,
            [f"h.{key}" for key in keys],
            f"h.{series}",
            width,
            f"""FROM {table.name} h JOIN attnflow_sentences s USING (run_id, sentence)
            WHERE h.run_id = {self.run.id} AND h.{self._chosen} {self._heads}
            AND s.{self._chosen} AND h.{series} IS NOT NULL
            ORDER BY {", ".join(f"h.{key.name}" for key in table.primary_key)}""",
            f"{levels} * s.n_tokens" if levels else None,
        )


_TYPES: dict[str, Any] = {"max_flow": float, "method": object}


def _starts(lengths: Any) -> Any:
    return np.cumsum(lengths) - lengths


def chosen(rows: Columns, marked: Any) -> Columns:
    return {name: column[marked] for name, column in rows.items()}


def known_mean(values: Any, axis: int) -> Any:
    """The mean of the values that are not NaN."""
    return share(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def share(part: Any, whole: Any) -> Any:
    return part / np.where(whole == 0, np.nan, whole)
