"""The rows that the files hold, made from sentences that are not filed yet."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow
from sqlalchemy import Connection, Row, Table, select

from attnflow.core.results import NETWORKS, Results
from attnflow.db.arrow import read_table
from attnflow.db.columns import among
from attnflow.db.database import Database
from attnflow.db.files import layout
from attnflow.db.files.folder import Folder
from attnflow.db.files.parts import read_parts
from attnflow.db.files.token_flows import token_flow_rows
from attnflow.db.measures import Measures, Texts, split_by_memory
from attnflow.db.memory import MemoryStore, names_in
from attnflow.db.runs import RunSpec
from attnflow.db.schema import tables, views
from attnflow.db.tally import Tally
from attnflow.errors import FilesError

# The parts that are filed together usually make one group, and so one row group for each level.
NUMBERS_AT_ONCE = 12_000_000
_UNREAD = {"run_id", "encoding", "fingerprint", "objective", "context", "batch_id", "solved_in"}
_UNREAD.add("content")


class Unfiled:
    """Some sentences of a run, in order, with their texts and whatever results they have."""

    def __init__(
        self,
        database: Database,
        connection: Connection,
        run: RunSpec,
        sentences: Sequence[int],
        results: Results,
    ) -> None:
        self._run, self.sentences, self._results = run, sentences, results
        self._read_table = partial(read_table, database, connection, run.id, sentences)
        self._texts: dict[Table, pyarrow.Table] = {}

    def rows(self, name: str) -> Iterator[pyarrow.Table]:
        """Their rows for the files in that folder. Each table is worth a row group of its own."""
        if name == "token_flows":
            if name in self._results.tables:
                tokens = self._text(tables.tokens)
                yield from token_flow_rows(self._run.name, self._measures, tokens)
        elif name in layout.SUMS:
            yield from self._sums_of_words(name)
        elif rows := self._rows_of_view(name):
            yield rows.cast(layout.schema_of(name))

    @cached_property
    def tally(self) -> Tally:
        tally = Tally()
        tally.add_measures(self._measures)
        return tally

    def mean_max_flows(self) -> list[float]:
        return list(self._measures.max_flow.mean(1).tolist())

    def _rows_of_view(self, view: str) -> pyarrow.Table | None:
        names = names_in(view)
        series = names & tables.SERIES.keys()
        if series and not series & self._results.tables.keys():
            return None
        if "image" in view and not self._run.settings.images:
            return None
        texts = {table: self._text(table) for table in tables.TEXTS if table.name in names}
        if not all(texts.values()):
            return None
        store = MemoryStore(self._run.name, self._run.network, self._results, texts)
        return store.select(view, "*", f"ORDER BY {views.view(view).key}")

    def _sums_of_words(self, name: str) -> Iterator[pyarrow.Table]:
        found = self.tally.of_kind(layout.SUMS[name])
        if found and found.names:
            schema, (n_words, n_columns, n_heads) = layout.schema_of(name), found.series.shape
            words = pyarrow.array(found.names).take(np.arange(n_words).repeat(n_heads))
            columns = [pyarrow.repeat(self._run.name, len(words)), words]
            columns += [found.series[:, n].ravel() for n in range(n_columns)]
            columns += [pyarrow.nulls(len(words))] * (len(schema) - len(columns))
            yield pyarrow.table(columns, schema.names).cast(schema)

    @cached_property
    def _measures(self) -> Measures:
        texts = Texts.of(*map(self._text, (tables.sentences, tables.tokens, tables.words)))
        return Measures(self._run.network, texts, self._results)

    def _text(self, table: Table) -> pyarrow.Table:
        if table not in self._texts:
            names = [name for name in table.c.keys() if name not in _UNREAD]  # noqa: SIM118
            self._texts[table] = self._read_table(table, names)
        return self._texts[table]


def finished_rows(connection: Connection, run_id: int, *conditions: Any) -> Sequence[Row[Any]]:
    """The finished sentences that are not filed yet. Those of a batch come together."""
    columns = tables.sentences.c
    waiting = select(*columns["sentence", "n_tokens", "solved_in"]).filter_by(run_id=run_id)
    rows = connection.execute(waiting.where(tables.UNSUMMED, *conditions)).all()
    return sorted(rows, key=lambda row: row.solved_in)


def with_results(
    database: Database,
    folder: Folder,
    connection: Connection,
    run: RunSpec,
    rows: Sequence[Row[Any]],
) -> list[Unfiled]:
    """Those `finished_rows`, in groups whose rows fit well in memory. Their parts are read at once,
    since a worker may be about to file and remove them.
    """
    solved_in = {row.sentence: row.solved_in for row in rows}
    sizes, groups = [row[:2] for row in rows], []
    for group in split_by_memory(run, sizes, run.settings.store == "edges", NUMBERS_AT_ONCE):
        results = read_parts(folder, connection, run.id, {n: solved_in[n] for n in group})
        if len(results.tables.get(NETWORKS, ())) != len(group) * len(run.heads):
            raise FilesError(
                f"The parts in {folder.path} do not hold each head of the run {run.name} once; "
                "delete the run and repeat it."
            )
        groups.append(Unfiled(database, connection, run, sorted(group), results))
    return groups


def chosen(sentences: Sequence[int] | None) -> list[Any]:
    """The conditions for these sentences; there are none for all."""
    return [] if sentences is None else [among(sentences)]
