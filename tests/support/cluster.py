"""Real Celery workers, on a real Redis."""

import itertools
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import attnflow
from support.results import assert_same_rows, select
from support.servers import PASSWORD, RedisServer, wait_until

ATTNFLOW = [sys.executable, "-m", "attnflow"]
_numbers = itertools.count()


class Process:
    """A command in a session of its own, with its output in a file."""

    def __init__(self, command, folder, environment):
        self.log = folder / f"process-{next(_numbers)}.log"
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def alive(self):
        return self.popen.poll() is None

    def family(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        if self.alive:
            self.signal(signal.SIGKILL)
        self.popen.wait()

    def says(self, text):
        return text in self.log.read_text()

    def printed_address(self, what):
        """That of the Explorer or Flower, with its secret, and with no slash at the end."""
        printed = re.compile(rf"{what}: (http://\S+?)/?\n")
        return wait_until(lambda: printed.search(self.log.read_text()), 180)[1]


class Cluster:
    def __init__(self, folder, db, redis=None):
        self.folder, self.db = Path(folder), str(db)
        self._own_redis = redis is None
        self.redis = redis or RedisServer()
        self.processes = []
        self.workers = {}
        tests = str(Path(__file__).parents[1])
        self.environment = {
            **os.environ,
            "ATTNFLOW_DB": self.db,
            "ATTNFLOW_BROKER": self.redis.url,
            "ATTNFLOW_DEVICE": "cpu",
            "PYTHONPATH": os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")])),
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
        if self._own_redis:
            self.redis.stop()
        logs = "".join(process.log.read_text() for process in self.processes)
        if error[0] or "pytest" in sys.modules:
            print(logs[-20_000:])
        assert PASSWORD not in logs

    def start(self, *command, **environment):
        self.processes.append(Process(command, self.folder, self.environment | environment))
        return self.processes[-1]

    def start_worker(self, kind, concurrency=1):
        """Plain Celery, with `support.faults` in it."""
        options = (
            f"-Q attnflow.{kind} -c {concurrency} -n {kind}{next(_numbers)}@test --include "
            "support.faults"
        )
        command = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "attnflow.workers",
            "worker",
            *options.split(),
        ]
        self.workers[kind] = self.start(*command, "--without-mingle", "--without-gossip")
        return self.workers[kind]

    def warm_up(self, model):
        self.start_worker("gpu"), self.start_worker("cpu")
        self.submit(["Hi"], model).wait(240)
        return self

    def submit(self, corpus, model, **options):
        options = {"name": f"run-{next(_numbers)}", "batch_tokens": 200, **options}
        return attnflow.submit(corpus, self.db, self.redis.url, model=model, **options)

    def tensor_keys(self):
        return self.redis.client.keys("attnflow:*:tensor:*")

    @contextmanager
    def holding(self, stage):
        """Keeps jobs waiting in a stage. Gives a function that waits for one, for its pid."""
        for old in self.folder.glob(f"held-{stage}-*"):
            old.unlink()
        (self.folder / f"hold-{stage}").touch()
        try:
            yield lambda: int(
                wait_until(lambda: next(self.folder.glob(f"held-{stage}-*"), None), 120).name.split(
                    "-"
                )[-1]
            )
        finally:
            (self.folder / f"hold-{stage}").unlink()

    def assert_recovers(self, run, reference):
        """Work resumes within a minute, and ends with every result exactly once."""
        before = run.status().done
        assert before < reference.status().done, "The run ended before the fault"
        wait_until(lambda: run.status().done > before, 60, "work to resume")
        self.assert_finishes(run, reference)

    def assert_finishes(self, run, reference, **which):
        status = run.wait(120)
        assert (status.done, status.failed) == (reference.status().done, 0)
        assert_same_rows(run, reference, **which)
        assert select(self.db, "SELECT count(*) FROM attnflow_jobs") == [(0,)]
        wait_until(lambda: not self.tensor_keys(), 10, "the tensors to go")
