"""A scheduler restarts a worker, or reports it, by its exit status."""

import signal
import sys

import pytest

from attnflow.db.database import Database
from support.cluster import ATTNFLOW, Cluster
from support.servers import wait_until

WORKER = ["worker", "cpu", "--concurrency", 1]
PLAIN_CELERY = ["-A", "attnflow.workers", "worker", "-Q", "attnflow.cpu", "-c", 1]
FAILING = """
import errno
from unittest.mock import Mock
from celery.worker.consumer import Consumer
from {} import main
from attnflow.workers.cluster.main_process import MainProcess
{} = Mock(side_effect={})
main()
"""


@pytest.mark.parametrize(
    ("program", "arguments"), [("attnflow.cli", WORKER), ("celery.__main__", PLAIN_CELERY)]
)
@pytest.mark.parametrize(
    ("step", "error", "cause"),
    [
        ("MainProcess.start", "ValueError('a surprise')", "a surprise"),
        ("Consumer.connect", "OSError(errno.EMFILE, 'no more')", "Too many open files"),
    ],
)
def test_a_worker_that_dies_while_starting_fails_with_the_cause(
    tmp_path, program, arguments, step, error, cause
):
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        worker = cluster.start(
            sys.executable, "-c", FAILING.format(program, step, error), *arguments
        )
        assert worker.popen.wait(120) == 1
        assert worker.says(cause)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_starts_beside_a_stray_file_and_ends_well_when_told_to(tmp_path, stop):
    with Database(tmp_path / "flows.db") as database:
        folder = tmp_path / "store" / f"attnflow-{database.create().uuid}"
    folder.mkdir(parents=True)
    stray, orphan = folder / "notes.tensor", folder / "1.1.0123abcd_0.tensor"
    stray.touch(), orphan.touch()
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        worker = cluster.start(*ATTNFLOW, *WORKER, "--tensor-store", folder.parent)
        wait_until(lambda: worker.says(" serves ") or not worker.alive, 120)
        assert (worker.alive, stray.exists(), orphan.exists()) == (True, True, False)
        worker.popen.send_signal(stop)
        assert worker.popen.wait(60) == 0
