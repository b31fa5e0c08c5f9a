"""The views' rows as NumPy columns, read straight from the stored arrays (the "series").

This is far faster than a query on a view, which takes a step for each number.
"""

from collections.abc import Sequence
from functools import cached_property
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
_VERBATIM = {"no_parameters": True}


def split_by_memory(
    run: RunSpec, sizes: Sequence[Sequence[int]], edges: bool = False
) -> list[list[int]]:
    """Split (index, length) pairs into lists of indices whose results fit well in memory."""
    indices, lengths = np.array(sizes, int).reshape(-1, 2).T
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
        self._backend, self._connection, self.run = database.backend, connection, run
        self._chosen = among(sentences).text
        self._heads = "" if heads is None else f"AND h.head IN ({', '.join(map(str, heads))})"
        found = self._read(tables.sentences, "n_tokens")
        self.sentences, self.lengths = (found[name].to_numpy() for name in ("sentence", "n_tokens"))

    @cached_property
    def tokens(self) -> Any:
        return self._read(tables.tokens, "token", "is_special", "role")

    @cached_property
    def words(self) -> Any:
        return self._read(tables.words, "word_index", "word", "n_tokens", "tags", "role")

    def layer_flows(self) -> Columns:
        return self._layers | {"layer": self._layers["index"]}

    def layer_head_flows(self) -> Columns:
        rows = self._unnest(tables.heads, "layer_heads", LAYER_HEAD_SERIES, "max_flow")
        return rows | dict(
            zip(("layer", "head"), divmod(rows["index"], self.run.n_heads), strict=True)
        )

    def token_flows(self, levels: int | None = None) -> Columns:
        """With `levels`, only that many levels, starting from level 0."""
        most = levels and f"{levels} * s.n_tokens"
        rows = self._unnest(tables.heads, "nodes", NODE_SERIES, "max_flow", most=most or None)
        rows["level"], rows["position"] = divmod(rows["index"], self.lengths[rows["owner"]])
        rows = chosen(rows, rows["level"] < levels) if levels else rows
        depth = self.run.n_layers
        layer = np.clip(rows["level"] - (not self.run.settings.keys_first), 0, depth - 1)
        totals = self._layers["attention_total"][rows["row"] * depth + layer]
        rows["flow_share"] = share(rows["flow"], rows["max_flow"])
        rows["attention_share"] = share(rows["attention"], totals)
        return self._at_tokens(rows)

    def word_flows(self, levels: int | None = None) -> Columns:
        amounts = ("flow", "attention", "flow_share", "attention_share")
        return self._by_word(self.token_flows(levels), ("head", "level"), amounts)

    def edge_flows(self) -> Columns:
        return self._unnest(tables.edges, "edges", EDGE_SERIES, "layer")

    def token_scores(self) -> Columns:
        return self._at_tokens(self._unnest(tables.scores, "scores", SCORE_SERIES, "method"))

    def word_scores(self) -> Columns:
        return self._by_word(self.token_scores(), ("head", "method", "target"), ("score",))

    def flow_per_token(self) -> Any:
        """(sentence, head)"""
        flows = self._layers["max_flow"][:: self.run.n_layers].reshape(len(self.sentences), -1)
        return flows / self.lengths[:, None]

    def over_heads(self, column: Any) -> Any:
        """A column of `layer_flows` as (sentence, layer), averaged over the heads."""
        return known_mean(column.reshape(len(self.sentences), -1, self.run.n_layers), axis=1)

    def real_head_shares(self) -> dict[str, Any]:
        """Each real head's share of its layer's flow and of the cut: (sentence, layer and head)."""
        rows, shape = self.layer_head_flows(), (len(self.sentences), -1)
        flow = share(rows["flow"], rows["max_flow"])
        return {"flow_share": flow.reshape(shape), "cut_share": rows["cut_share"].reshape(shape)}

    def by_head(self, rows: Columns, name: str) -> Any:
        """A column of `word_flows` or `word_scores` as (word, head), averaged over any targets."""
        heads = self.run.heads
        cells = rows["word_row"] * len(heads) + np.searchsorted(heads, rows["head"])
        return mean_by_group(rows[name], cells, len(self.words) * len(heads)).reshape(
            -1, len(heads)
        )

    def word_values(self, measures: Sequence[str]) -> Any:
        """(measure, word, head). A measure is `flow_share` on level 0, or the name of a score."""
        values = np.zeros((len(measures), len(self.words), len(self.run.heads)))
        scores = self.word_scores() if {*measures} - {"flow_share"} else {}
        for into, name in zip(values, measures, strict=True):
            if name == "flow_share":
                into[:] = self.by_head(
                    chosen(self.lowest_words, self.lowest_words["level"] == 0), name
                )
            else:
                into[:] = self.by_head(chosen(scores, scores["method"] == name), "score")
        return values

    @cached_property
    def lowest_words(self) -> Columns:
        """`word_flows`, up to the level of layer 0's keys."""
        return self.word_flows(levels=2 - self.run.settings.keys_first)

    @cached_property
    def _layers(self) -> Columns:
        return self._unnest(tables.heads, "layers", LAYER_SERIES, "max_flow")

    @cached_property
    def _word_rows(self) -> Any:
        """Each token's row in `words`, or -1 if it belongs to no word."""
        firsts = self.words["sentence"].to_numpy().searchsorted(self.sentences).repeat(self.lengths)
        indices = self._read(tables.tokens, "word_index")["word_index"].fill_null(-1).to_numpy()
        return np.where(indices < 0, -1, firsts + indices)

    def _at_tokens(self, rows: Columns) -> Columns:
        firsts = np.cumsum(self.lengths) - self.lengths
        return rows | {"token_row": firsts[rows["owner"]] + rows["position"].astype(int)}

    def _by_word(self, rows: Columns, keys: Sequence[str], amounts: Sequence[str]) -> Columns:
        # The rows go through a sentence's tokens once for each value of the keys.
        passes, words = (rows["position"] == 0).cumsum(), self._word_rows[rows["token_row"]]
        kept = np.flatnonzero(words >= 0)
        codes = (passes * len(self.words) + words)[kept]
        _, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
        sums = {name: sum_by_group(rows[name][kept], groups, len(firsts)) for name in amounts}
        named = {name: rows[name][kept[firsts]] for name in ("owner", *keys)}
        return named | sums | {"word_row": words[kept[firsts]]}

    def _read(self, table: Table, *names: str) -> Any:
        columns = table.c["sentence", *names]
        statement = f"""SELECT sentence, {", ".join(names)} FROM {table.name}
            WHERE run_id = {self.run.id} AND {self._chosen}
            ORDER BY {", ".join(key.name for key in table.primary_key)}"""
        rows = self._connection.exec_driver_sql(statement, None, _VERBATIM).cursor.fetchall()
        kinds = {int: "int64", float: "double", bool: "bool", str: "string"}
        arrays = [
            pyarrow.array([row[n] for row in rows]).cast(kinds[column.type.python_type])
            for n, column in enumerate(columns)
        ]
        return pyarrow.record_batch(arrays, [column.name for column in columns])

    def _unnest(
        self, table: Table, series: str, names: Sequence[str], *more: str, most: str | None = None
    ) -> Columns:
        """One row for each element of a series. `row` numbers the series, `index` the element."""
        keys = ("sentence", "head", *more)
        found = self._backend.read_series(
            self._connection,
            ", ".join(f"h.{key}" for key in keys),
            f"h.{series}",
            len(names),
            f"""FROM {table.name} h JOIN attnflow_sentences s USING (run_id, sentence)
            WHERE h.run_id = {self.run.id} AND h.{self._chosen} {self._heads}
            AND s.{self._chosen} AND h.{series} IS NOT NULL
            ORDER BY {", ".join(f"h.{key.name}" for key in table.primary_key)}""",
            most,
        )
        row = np.repeat(np.arange(len(found.rows)), found.lengths)
        index = np.arange(len(row)) - (np.cumsum(found.lengths) - found.lengths)[row]
        columns = {
            key: np.array([each[n] for each in found.rows], _TYPES.get(key, int))
            for n, key in enumerate(keys)
        }
        columns["owner"] = self.sentences.searchsorted(columns.pop("sentence"))
        repeated = {name: each[row] for name, each in columns.items()}
        return (
            repeated | {"row": row, "index": index} | dict(zip(names, found.numbers, strict=True))
        )


_TYPES: dict[str, Any] = {"max_flow": float, "method": object}


def chosen(rows: Columns, marked: Any) -> Columns:
    return {name: column[marked] for name, column in rows.items()}


def known_mean(values: Any, axis: int) -> Any:
    """The mean of the values that are not NaN."""
    return share(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def share(part: Any, whole: Any) -> Any:
    return part / np.where(whole == 0, np.nan, whole)
