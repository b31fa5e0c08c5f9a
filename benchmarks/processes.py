"""Real commands and servers. The servers are those of the tests, but write through to the disk."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import psycopg

from attnflow.db.database import Database
from benchmarks import ROOT
from support.cluster import Cluster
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
            connection.exec_driver_sql("VACUUM ANALYZE")


def cpu_seconds(cluster: Cluster, *names: str) -> dict[str, float]:
    """What each part has used so far, with its child processes. `names` are the workers'."""
    with psycopg.connect(cluster.db) as connection:
        postgres = psutil.Process(connection.info.backend_pid).ppid()
    parts = {name: each.popen.pid for name, each in zip(names, cluster.processes, strict=True)}
    parts["Redis"] = cluster.redis.process.pid
    seconds = defaultdict(float)
    for name, pid in {**parts, "PostgreSQL": postgres}.items():
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds[name] += sum(process.cpu_times()[:4])
    return seconds
