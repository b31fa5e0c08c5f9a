"""Results that were just computed, read like stored ones, so that summing need not fetch them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, Table

from attnflow.core.batches import HeadResults
from attnflow.db.arrays import ResultArrays
from attnflow.db.columns import Flattened
from attnflow.db.database import Database
from attnflow.db.results import result_blocks
from attnflow.db.runs import RunSpec


class Words(NamedTuple):
    """All that the summaries need to know of some sentences' text. See `ResultArrays`."""

    sentences: Any
    lengths: Any
    forms: Any
    word_rows: Any


def read_words(
    connection: Connection, database: Database, run: RunSpec, sentences: Sequence[int]
) -> Words:
    stored = ResultArrays(database, connection, run, sentences)
    return Words(*(getattr(stored, name) for name in Words._fields))


class FreshResults(ResultArrays):
    """Every head's results for the sentences of `words`, none of which failed."""

    def __init__(self, run: RunSpec, words: Words, heads: Sequence[HeadResults]) -> None:
        self.run, self._blocks = run, result_blocks(run.id, heads)
        self.sentences, self.lengths, self.forms, self.word_rows = words

    def _read_series(
        self, table: Table, series: str, width: int, keys: Sequence[str], levels: int | None = None
    ) -> Flattened:
        if not (blocks := self._blocks[table]):
            return Flattened([[]] * len(keys), np.zeros(0, int), np.zeros((width, 0)))
        arrays = [block[series] for block in blocks]  # (row, column, element)
        if levels:
            arrays = [
                each[..., : levels * each.shape[2] // (self.run.n_layers + 1)] for each in arrays
            ]
        counts = [len(each) for each in arrays]

        def column(name: str) -> Any:
            values = [block[name] for block in blocks]
            return np.concatenate(values) if np.ndim(values[0]) else np.repeat(values, counts)

        order = np.lexsort([column(key.name) for key in reversed([*table.primary_key])])
        lengths = np.repeat([each.shape[2] for each in arrays], counts)
        numbers = np.concatenate([each.swapaxes(0, 1).reshape(width, -1) for each in arrays], 1)
        moved_by = np.cumsum(lengths)[order] - np.cumsum(lengths[order])
        elements = np.arange(numbers.shape[1]) + moved_by.repeat(lengths[order])
        in_order = numbers.take(elements, axis=1).astype(float)
        return Flattened([column(key)[order] for key in keys], lengths[order], in_order)
