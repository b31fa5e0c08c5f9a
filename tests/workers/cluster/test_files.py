"""Real workers on a database with files."""

import signal
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.files import assert_holds_exactly, files_in
from support.results import EVERYTHING, assert_same_rows
from support.servers import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, tiny):
    """The workers start before the database has been given its folder."""
    with Cluster(tmp_path_factory.mktemp("cluster"), postgres.new_database()) as started:
        started.environment["FILE_EACH_BATCH"] = "1"
        started.start_worker("gpu"), started.start_worker("cpu")
        started.files = started.folder / "flows"
        started.submit(["Hi"], tiny, files=started.files).wait(240)
        yield started


def assert_ends_well(cluster, run, reference):
    cluster.assert_finishes(run, reference)
    assert_holds_exactly(cluster.files, run)


def test_a_worker_is_killed_while_it_files(cluster, corpus, tiny, reference):
    with cluster.holding("filing") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        cluster.workers["cpu"].kill()
    cluster.start_worker("cpu")
    assert_ends_well(cluster, run, reference)
    assert not files_in(cluster.files / "_incoming")


def test_a_worker_that_wakes_after_the_run_is_done_adds_nothing(cluster, corpus, tiny, reference):
    sleeper = cluster.workers["cpu"]
    with cluster.holding("cpu") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        sleeper.signal(signal.SIGSTOP)
    cluster.start_worker("cpu")
    run.wait(120)
    sleeper.signal(signal.SIGCONT)
    sleeper.popen.terminate()
    assert sleeper.popen.wait(60) == 0
    assert_ends_well(cluster, run, reference)


def test_workers_wait_for_a_lost_mount_and_say_so(cluster, corpus, tiny, reference):
    with cluster.holding("cpu") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        cluster.files.rename(away := Path("away").resolve())
    wait_until(lambda: "Mount the folder" in " ".join(run.status().waiting_for), 60)
    away.rename(cluster.files)
    assert_ends_well(cluster, run, reference)
    assert_same_rows(run, reference, ["word_summary"])


def test_a_run_whose_last_sentence_fails_on_the_gpu_ends_too(cluster, tiny):
    (poison := cluster.folder / "poison-gpu").write_text("0 memory")
    status = cluster.submit(["Hi"], tiny).wait(120)
    poison.unlink()
    assert (status.state, status.failed) == ("done", 1)
