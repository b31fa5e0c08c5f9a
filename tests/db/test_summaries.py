"""Summaries, beside what pandas makes of the views that they sum."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import attnflow
from attnflow.core.options.scores import SCORES
from attnflow.db import summaries
from attnflow.db.database import Database
from attnflow.db.read.query import fetch
from attnflow.db.runs import all_runs
from attnflow.db.schema.sums import MEASURES
from attnflow.workers.kinds import flows
from attnflow.workers.local.writer import Writer
from support.corpora import sentences
from support.releases import restore
from support.results import assert_summarised, execute, select

CORPUS = [*sentences(30), "x" * 300, ""]


def forget_sums(db):
    execute(db, "DELETE FROM attnflow_sums")
    for table in ("runs", "sentences"):
        execute(db, f"UPDATE attnflow_{table} SET summed = NULL")
    execute(db, "UPDATE attnflow_sentences SET mean_max_flow = NULL")


def count_unsummed(db):
    return select(db, "SELECT sum(done - coalesce(summed, 0)) FROM attnflow_runs")[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "query-to-key", "heads": "1,3", "drop": "special"},
        {"heads": "mean", "scores": "rollout,solo", "store": "heads"},
        {"preset": "explain", "heads": "joint"},
    ],
)
def test_they_are_exact_whether_sentences_are_summed_or_not(db, reviewer, options):
    run = attnflow.run(CORPUS[10:], db, model=reviewer, max_tokens=20, **options)
    assert count_unsummed(db) == 0
    assert_summarised(run)
    forget_sums(db)
    assert_summarised(run)


def test_they_stay_right_during_a_run_and_through_retry_and_append(db, tiny, monkeypatch):
    monkeypatch.setattr(summaries, "DUE", 12)
    options, solve = {"model": tiny, "name": "grown", "batch_tokens": 60}, flows.on_cpu
    behind, add_sums = [], Writer._add_sums

    def look_meanwhile(writer):
        assert_summarised(attnflow.load("grown", db))
        behind.append((count_unsummed(db), select(db, "SELECT done FROM runs")[0][0]))
        add_sums(writer)

    def spoil_one_head(run, batch, head, tensor):
        results = solve(run, batch, head, tensor)
        results.failures |= dict.fromkeys({3, 4} & {*batch.sentences} if head == 2 else (), "no")
        return results

    with monkeypatch.context() as patch:
        patch.setattr(flows, "on_cpu", spoil_one_head)
        patch.setattr(Writer, "_add_sums", look_meanwhile)
        run = attnflow.run(CORPUS[:24], db, **options)
    assert any(0 < unsummed < done for unsummed, done in behind)
    assert set(run.to_pandas("head_summary").n) == {22}
    run.retry()
    attnflow.run(CORPUS[:24], db, **options)
    attnflow.run(CORPUS[20:30], db, **options, append=True)
    assert set(run.to_pandas("head_summary").n) == {34} and count_unsummed(db) == 0
    assert_summarised(run)
    run.delete()
    assert select(db, "SELECT count(*) FROM attnflow_sums") == [(0,)]


def test_workers_that_catch_up_together_count_each_sentence_once(db, tiny, monkeypatch):
    run = attnflow.run(CORPUS, db, model=tiny, heads=0)
    forget_sums(db)
    monkeypatch.setattr(summaries, "_AT_ONCE", 3)
    with Database(db) as database, ThreadPoolExecutor(4) as pool:
        (spec,) = database.transact(all_runs, write=False)
        list(pool.map(lambda _: summaries.update_summaries(database, spec), range(4)))
    assert count_unsummed(db) == 0
    assert_summarised(run)


def test_a_first_releases_runs_have_them_before_and_after_an_upgrade(db):
    restore("format-1", db)
    run = attnflow.load("treebank", db)
    assert_summarised(run)
    before = run.to_pandas("word_summary")
    run.retry()
    assert select(db, "SELECT done - summed FROM attnflow_runs WHERE name = 'treebank'") == [(0,)]
    pd.testing.assert_frame_equal(run.to_pandas("word_summary"), before, atol=1e-7)


def test_sql_has_deviations_on_both_databases(db, tiny):
    flows = attnflow.run(CORPUS[:5], db, model=tiny, heads=0).to_pandas().max_flow.tolist()
    names = ("stddev", "stddev_samp", "stddev_pop", "variance", "var_pop")
    (row,) = select(db, f"SELECT {', '.join(f'{n}(max_flow)' for n in names)} FROM head_flows")
    ways = (statistics.stdev,) * 2 + (statistics.pstdev, statistics.variance, statistics.pvariance)
    assert row == pytest.approx([way(flows) for way in ways])
    assert select(db, "SELECT stddev(max_flow) FROM head_flows WHERE sentence = 0") == [(None,)]
    sliding = "SELECT stddev(max_flow) OVER (ORDER BY sentence ROWS 2 PRECEDING) FROM head_flows"
    assert [sd for (sd,) in select(db, sliding)][1:] == pytest.approx(
        [statistics.stdev(flows[max(n - 2, 0) : n + 1]) for n in range(1, 5)]
    )
    with pytest.raises(attnflow.QueryError, match=r"met text|does not exist"):
        fetch(Database(db).open(), "SELECT stddev(text) FROM sentences")


def test_equal_values_have_no_deviation(db, tiny):
    attnflow.run([CORPUS[3]] * 13, db, model=tiny, batch_tokens=1)
    once = select(db, "SELECT flow_share_sd FROM word_summary WHERE n = 13")
    assert {*once, *select(db, "SELECT flow_per_token_sd FROM head_summary")} == {(0,)}


def test_every_score_has_a_place_in_the_stored_sums_and_no_place_moves():
    assert sorted(MEASURES["word"]) == sorted(["flow_share", *SCORES]), "Append it to MEASURES."
    released = """flow_share shapley leave-one-out solo pair-flow rollout pair-flow-corrected
        rollout-corrected gradient-flow gradient-rollout net-flow net-attention relevance
        relevance-flow"""
    assert MEASURES["word"][:14] == released.split()
