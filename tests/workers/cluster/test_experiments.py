"""Experiments on the workers: a hidden child run, steered through its parent."""

import json
from dataclasses import replace

import pytest

import attnflow
from attnflow.attention.sources import ModelSource
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec, children_of
from attnflow.workers.local.runner import LocalRunner
from support.cluster import Cluster
from support.corpora import contrasted, sentences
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


def test_replacing_on_the_cluster_leaves_no_old_rows_and_a_cancelled_one_blocks_nothing(pair, cli):
    cluster, run, _ = pair
    run.knockout(sample=3)
    found = run.knockout(top=3, sample=5, replace=True, submit=True)
    assert (found.pending, found.notes[0]) == (5, "Still to be tested: 5 sentences.")
    assert select(cluster.db, "SELECT count(*) FROM knockouts") == [(0,)]
    options = ("--submit", "--json", "--db", cluster.db, "--broker", cluster.redis.url)
    status, out, _ = cli("knockout", "reviews", "--top", 3, "--sample", 5, *options)
    assert (status, json.loads(out)[0]["sentences"]) == (0, 0)
    with pytest.raises(attnflow.WaitTimeoutError, match=r"route --top 3 .* is at 0 of 5"):
        run.wait(0.1)

    run.cancel()
    assert run.knockout(top=4, sample=2).pending == 0
    assert run.wait(5).experiments == []


def test_patches_on_the_cluster_are_one_machines(reviewer, db, tmp_path):
    rows = [{"text": text, "other": text.replace("cat", "mat")} for text in CORPUS[:20]]
    options = {"model": reviewer, "preset": "explain", "name": "reviews"}
    reference = attnflow.run(rows, "reference.db", **options)
    expected = reference.patch("other", steps=2, exact=2)
    attnflow.run(rows, db, **options)
    with Cluster(tmp_path, db) as cluster:
        run = attnflow.load("reviews", db, cluster.redis.url)
        assert run.patch("other", steps=2, exact=2, submit=True).pending == 20
        with pytest.raises(attnflow.RunConflictError, match="--steps 2"):
            run.patch("other", submit=True)
        cluster.start_worker("gpu")
        run.wait(120)
        assert run.patch("other", steps=2, exact=2, submit=True).notes == expected.notes
    assert_same_rows(run, reference, ["counterfactuals", "patches", "token_patches"])


def test_workers_carry_a_circuit_through_its_rounds_unwatched_whatever_is_killed(
    writer, db, tmp_path
):
    rows, asked = contrasted(90), {"edges": (20, 100)}
    reference = attnflow.run(rows, "reference.db", model=writer, name="cats")
    expected = reference.circuit("other", **asked)
    attnflow.run(rows, db, model=writer, name="cats")
    with Cluster(tmp_path, db) as cluster:
        run = attnflow.load("cats", db, cluster.redis.url)
        assert run.circuit("other", edges=7, submit=True).pending
        for anew in (True, False):  # The second finds the first under way.
            assert run.circuit("other", **asked, submit=True, replace=anew).pending == 11
        assert [each.total for each in run.status().experiments] == [90]
        workers = [cluster.start_worker("gpu") for _ in range(2)]
        wait_until(lambda: select(db, "SELECT round FROM attnflow_searches")[0][0] > 1, 120)
        workers[0].kill()
        wait_until(lambda: select(db, "SELECT round FROM attnflow_searches")[0][0] > 4, 120)
        assert len(run.wait(120).experiments) == 1
        assert select(db, "SELECT count(*) FROM circuits") == [(2,)]
        assert run.circuit("other", **asked, submit=True).notes == expected.notes
    assert_same_rows(run, reference, ["circuits", "circuit_edges", "circuit_tests"])


def test_a_circuit_between_two_rounds_can_be_cancelled_and_is_not_forgotten(writer, db, tmp_path):
    attnflow.run(contrasted(8), db, model=writer, name="cats")
    with Cluster(tmp_path, db) as cluster:
        run = attnflow.load("cats", db, cluster.redis.url)

        def end_the_round_as_a_worker_that_then_dies():
            with Database(db) as database, ModelSource("cpu").open(settings, task_head=True) as m:
                *_, child = database.transact(children_of, run._spec.id, write=False)
                LocalRunner(database, RunSpec.from_row(child), m, lambda status: None).work()
            assert run.status().unfinished == []

        settings = replace(run._spec.settings, weights="gradient")
        run.circuit("other", edges=100, submit=True)
        end_the_round_as_a_worker_that_then_dies()
        run.cancel()
        (stopped,) = run.status().unfinished
        assert stopped.state == "cancelled" and "round 1 of" in stopped.run
        run.retry()
        end_the_round_as_a_worker_that_then_dies()
        cluster.start_worker("gpu")
        wait_until(lambda: select(db, "SELECT n_edges FROM circuits"), 120)
