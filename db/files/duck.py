"""A DuckDB for one query: bounded in memory, read-only, and ended by Ctrl-C."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow
from duckdb import DuckDBPyConnection

from attnflow.db.schema import views
from attnflow.errors import QueryError, first_line
from attnflow.helpers.machine import usable_cores

_ROWS_AT_ONCE = 10_000
_MEBIBYTES, _MEBIBYTES_A_CORE = 1536, 256  # Past that, DuckDB spills to the temporary folder.
_POLL_SECONDS = 0.1


@contextmanager
def connected() -> Iterator[DuckDBPyConnection]:
    """Within the block, DuckDB's errors are raised as `QueryError`."""
    cores = usable_cores()
    config: dict[str, Any] = {
        "threads": cores,
        "memory_limit": f"{_MEBIBYTES + _MEBIBYTES_A_CORE * cores}MiB",
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
    }
    with (
        TemporaryDirectory(prefix="attnflow-") as spill,
        duckdb.connect(config=config | {"temp_directory": spill}) as duck,
    ):
        # As in the databases, 1 / 2 is 0. As in SQLite, x / 0 is NULL.
        duck.execute("SET integer_division = true; SET ieee_floating_point_ops = false")
        duck.execute("SET error_on_division_by_zero = false")
        duck.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        try:
            yield duck
        except duckdb.Error as error:
            raise _failure(error) from error


def require_select(duck: DuckDBPyConnection, statement: str) -> None:
    """EXPLAIN ANALYZE would carry out any statement, so it is that one which must be a SELECT."""
    if re.match(r"\s*show\b", statement, re.IGNORECASE):  # It would list none.
        raise QueryError(f"There is no SHOW here. {views.LISTED}")
    explained = re.sub(r"^\s*explain(\s+analy[sz]e)?\s", "", statement, flags=re.IGNORECASE)
    if [each.type for each in duck.extract_statements(explained)] != [duckdb.StatementType.SELECT]:
        raise QueryError("A query can only read; use one SELECT.")


def confine(duck: DuckDBPyConnection, paths: Sequence[str]) -> None:
    """From now on it can open only these files."""
    duck.execute("SET allowed_paths = ?", [paths])
    duck.execute("SET enable_external_access = false; SET lock_configuration = true")


@contextmanager
def streamed(duck: DuckDBPyConnection, statement: str) -> Iterator[pyarrow.RecordBatchReader]:
    """DuckDB does not look for Ctrl-C while it makes a batch, so another thread waits for those."""

    def wait_for(step: Callable[[], Any]) -> Any:
        future = thread.submit(step)
        try:
            while not wait([future], _POLL_SECONDS).done:  # With Polars, no signal ends a wait.
                pass
            return future.result()
        except KeyboardInterrupt:
            while not wait([future], _POLL_SECONDS).done:  # One that comes too early is forgotten.
                duck.interrupt()
            raise
        except (OSError, pyarrow.ArrowException) as error:  # After the first rows.
            raise _failure(error) from error

    def batches() -> Iterator[pyarrow.RecordBatch]:
        while (batch := wait_for(next_batch)) is not None:
            yield batch

    def next_batch() -> pyarrow.RecordBatch | None:
        if (batch := next(rows, None)) is None:
            return None
        columns = map(pyarrow.Array.cast, batch.columns, schema.types)
        return pyarrow.record_batch([*columns], schema=schema)

    with ThreadPoolExecutor(1) as thread:
        reader = wait_for(lambda: duck.sql(statement).to_arrow_reader(_ROWS_AT_ONCE))
        rows, schema = iter(reader), pyarrow.schema(map(_plain, reader.schema))
        yield pyarrow.RecordBatchReader.from_batches(schema, batches())


def _plain(field: pyarrow.Field) -> pyarrow.Field:
    """DuckDB gives decimals for a sum of integers, and for a literal such as 0.5."""
    if not pyarrow.types.is_decimal(field.type):
        return field
    return field.with_type(pyarrow.float64() if field.type.scale else pyarrow.int64())


def _failure(error: Exception) -> QueryError:
    cause, hint = first_line(error).rstrip("!"), ""
    if cause.startswith("Permission Error"):
        cause, hint = "it may read only the views, and no file", views.LISTED
    elif cause.startswith("Catalog Error: Table"):
        hint = views.LISTED
    elif cause.startswith(("Out of Memory", "IO Error")):
        hint = "A large query needs room in the temporary folder, which TMPDIR chooses."
    return QueryError(f"The query failed: {cause}. {hint}".rstrip())
