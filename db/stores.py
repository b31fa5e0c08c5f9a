"""Where a run's `Results` are: in the database's own tables, or in files.

The queue, the workers and the readers of whole results know only `Store`.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from sqlalchemy import Connection

from attnflow.core.results import Results
from attnflow.db import results as in_tables
from attnflow.db.database import Database
from attnflow.db.files import parts
from attnflow.db.files.folder import Folder
from attnflow.db.files.location import files_of
from attnflow.db.measures import Measures, Texts, first_key_level
from attnflow.db.results import EncodedResults, mark_failures
from attnflow.db.runs import RunSpec

Encode = Callable[[Results], EncodedResults]


class Store(Protocol):
    encode: Encode
    """Does the work of storing that needs no transaction. It can be sent to another process."""

    def write(self, connection: Connection, encoded: Sequence[EncodedResults]) -> None:
        """Store results for a locked batch. Views hide them until the batch is finished."""

    def replace_steps(self, connection: Connection, steps: Results) -> None:
        """Store the steps that were scored beside the model, in place of an earlier attempt's."""

    def read(
        self,
        connection: Connection,
        sentences: Sequence[int],
        names: Collection[str],
        levels: int | None = None,
    ) -> Results:
        """The named tables, and `networks`. With `levels`, `token_flows` may lack higher levels.

        A finished sentence's results never change, so a store need not read them over `connection`.
        """


class TableStore:
    def __init__(self, database: Database, run: RunSpec) -> None:
        self._database, self._run = database, run
        self.encode: Encode = partial(in_tables.encode_results, database.encoder, run.id)

    def write(self, connection: Connection, encoded: Sequence[EncodedResults]) -> None:
        in_tables.write_results(self._database, connection, self._run.id, encoded)

    def replace_steps(self, connection: Connection, steps: Results) -> None:
        in_tables.delete_steps(connection, self._run.id, steps)
        self.write(connection, [self.encode(steps)])

    def read(
        self,
        connection: Connection,
        sentences: Sequence[int],
        names: Collection[str],
        levels: int | None = None,
    ) -> Results:
        asked = self._database, connection, self._run.id, sentences
        return in_tables.read_results(*asked, names, levels=levels)


class FileStore:
    def __init__(self, database: Database, run: RunSpec) -> None:
        self._database, self._run, self._folder = database, run, files_of(database)
        self.encode: Encode = partial(_write_part, self._folder, run.id)

    def write(self, connection: Connection, encoded: Sequence[EncodedResults]) -> None:
        written = [part for each in encoded for part in each.rows]
        parts.record_parts(connection, self._run.id, written, from_model=False)
        for each in encoded:
            mark_failures(connection, self._run.id, each.failures)

    def replace_steps(self, connection: Connection, steps: Results) -> None:
        parts.record_parts(connection, self._run.id, self.encode(steps).rows, from_model=True)

    def read(
        self,
        connection: Connection,
        sentences: Sequence[int],
        names: Collection[str],
        levels: int | None = None,
    ) -> Results:
        from attnflow.db.files.reading import read_results

        return read_results(self._database, self._folder, self._run, sentences, names, levels)


def store_of(database: Database, run: RunSpec) -> Store:
    return (FileStore if run.in_files else TableStore)(database, run)


def read_heads(
    database: Database, connection: Connection, run: RunSpec, index: int, names: Collection[str]
) -> Results:
    """One sentence's results for `run.heads`, which may be fewer than those that are stored."""
    found = store_of(database, run).read(connection, [index], names).tables
    return Results(
        {name: table.filter(np.isin(table["head"], run.heads)) for name, table in found.items()}
    )


def read_measures(
    database: Database, connection: Connection, run: RunSpec, sentences: Sequence[int]
) -> Measures:
    spec, names = run.network, ["layers"]
    names += ["layer_heads"] if run.settings.joint else []
    names += ["token_flows"] if spec.keeps_token_flows else []
    names += ["token_scores"] if spec.word_scores else []
    results = store_of(database, run).read(connection, sentences, names, 1 + first_key_level(spec))
    return Measures(spec, Texts.read(connection, database, run, sentences), results)


def _write_part(folder: Folder, run_id: int, results: Results) -> EncodedResults:
    return EncodedResults([parts.write_part(folder, run_id, results)], results.failures)
