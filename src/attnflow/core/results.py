"""The one record of results: what solving gives, and what a store takes and gives back.

It is a few Arrow tables, by name. A *unit* is "token", "word" or another `NodeKind.unit`.

| Table | Keys besides `sentence` and `head` | Holds |
|---|---|---|
| `networks` | | `max_flow` and `bottleneck_layer` |
| `layers` | | Each layer's measures |
| `layer_heads`, `head_relevance` | | The real heads of a joint network |
| `{unit}_head_scores` | | Those heads' relevance, by the node that they read |
| `{unit}_flows` | | The flow through each node of each level |
| `{unit}_edges` | `layer` | The edges between nodes |
| `{unit}_scores` | `method` | Each node's score |
| `{unit}_steps` | `method` | Each node's score for each step of an answer |
| `cell_scores`, `cell_steps` | `method` | The same for each cell of the images, by answer word |

Every table but `networks` has the column `series`: a list of records, whose fields are named in
`core/series.py`. NaN stands for a missing number. Rows are in no particular order.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import pyarrow

from attnflow.core.arrays import Floats, Ints
from attnflow.core.text.context import SentenceChances
from attnflow.core.text.objective import Prediction

NETWORKS = "networks"


@dataclass(frozen=True)
class Flat:
    """A table's series, joined end to end."""

    lengths: Ints  # Of each row's series.
    columns: Mapping[str, Floats]

    @classmethod
    def of(cls, table: pyarrow.Table) -> Self:
        lists = table["series"].combine_chunks()
        arrays = (each.to_numpy() for each in lists.flatten().flatten())
        names = (each.name for each in lists.type.value_type)
        return cls(np.diff(lists.offsets.to_numpy()), dict(zip(names, arrays, strict=True)))

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def rows(self) -> Ints:
        """For each record, the row of the table that holds it."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    def stacked(self, start: int, stop: int) -> Floats:
        """(row, field, record), for a range of rows whose series are equally long."""
        first, shape = self.starts[start], (stop - start, self.lengths[start])
        parts = (values[first : first + prod(shape)] for values in self.columns.values())
        return np.stack([part.reshape(shape) for part in parts], axis=1)

    def as_lists(self) -> pyarrow.Array:
        records = pyarrow.StructArray.from_arrays([*self.columns.values()], [*self.columns])
        return pyarrow.LargeListArray.from_arrays(np.append(0, self.lengths.cumsum()), records)


@dataclass
class Results:
    tables: dict[str, pyarrow.Table] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)  # Why, by sentence.

    @classmethod
    def joined(cls, parts: Iterable["Results"]) -> Self:
        """Of a sentence's failures, the first stays."""
        tables, failures = defaultdict(list), dict[int, str]()
        for part in parts:
            failures = part.failures | failures
            for name, table in part.tables.items():
                tables[name].append(table)
        return cls({name: pyarrow.concat_tables(each) for name, each in tables.items()}, failures)


@dataclass
class Explained:
    """What the model finds in a batch besides its tensors."""

    predictions: dict[int, Prediction] = field(default_factory=dict)  # by sentence
    probabilities: dict[int, Floats] = field(default_factory=dict)  # of each answer's tokens
    chances: dict[int, SentenceChances] = field(default_factory=dict)  # of its sentences
    steps: Results = field(default_factory=Results)  # of answers too long to send, and of cells


class ResultsBuilder:
    """Collects rows as NumPy arrays, and makes each Arrow table only once."""

    def __init__(self, precision: type[np.floating[Any]] = np.float32) -> None:
        self._precision = precision
        self._columns: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._series: dict[str, list[Floats]] = defaultdict(list)  # Each is (row, field, record).
        self._fields: dict[str, Sequence[str]] = {}
        self.failures: dict[int, str] = {}

    def add(self, table: str, **columns: Sequence[Any] | Floats | Ints) -> None:
        for name, values in columns.items():
            self._columns[table][name].append(values)

    def add_series(
        self,
        table: str,
        fields: Sequence[str],
        series: Floats | Sequence[Floats],
        **keys: Sequence[Any] | Ints,
    ) -> None:
        """`series` has each row's (field, record). It is one array if they are equally long."""
        self.add(table, **keys)
        self._fields[table] = fields
        if isinstance(series, np.ndarray):
            self._series[table].append(series)
        else:
            self._series[table] += [each[None] for each in series]

    def build(self) -> Results:
        tables = {}
        for name, columns in self._columns.items():
            joined = {column: np.concatenate(parts) for column, parts in columns.items()}
            if name in self._fields:
                joined["series"] = self._flat(name).as_lists()
            tables[name] = pyarrow.table(joined)
        return Results(tables, self.failures)

    def _flat(self, table: str) -> Flat:
        parts, fields = self._series[table], self._fields[table]
        lengths = np.repeat([each.shape[2] for each in parts], [len(each) for each in parts])
        by_field = [each.swapaxes(0, 1).reshape(len(fields), -1) for each in parts]
        numbers = np.concatenate(by_field, axis=1, dtype=self._precision)
        return Flat(lengths, dict(zip(fields, numbers, strict=True)))
