"""Real commands and servers. The servers are those of the tests, but write through to the disk."""

import os
import subprocess
import sys
import tempfile
import time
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
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        output.seek(0), errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
        peak = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        return Finished(seconds, peak, output.read())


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
