"""The cluster's rules, one transaction at a time."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from sqlalchemy import event

import attnflow
from attnflow.db.columns import WRITER
from attnflow.db.database import Database
from attnflow.db.queue import admission, batches, jobs, patrol, presence
from attnflow.db.results import encode_results, write_results
from support.cluster import Cluster
from support.models import TEXTS
from support.results import execute, ones_for, select


class Desk:
    """A submitted run of one batch, whose GPU job is done."""

    def __init__(self, database, run):
        self.database, self.run = database, run
        self.complete_model_job()

    def do(self, action, *arguments):
        with self.database.write() as connection:
            return action(connection, *arguments)

    def job_ids(self, which="head IS NOT NULL"):
        return [
            row[0]
            for row in select(
                self.database.backend.address,
                f"SELECT id FROM attnflow_jobs WHERE {which} ORDER BY id",
            )
        ]

    def complete_model_job(self):
        for job in self.job_ids("head IS NULL"):
            assert self.do(jobs.complete_model_job, self.claim(job), lambda connection: None)

    def claim(self, job):
        return self.do(jobs.claim, job, "tester")

    def complete(self, claim, solving=np.inf):
        results = ones_for(claim.batch, claim.head, n_layers=1)
        rows = encode_results(self.database.encoder, claim.run_id, results)
        write = partial(write_results, self.database, run_id=claim.run_id, parts=[rows])
        return self.do(jobs.complete, claim, write, solving)

    def expire(self):
        execute(
            self.database.backend.address,
            "UPDATE attnflow_jobs SET lease_until = 5 WHERE lease_until IS NOT NULL",
        )
        self.do(patrol.expire_leases)


@pytest.fixture
def desk_for(db, tmp_path, tiny):
    with Cluster(tmp_path, db) as cluster, Database(db) as database:
        yield lambda texts, **options: Desk(database, cluster.submit(texts, tiny, **options))


@pytest.mark.parametrize(
    ("waiting", "solving", "stage"),
    [("cpu", 60, "solver"), ("cpu", 0, "database"), ("gpu", 60, "model")],
)
def test_the_limit_is_the_stage_before_which_jobs_wait(desk_for, waiting, solving, stage):
    desk = desk_for(TEXTS[:2], batch_tokens=1)
    first = "batch_id = (SELECT min(batch_id) FROM attnflow_jobs)"
    if waiting == "gpu":
        desk.do(jobs.recompute, desk.claim(desk.job_ids(f"NOT {first}")[0]))
    assert desk.run.status().limited_by is None
    for job in desk.job_ids(first):
        desk.complete(desk.claim(job), solving)
    limit = desk.run.status().limited_by
    assert (limit.stage, limit.share) == (stage, 1)


def test_a_job_has_one_holder_and_a_late_one_writes_nothing(desk_for):
    desk = desk_for(TEXTS)
    job = desk.job_ids()[0]
    late = desk.claim(job)
    assert desk.claim(job) is None
    desk.expire()
    current = desk.claim(job)
    assert [
        desk.do(jobs.renew, late),
        desk.complete(late),
        desk.complete(current),
        desk.complete(current),
    ] == [False, False, True, False]
    assert desk.run.to_pandas().empty


def test_last_heads_that_commit_together_finish_the_batch_once(desk_for):
    desk = desk_for(TEXTS)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(desk.complete, [desk.claim(job) for job in desk.job_ids()]))
    assert (desk.run.status().state, desk.run.status().done, len(desk.run.to_pandas())) == (
        "done",
        6,
        24,
    )


def test_a_split_retires_the_parents_claims_and_rows(desk_for, db):
    desk = desk_for(TEXTS)
    finished, failing, running, _ = (desk.claim(job) for job in desk.job_ids())
    desk.complete(finished)
    desk.do(jobs.report_failure, failing, "out of memory")
    assert not desk.complete(running)
    assert select(db, "SELECT count(*) FROM attnflow_heads") == [(0,)]
    assert select(db, f"SELECT count(*) FROM attnflow_batches WHERE id > {running.batch.id}") == [
        (6,)
    ]


def test_only_three_failures_alone_fail_a_sentence_however_many_heads_died(desk_for):
    desk = desk_for(TEXTS[:1])
    for failed in (0, 0, 1):
        assert all(desk.claim(job) for job in desk.job_ids())
        desk.expire()
        assert desk.run.status().failed == failed


def test_missing_tensors_and_lost_connections_never_count(desk_for):
    desk = desk_for(TEXTS[:1])
    assert desk.complete(desk.claim(desk.job_ids()[0]))
    for _ in range(4):
        desk.do(jobs.release, desk.claim(desk.job_ids()[0]))
        desk.do(jobs.recompute, desk.claim(desk.job_ids()[0]))
        assert desk.claim(desk.job_ids()[0]) is None
        desk.complete_model_job()
    ended = [desk.complete(desk.claim(job)).name for job in desk.job_ids()]
    assert ended == ["JOB", "JOB", "BATCH"]
    assert desk.run.status().done == 1


def test_an_outage_of_the_database_expires_no_lease(desk_for, db):
    desk = desk_for(TEXTS)
    claim = desk.claim(desk.job_ids()[0])
    execute(db, "UPDATE attnflow_jobs SET lease_until = lease_until - 100")
    assert desk.do(patrol.begin_patrol)
    assert not desk.do(patrol.expire_leases)
    assert desk.complete(claim)


def test_cancel_voids_claims_and_nothing_is_admitted_until_retry(desk_for):
    desk = desk_for(TEXTS)
    claim = desk.claim(desk.job_ids()[0])
    desk.run.cancel()
    desk.do(admission.admit)
    assert (desk.complete(claim), desk.job_ids()) == (False, [])
    with pytest.raises(attnflow.RunStoppedError, match="cancelled"):
        desk.run.wait()
    desk.run.retry()
    desk.do(admission.admit)
    assert min(desk.job_ids()) > claim.job_id


def test_a_job_that_is_sent_again_and_again_is_reported_as_a_stall(desk_for, db):
    desk = desk_for(TEXTS)
    for kind in ("gpu", "cpu"):
        desk.do(presence.announce, kind, kind, 1)
    assert desk.run.status().waiting_for == []
    for _ in range(3):
        desk.do(patrol.take_messages, desk.job_ids())
    execute(db, "UPDATE attnflow_runs SET progressed_at = progressed_at - 130")
    assert desk.run.status().waiting_for == [
        "Nothing has moved for 2 min. A job was sent 3 times and never claimed; see the "
        "workers' logs."
    ]


def test_a_run_whose_heads_are_being_stored_is_not_called_stalled(desk_for, db):
    desk = desk_for(TEXTS[:2])
    for kind in ("gpu", "cpu"):
        desk.do(presence.announce, kind, kind, 1)
    execute(db, "UPDATE attnflow_runs SET progressed_at = progressed_at - 130")
    assert "Nothing has moved" in desk.run.status().waiting_for[0]
    desk.complete(desk.claim(desk.job_ids()[0]))
    assert (desk.run.status().waiting_for, desk.run.status().heads_solved) == ([], 2)


def test_a_claim_is_one_statement_on_postgresql_and_suits_an_old_sqlite(desk_for, db):
    desk, statements = desk_for(TEXTS), []
    first, second, third, *_ = desk.job_ids()
    engine = desk.database.backend.engine
    event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    with desk.database.write(one_statement=True) as connection:
        claim = jobs.claim(connection, first, "tester")
    assert ["RETURNING" in each for each in statements] == ([True] if "://" in db else [False] * 2)
    assert desk.claim(first) is None
    stored = desk.do(batches.read_batch, claim.batch.id)
    assert claim.batch.sentences == stored.sentences
    assert [*map(bytes, claim.batch.encodings)] == [*map(bytes, stored.encodings)]
    assert desk.do(jobs.claim, second, "tester", claim).batch is claim.batch
    if "://" in db:
        with desk.database.write(one_statement=True) as connection:
            connection.exec_driver_sql("BEGIN")  # So that the statement's name can be read.
            assert jobs.claim(connection, third, "tester")
            assert connection.exec_driver_sql("SHOW application_name").scalar() == WRITER
