import os
import signal
from contextlib import suppress

import psutil
import pytest

from support.cluster import Cluster
from support.results import EVERYTHING, assert_same_rows, select
from support.servers import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, tiny):
    with Cluster(tmp_path_factory.mktemp("cluster"), postgres.new_database()) as started:
        yield started.warm_up(tiny)


@pytest.mark.parametrize(("kind", "stage"), [("gpu", "upload"), ("cpu", "cpu")])
def test_a_worker_is_killed(cluster, corpus, tiny, reference, kind, stage):
    with cluster.holding(stage) as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        cluster.workers[kind].kill()
    cluster.start_worker(kind)
    cluster.assert_recovers(run, reference)


def test_a_pool_child_is_killed(cluster, corpus, tiny, reference):
    with cluster.holding("cpu") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        os.kill(held(), signal.SIGKILL)
    cluster.assert_recovers(run, reference)
    assert cluster.workers["cpu"].alive


def test_a_worker_paused_past_its_lease_writes_nothing_when_it_wakes(
    cluster, corpus, tiny, reference
):
    sleeper = cluster.workers["cpu"]
    with cluster.holding("cpu") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        sleeper.signal(signal.SIGSTOP)
    stand_in = cluster.start_worker("cpu")
    cluster.assert_recovers(run, reference)
    stand_in.popen.terminate()
    assert stand_in.popen.wait(60) == 0
    cluster.workers["cpu"] = sleeper
    sleeper.signal(signal.SIGCONT)
    cluster.assert_finishes(cluster.submit(corpus, tiny, **EVERYTHING), reference)
    assert_same_rows(run, reference)


@pytest.mark.parametrize(
    ("stage", "how", "reason"),
    [
        ("cpu", "kill", "died or hung while solving"),
        ("cpu", "memory", "out of memory"),
        ("gpu", "memory", "out of memory"),
        ("gpu", "kill", "died or hung while computing"),
    ],
)
def test_a_poisonous_sentence_fails_alone_until_it_is_retried(
    cluster, corpus, tiny, stage, how, reason
):
    poison = cluster.folder / f"poison-{stage}"
    poison.write_text(f"5 {how}")
    run = cluster.submit(corpus[:8], tiny, heads="0,1")
    try:
        status = run.wait(300)
    finally:
        poison.unlink()
    assert [(failure.sentence, reason in failure.error) for failure in status.failures] == [
        (5, True)
    ]
    assert run.to_pandas().sentence.tolist() == [
        index for index in range(8) for _ in "01" if index != 5
    ]
    wait_until(lambda: not cluster.tensor_keys(), 10)
    assert run.retry() == 1
    assert (run.wait(120).done, len(run.to_pandas())) == (8, 16)
    assert select(cluster.db, f"SELECT count(error) FROM sentences WHERE run = '{run.name}'") == [
        (0,)
    ]


def test_a_broken_device_restarts_its_process_and_blames_no_sentence(
    cluster, corpus, tiny, reference
):
    (cluster.folder / "break-device").touch()
    cluster.assert_finishes(cluster.submit(corpus, tiny, **EVERYTHING), reference)
    assert cluster.workers["gpu"].says("no longer works in this process")


def test_a_tensor_that_is_always_the_wrong_size_is_given_up(cluster, tiny):
    (spoil := cluster.folder / "spoil-tensors").touch()
    try:
        status = cluster.submit(["Hi", "Dogs bark!"], tiny, heads=0).wait(120)
    finally:
        spoil.unlink()
    assert [f.error for f in status.failures] == [
        f"its tensor had {12 * n * n - 4} bytes, not {12 * n * n} (tried 3 times alone)"
        for n in (3, 5)
    ]


def test_sigterm_takes_back_a_job_that_would_not_end(cluster, tiny):
    (cluster.folder / "heed-halt").touch()
    with cluster.holding("cpu") as held:
        run = cluster.submit(["Hi"], tiny, heads=0)
        held()
        cluster.workers["cpu"].popen.terminate()
        assert cluster.workers["cpu"].popen.wait(60) == 0
    assert select(cluster.db, "SELECT failures, lease_until FROM attnflow_jobs") == [(0, None)]
    cluster.start_worker("cpu")
    assert run.wait(120).done == 1


def test_a_pool_process_killed_as_its_worker_starts_is_replaced(tmp_path):
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        cluster.redis.stop()  # The worker's start cannot end without it.
        worker = cluster.start_worker("cpu")

        def pool():
            with suppress(psutil.Error):
                return [each for each in worker.family() if "spawn_main" in str(each.cmdline())]

        (first,) = wait_until(pool, 120)
        first.kill()
        cluster.redis.start()
        wait_until(lambda: not worker.alive or {*(pool() or ())} - {first}, 120)
        assert worker.alive
