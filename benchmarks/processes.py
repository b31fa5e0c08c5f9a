"""Real commands and servers. The servers are those of the tests, but write through to the disk."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from attnflow.db.database import Database
from benchmarks import ROOT
from support.servers import PostgresServer

DATABASES = ("SQLite", "PostgreSQL")


class Finished(NamedTuple):
    seconds: float
    peak_mib: int
    output: str


def python(*arguments: object) -> Finished:
    """Run a module to its end, start-up included."""
    command = [sys.executable, "-m", *map(str, arguments)]
    timed = [sys.executable, "-m", "benchmarks.timed", *command]
    done = subprocess.run(timed, cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, peak = figures.split()
    return Finished(float(seconds), int(peak), output)


def attnflow_command(*arguments: object) -> Finished:
    return python("attnflow", *arguments)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="attnflow-bench-") as folder:
        yield Path(folder)


@contextmanager
def empty_database(kind: str) -> Iterator[str]:
    if kind == "SQLite":
        with scratch() as folder:
            yield str(folder / "flows.db")
        return
    server = PostgresServer(durable=True)
    try:
        yield server.new_database()
    finally:
        server.remove()


def analyse(database: Database) -> None:
    """What PostgreSQL's autovacuum does by itself within a minute."""
    with database.backend.engine.connect() as connection:
        if connection.dialect.name == "postgresql":
            connection.execution_options(isolation_level="AUTOCOMMIT")
            connection.exec_driver_sql("VACUUM ANALYZE")
