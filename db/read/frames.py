"""One run's rows of a view, in order and with the same types from either database."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import select

from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.options.wording import head_name
from attnflow.db.columns import among, as_type
from attnflow.db.database import Database
from attnflow.db.ingest import end_of
from attnflow.db.provenance import read_provenance
from attnflow.db.read.needs import missing_option
from attnflow.db.read.query import query, query_table
from attnflow.db.read.status import read_status
from attnflow.db.runs import RunSpec, Scope
from attnflow.db.schema import views
from attnflow.db.schema.dialects import literal
from attnflow.db.schema.tables import SERIES, sentences
from attnflow.errors import QueryError, SettingsError

if TYPE_CHECKING:
    import pyarrow

    from attnflow.db.memory import MemoryStore

# Each query reads this many sentences, so that none sorts much or holds the database for long.
_SENTENCES_AT_ONCE = 200
_OF_REAL_HEADS = ("layer_head_flows", "layer_head_scores", "knockouts", "patches", "token_patches")

Numbers = int | str | Iterable[int] | None


class Frame:
    def __init__(
        self, database: Database, run: RunSpec, view: str, heads: Numbers, levels: Numbers
    ) -> None:
        """`levels` filters by layer in a view that has layers."""
        if view not in views.NAMES:
            raise QueryError(f"There is no view {view!r}; the views are {', '.join(views.NAMES)}.")
        self.database, self.run, self.view = database, run, view
        self.types = views.view(view).columns
        self._filters = f"run = {literal(run.name)}"
        self.heads = self._filter(
            "head", heads, range(run.n_heads) if view in _OF_REAL_HEADS else run.heads
        )
        depth = "layer" if "layer" in self.types else "level"
        n_levels = 1 if levels is not None and run.settings.store == "inputs" else run.n_layers + 1
        self.levels = self._filter(
            depth, levels, range(n_levels if depth == "level" else run.n_layers)
        )
        with database.read() as connection:
            # Read before any row, so the rows include every sentence that it counts as done.
            self.status = read_status(connection, run.id)
            self.provenance = read_provenance(connection, run.id)

    def chunks(self) -> Iterator[list[Sequence[Any]]]:
        """Some thousands of rows at a time, as a list of columns."""
        for statement, scope in self._queries():
            with query(self.database, statement, scope) as rows:
                for chunk in rows.chunks:
                    yield list(map(as_type, zip(*chunk, strict=True), self.types.values()))

    def tables(self) -> Iterator["pyarrow.Table"]:
        """The same rows, for Arrow.

        A database takes a step for each number of a series. So whole series are read instead, and
        the view runs on them in memory.
        """
        import pyarrow

        from attnflow.db.arrow import arrow_schema
        from attnflow.db.memory import names_in

        schema = arrow_schema(self.types)
        if self.run.in_files:
            yield from (query_table(self.database, *each).cast(schema) for each in self._queries())
            return
        has_series = "sentence" in self.types and names_in(self.view) & SERIES.keys()
        if not has_series or missing_option(self.run.network, self.view):
            yield from (pyarrow.table(columns, schema=schema) for columns in self.chunks())
            return
        rest = f"WHERE {self._filters} ORDER BY {views.view(self.view).key}"
        for chosen in self._sentences(state="done"):
            yield self._in_memory(chosen).select(self.view, "*", rest).cast(schema)

    def _sentences(self, **only: str) -> Iterator[list[int]]:
        """In parts whose results fit well in memory."""
        from attnflow.db.measures import split_by_memory

        these = select(*sentences.c["sentence", "n_tokens"]).filter_by(run_id=self.run.id, **only)
        last = -1
        while True:
            with self.database.read() as connection:
                following = these.where(sentences.c.sentence > last).order_by(sentences.c.sentence)
                sizes = connection.execute(following.limit(10 * _SENTENCES_AT_ONCE)).all()
            if not sizes:
                return
            yield from split_by_memory(self.run, sizes, edges=self.view == "edge_flows")
            last = sizes[-1].sentence

    def _in_memory(self, chosen: list[int]) -> "MemoryStore":
        from attnflow.db.memory import read_into_memory

        heads = None if self.view in _OF_REAL_HEADS else self.heads
        wanted = self.view, heads, max(self.levels) + 1 if self.levels else None
        with self.database.read(snapshot=True) as connection:
            return read_into_memory(self.database, connection, self.run, chosen, *wanted)

    def rows(self) -> Iterator[Sequence[Any]]:
        for columns in self.chunks():
            yield from zip(*columns, strict=True)

    def _queries(self) -> Iterator[tuple[str, Scope]]:
        """Together they give the rows, in order."""
        start = f"SELECT * FROM {self.view} WHERE {self._filters}"
        order = f"ORDER BY {views.view(self.view).key}"
        if "sentence" not in self.types:
            yield f"{start} {order}", Scope(self.run)
        elif self.run.in_files:
            for some in self._sentences():
                these = f"sentence BETWEEN {some[0]} AND {some[-1]}"
                yield f"{start} AND {these} {order}", Scope(self.run, some)
        else:
            with self.database.read() as connection:
                total = end_of(connection, self.run.id, {}).stop
            # A list, not a range: a database carries an equality through joins and groupings.
            for first in range(0, total, _SENTENCES_AT_ONCE):
                listed = among(range(first, first + _SENTENCES_AT_ONCE)).text
                yield f"{start} AND {listed} {order}", Scope(self.run)

    def _filter(self, column: str, numbers: Numbers, present: Sequence[int]) -> list[int] | None:
        if numbers is None:
            return None
        if column not in self.types:
            raise SettingsError(
                f"The view {self.view} has no {column} to filter by; choose another --view."
            )
        parts = numbers.split(",") if isinstance(numbers, str) else numbers
        wanted = [str(part).strip() for part in (parts if isinstance(parts, Iterable) else [parts])]
        known = list(map(str, present))
        for part in wanted or ["[]"]:
            if part not in known:
                if known == ["-1"]:
                    name = head_name(self.run.settings, MEAN_HEAD)
                    raise SettingsError(f"This view has only {name}; leave out --head.")
                if column == "level" and known == ["0"]:
                    raise SettingsError(
                        f"The run has no level {part}: --store inputs kept only level 0."
                    )
                raise SettingsError(
                    f"The run has no {column} {part}; --{column} is from {', '.join(known)}."
                )
        self._filters += f" AND {column} IN ({', '.join(wanted)})"
        return list(map(int, wanted))
