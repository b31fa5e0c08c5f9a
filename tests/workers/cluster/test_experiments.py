"""Knockouts on the workers: a hidden child run, steered through its parent."""

import pytest

import attnflow
from support.cluster import Cluster
from support.corpora import sentences
from support.results import assert_same_rows, select
from support.servers import wait_until

CORPUS = sentences(150, longest=12)


@pytest.fixture
def pair(reviewer, db, tmp_path):
    """A cluster with no workers, a finished run in its database, and the same run elsewhere."""
    options = {"model": reviewer, "preset": "explain", "name": "reviews"}
    reference = attnflow.run(CORPUS, "reference.db", **options)
    attnflow.run(CORPUS, db, **options)
    with Cluster(tmp_path, db) as cluster:
        yield cluster, attnflow.load("reviews", db, cluster.redis.url), reference


def test_a_gpu_worker_alone_gives_one_machines_rows_whatever_is_killed_or_cancelled(pair, cli):
    cluster, run, reference = pair
    servers = ("--db", cluster.db, "--broker", cluster.redis.url)
    for _ in range(2):  # The second finds the first under way.
        status, out, err = cli("knockout", "reviews", "--submit", *servers)
        assert (status, out, "No gpu worker" in err, "No cpu worker" in err) == (0, "", True, False)
    run.knockout("heads", top=2, sample=20, submit=True)
    assert [each.total for each in run.status().experiments] == [150, 20]
    with pytest.raises(attnflow.RunConflictError, match="--top 10"):
        run.knockout(top=3, submit=True)
    for view, rows in (("runs", 1), ("sentences", 150), ("head_summary", 1)):
        assert select(cluster.db, f"SELECT count(*) FROM {view}") == [(rows,)]
    assert [each.name for each in attnflow.list_runs(cluster.db)] == ["reviews"]

    (hold := cluster.folder / "hold-gpu").touch()
    worker = cluster.start_worker("gpu")
    wait_until(lambda: list(cluster.folder.glob("held-gpu-*")), 120)
    run.cancel()
    with pytest.raises(attnflow.RunStoppedError, match="knockout route"):
        run.wait(5)
    assert run.retry() == 0
    worker.kill(), hold.unlink()
    cluster.start_worker("gpu")
    assert run.wait(120).unfinished == []

    expected = reference.knockout()
    reference.knockout("heads", top=2, sample=20)
    assert_same_rows(run, reference, ["knockouts"])
    means = f"{expected.to_list()[0]['effect']:.3f} ±"
    assert means in cli("knockout", "reviews", "--submit", *servers).out
    run.delete()
    for table in ("runs", "sentences", "batches", "knockouts"):
        assert select(cluster.db, f"SELECT count(*) FROM attnflow_{table}") == [(0,)]
