"""The measures of each sentence and word that summaries and comparisons average.

They are the views' numbers, computed from `Results` with NumPy. Every solver sums its own task with
them, and there the views' SQL in DuckDB takes about five times as long.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np
import pyarrow
from sqlalchemy import Connection

from attnflow.core.arrays import Floats, Ints
from attnflow.core.grouping import NO_GROUP, Grouping, mean_by_group
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.results import NETWORKS, Flat, Results
from attnflow.db.arrow import read_table
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.db.schema import tables

FLOW_SHARE = "flow_share"  # A word's share of the flow on level 0. Its other measures are scores.
_NUMBERS_AT_ONCE = 4_000_000
Numbers = TypeVar("Numbers", Floats, Ints)


def split_by_memory(
    run: RunSpec,
    sizes: Sequence[Sequence[int]],
    edges: bool = False,
    numbers: int | None = None,
) -> list[list[int]]:
    """Split (index, length) pairs into lists of indices whose results fit well in memory."""
    indices, lengths = np.fromiter(chain.from_iterable(sizes), int).reshape(-1, 2).T
    settings = run.settings
    pairs = edges or (settings.scores and (settings.target == "all" or settings.answers))
    for_token = max(run.network.n_stored_levels, 2) * (lengths if edges else 1) + (
        lengths if pairs else 0
    )
    parts = np.cumsum(len(run.heads) * lengths * for_token) // (numbers or _NUMBERS_AT_ONCE)
    return [indices[parts == part].tolist() for part in np.unique(parts)]


class Texts(NamedTuple):
    """What the measures need to know of some sentences, in the order of their indices."""

    sentences: Ints
    lengths: Ints
    words: pyarrow.Table  # Each word's `sentence`, and its form `word`.
    word_of_token: Grouping  # From all their tokens, to the rows of `words`.

    @classmethod
    def read(
        cls, connection: Connection, database: Database, run: RunSpec, sentences: Sequence[int]
    ) -> Self:
        asked = database, connection, run.id, sentences
        return cls.of(
            read_table(*asked, tables.sentences, ["sentence", "n_tokens"]),
            read_table(*asked, tables.tokens, ["word_index"]),
            read_table(*asked, tables.words, ["sentence", "word"]),
        )

    @classmethod
    def of(cls, sentences: pyarrow.Table, tokens: pyarrow.Table, words: pyarrow.Table) -> Self:
        """From the rows of those tables, in order."""
        indices, lengths = sentences["sentence"].to_numpy(), sentences["n_tokens"].to_numpy()
        own = tokens["word_index"].fill_null(NO_GROUP).to_numpy()
        firsts = words["sentence"].to_numpy().searchsorted(indices).repeat(lengths)
        rows = np.where(own == NO_GROUP, NO_GROUP, firsts + own)
        return cls(indices, lengths, words, Grouping(rows, len(words), np.nan))

    @property
    def owners(self) -> Ints:
        """For each token, the place of its sentence."""
        return np.arange(len(self.lengths)).repeat(self.lengths)


class Measures:
    """Of some sentences that have results for every head. Their axis follows `texts.sentences`."""

    def __init__(self, spec: NetworkSpec, texts: Texts, results: Results) -> None:
        self.spec, self.texts, self._tables = spec, texts, results.tables

    def flow_per_token(self) -> Floats:
        """(sentence, head)"""
        return self.max_flow / self.texts.lengths[:, None]

    @cached_property
    def layers(self) -> dict[str, Floats]:
        """Each field of `series.LAYERS`, as (sentence, head, layer)."""
        return self._by_network("layers")

    def real_head_shares(self) -> dict[str, Floats]:
        """Each real head's share of its layer's flow and of the cut: (sentence, layer and head)."""
        joint = self._by_network("layer_heads")
        flow = share(joint["flow"][:, 0], self.max_flow)
        return {FLOW_SHARE: flow, "cut_share": joint["cut_share"][:, 0]}

    def word_values(self, measures: Sequence[str]) -> Floats:
        """(measure, word, head). NaN for a word with no token."""
        shape = len(measures), len(self.texts.words), len(self.spec.heads)
        found = [
            self.word_shares("flow", 0) if name == FLOW_SHARE else self._word_scores(name)
            for name in measures
        ]
        return np.reshape(found, shape)

    def word_shares(self, amount: str, level: int) -> Floats:
        """(word, head): the share of the `flow` or the `attention`, on the lowest levels only."""
        parts = self.at_level(amount, level).astype(float)
        wholes = self.max_flow if amount == "flow" else self.layers["attention_total"][..., 0]
        return self.texts.word_of_token.sum(share(parts, wholes[self.texts.owners]), axis=0)

    def at_level(self, amount: str, level: int) -> Floats:
        """(token, head): the `flow` or the `attention` of one level's nodes."""
        on_level_zero, widths = self._token_places
        return np.take(self._token_flows.columns[amount], on_level_zero + level * widths)

    @cached_property
    def _token_places(self) -> tuple[Ints, Ints]:
        """(token, head): where its record of level 0 is, and how much later the next level's."""
        owners, starts = self.texts.owners, self._in_order("token_flows", self._token_flows.starts)
        positions = np.arange(len(owners)) - self._first_tokens[owners]
        return starts[owners] + positions[:, None], self.texts.lengths[owners, None]

    def _word_scores(self, method: str) -> Floats:
        """(word, head): the mean over any targets."""
        table = self._tables["token_scores"]
        table = table.filter(table["method"].to_numpy() == method)
        flat, (owners, heads) = Flat.of(table), self._places(table)
        rows, nodes = flat.rows, flat.columns["node"].astype(int)
        words = self.texts.word_of_token.groups[self._first_tokens[owners[rows]] + nodes]
        kept = np.flatnonzero(words != NO_GROUP)
        # A series goes through its sentence's tokens once for each target.
        passes, n_words, n_heads = (
            (nodes == 0).cumsum(),
            len(self.texts.words),
            len(self.spec.heads),
        )
        codes = (passes * n_words + words)[kept]
        _, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
        sums = Grouping(groups, len(firsts)).sum(flat.columns["score"][kept])
        cells = (words * n_heads + heads[rows])[kept[firsts]]
        return mean_by_group(sums, cells, n_words * n_heads).reshape(n_words, n_heads)

    @cached_property
    def max_flow(self) -> Floats:
        """(sentence, head)"""
        values: Floats = self._tables[NETWORKS]["max_flow"].to_numpy()
        return self._in_order(NETWORKS, values)

    @cached_property
    def _token_flows(self) -> Flat:
        return Flat.of(self._tables["token_flows"])

    @cached_property
    def _first_tokens(self) -> Ints:
        return np.cumsum(self.texts.lengths) - self.texts.lengths

    def _by_network(self, name: str) -> dict[str, Floats]:
        """The fields (sentence, head, record) of a table whose series are equally long."""
        flat = Flat.of(self._tables[name])
        return {
            field: self._in_order(name, values.reshape(len(flat.lengths), -1).astype(float))
            for field, values in flat.columns.items()
        }

    def _in_order(self, name: str, values: Numbers) -> Numbers:
        """From (row, ...) of a table with a row for each network, to (sentence, head, ...)."""
        owners, heads = self._places(self._tables[name])
        shape = len(self.texts.sentences), len(self.spec.heads), *values.shape[1:]
        return cast(Numbers, values[np.lexsort((heads, owners))].reshape(shape))

    def _places(self, table: pyarrow.Table) -> tuple[Ints, Ints]:
        """Each row's index on the axis of sentences, and on that of heads."""
        owners = self.texts.sentences.searchsorted(table["sentence"].to_numpy())
        return owners, np.searchsorted(self.spec.heads, table["head"].to_numpy())


def first_key_level(spec: NetworkSpec) -> int:
    """The level that holds the keys of layer 0."""
    return 0 if spec.settings.keys_first else 1


def known_mean(values: Floats, axis: int) -> Floats:
    """The mean of the values that are not NaN."""
    return share(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def share(part: Floats, whole: Floats) -> Floats:
    return np.asarray(part / np.where(whole == 0, np.nan, whole))
