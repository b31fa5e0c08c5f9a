"""SQL on a database with files: DuckDB, in memory, with the views that a statement names.

A view's rows are those of its Parquet files, and those of the sentences that are not filed yet.
The latter go through Python a group at a time, into tables that DuckDB may spill to disk.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product

import duckdb
import pyarrow
from sqlalchemy import Connection, select

from attnflow.core.results import Results
from attnflow.db.arrow import from_rows
from attnflow.db.database import Database
from attnflow.db.files import layout
from attnflow.db.files.duck import confine, connected, require_select, streamed
from attnflow.db.files.folder import Folder, Written, despite_filing
from attnflow.db.files.rows import Unfiled, chosen, finished_rows, with_results
from attnflow.db.runs import RunSpec, Scope, all_runs
from attnflow.db.schema import tables, views
from attnflow.db.schema.dialects import literal
from attnflow.errors import FilesError, QueryError

_ROWS_AT_ONCE = 10_000
_ALWAYS_CHECKED_BYTES = 256 << 20  # Their checksums take a tenth of a second.


@contextmanager
def query_files(
    database: Database, folder: Folder, statement: str, scope: Scope | None = None
) -> Iterator[pyarrow.RecordBatchReader]:
    """Run one SELECT, which can open the database's own files and no others."""
    folder.require()
    with ExitStack() as stack:
        start = partial(_query_once, database, folder, statement, scope)
        yield despite_filing(lambda: stack.enter_context(start()))


@contextmanager
def _query_once(
    database: Database, folder: Folder, statement: str, scope: Scope | None
) -> Iterator[pyarrow.RecordBatchReader]:
    with connected() as duck:
        require_select(duck, statement)
        named = views.named_in(statement)
        definitions = {view: layout.definition(view) for view in named}
        all_sql = " ".join([statement, *definitions.values()])
        needed = {*re.findall(r"files\.(\w+)", all_sql)} & {*layout.FILED, *layout.IN_DATABASE}
        # `word_flows` reads only the words of finished sentences.
        sources = _Sources(database, folder, duck, scope, needed, named & {*layout.TEXTS})
        files = sources.load()
        for view, definition in definitions.items():
            duck.execute(f"CREATE VIEW {view} AS {definition}")
        confine(duck, [str(folder.path / file.path) for file in files])
        try:
            with streamed(duck, statement) as reader:
                yield reader
        except (QueryError, duckdb.Error):
            _require_still_there(database, folder, files)
            raise


def _require_still_there(database: Database, folder: Folder, files: Sequence[Written]) -> None:
    """A file may have gone since it was checked."""
    for file in files:
        try:
            folder.checked(file)
        except FilesError as error:
            with database.read() as connection:
                if connection.scalar(select(tables.files.c.path).filter_by(path=file.path)):
                    raise
            raise FilesError(
                f"{file.path} was removed during the query, since its run was deleted, or ended "
                "and had its small files merged. Repeat the query."
            ) from error


class _Sources:
    """Makes a view in DuckDB's schema `files` for each of some names in `layout`."""

    def __init__(
        self,
        database: Database,
        folder: Folder,
        duck: duckdb.DuckDBPyConnection,
        scope: Scope | None,
        names: Collection[str],
        of_unfinished: Collection[str],
    ) -> None:
        self._database, self._folder, self._duck, self._scope = database, folder, duck, scope
        self._names, self._of_unfinished = names, of_unfinished
        self._filed = [name for name in names if name in layout.FILED]
        self._chosen = chosen(scope and scope.sentences)
        self._held: set[str] = set()  # The names that have rows besides their files.

    def load(self) -> list[Written]:
        """Returns the files. All is as the database had it at one moment."""
        self._duck.execute("CREATE SCHEMA unfiled")
        with self._database.read(snapshot=True) as connection:
            runs = self._runs(connection) if self._filed else []
            # The parts come first, since workers keep removing them.
            unfiled = [group for run in runs for group in self._unfiled(connection, run)]
            files = {name: self._files(connection, name) for name in self._names}
            for name in {*self._names} & {*layout.IN_DATABASE}:
                self._hold(name, self._rows_in_database(connection, name))
            for group, name in product(unfiled, self._filed):
                self._hold(name, group.rows(name))
            if self._of_unfinished and not (self._scope and self._scope.only_done):
                for run in runs:
                    self._hold_unfinished(connection, run)
        every = [file for each in files.values() for file in each]
        are_few = sum(file.n_bytes for file in every) <= _ALWAYS_CHECKED_BYTES
        for file in every:
            self._folder.checked(file, thoroughly=are_few)
        self._duck.execute("CREATE SCHEMA files")
        for name in self._names:
            self._define(name, [str(self._folder.path / file.path) for file in files[name]])
        return every

    def _runs(self, connection: Connection) -> list[RunSpec]:
        return [self._scope.run] if self._scope else all_runs(connection)

    def _files(self, connection: Connection, name: str) -> list[Written]:
        files = tables.files
        listed = select(*files.c[*Written._fields]).filter_by(holds=name)
        if self._scope:
            listed = listed.filter_by(run_id=self._scope.run.id)
            if some := self._scope.sentences:
                listed = listed.where(files.c.last >= min(some), files.c.first <= max(some))
        rows = connection.execute(listed.order_by(files.c.run_id, files.c.first))
        return [Written(*row) for row in rows]

    def _unfiled(self, connection: Connection, run: RunSpec) -> list[Unfiled]:
        rows = finished_rows(connection, run.id, *self._chosen)
        return with_results(self._database, self._folder, connection, run, rows) if rows else []

    def _hold_unfinished(self, connection: Connection, run: RunSpec) -> None:
        for indices in self._unfinished(connection, run):
            group = Unfiled(self._database, connection, run, indices, Results())
            for name in self._of_unfinished:
                self._hold(name, group.rows(name))

    def _unfinished(self, connection: Connection, run: RunSpec) -> Iterator[Sequence[int]]:
        """The failed and the pending sentences, each found by its index."""
        sentences, batches = tables.sentences, tables.batches
        waiting = sentences.c.batch_id.in_(select(batches.c.id).filter_by(run_id=run.id))
        for condition in ((sentences.c.run_id == run.id) & tables.FAILED, waiting):
            these = select(sentences.c.sentence).where(condition, *self._chosen)
            indices = sorted(connection.scalars(these))
            for start in range(0, len(indices), _ROWS_AT_ONCE):
                yield indices[start : start + _ROWS_AT_ONCE]

    def _rows_in_database(self, connection: Connection, view: str) -> Iterator[pyarrow.Table]:
        types = views.view(view).columns
        listed = (f"CAST({name} AS TEXT)" if kind is str else name for name, kind in types.items())
        conditions = [f"run = {literal(self._scope.run.name)}"] if self._scope else []
        conditions += [each.text for each in self._chosen if "sentence" in types]
        statement = (
            f"SELECT {', '.join(listed)} FROM {view} WHERE {' AND '.join(conditions) or 'TRUE'}"
        )
        options = {"yield_per": _ROWS_AT_ONCE, "no_parameters": True}
        for rows in connection.exec_driver_sql(statement, execution_options=options).partitions(
            _ROWS_AT_ONCE
        ):
            yield from_rows(types, rows)

    def _hold(self, name: str, rows: Iterable[pyarrow.Table]) -> None:
        for table in rows:
            self._create(name)
            self._duck.register("arriving", table)
            self._duck.execute(f"INSERT INTO unfiled.{name} BY NAME SELECT * FROM arriving")
            self._duck.unregister("arriving")

    def _create(self, name: str) -> None:
        if name not in self._held:
            self._held.add(name)
            self._duck.from_arrow(layout.schema_of(name).empty_table()).create(f"unfiled.{name}")

    def _define(self, name: str, paths: Sequence[str]) -> None:
        sources = []
        if paths:
            listed = ", ".join(map(literal, paths))
            sources.append(f"SELECT * FROM read_parquet([{listed}], hive_partitioning = false)")
        else:
            self._create(name)
        if name in self._held:
            sources.append(f"SELECT * FROM unfiled.{name}")
        self._duck.execute(f"CREATE VIEW files.{name} AS {' UNION ALL '.join(sources)}")
