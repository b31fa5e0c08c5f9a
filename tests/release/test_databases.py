"""A database that a release wrote opens whole, and its unfinished runs can be finished."""

import hashlib
import sys
from pathlib import Path

import pytest

import attnflow
from support.cluster import Cluster
from support.releases import (
    FORMATS,
    MODELS,
    VIEWS,
    assert_shows,
    restore,
    unfinished_runs,
    with_upgrade_steps,
)
from support.results import assert_same_rows, execute

pytestmark = pytest.mark.parametrize("release", FORMATS)

MIGRATIONS = {
    "format-1": "b3180d6b50905739",
    "format-2": "7ead171530429e08",
    "format-3": "614590fd4b69b51a",
}
EXPERIMENTS = ("knockouts", "counterfactuals", "patches", "token_patches")


def assert_finished_alike(release, run, name, db):
    """Format 1 stored a predicted part of a character as U+FFFD, where its id now stands. It
    did not store what was explained. Format 2 did not mark the answers that were cut off.
    """
    if release < "format-3":
        execute(db, "UPDATE attnflow_sentences SET answer_truncated = NULL")
    if release == "format-1":
        unknown = "explained = NULL, explained_versus = NULL, explained_score = NULL"
        execute(db, f"UPDATE attnflow_sentences SET {unknown}")
        parts = "substr(prediction, 1, 7) = '<token '"
        execute(db, f"UPDATE attnflow_sentences SET prediction = '\ufffd' WHERE {parts}")
    views = [view for view in VIEWS[release] if view not in ("runs", *EXPERIMENTS)]
    assert_same_rows(run, attnflow.load(name, db), views)


@pytest.mark.slow
def test_every_view_shows_the_same_rows_before_and_after_a_writer_opens_it(release, db):
    released_rows = restore(release, db)
    assert_shows(db, released_rows)
    assert attnflow.load("treebank", db).retry() == 0
    assert_shows(db, released_rows)


@pytest.mark.slow
def test_the_command_that_began_a_run_finishes_it(release, db):
    restore(release, db)
    for name, (corpus, model, options) in unfinished_runs(release).items():
        options = with_upgrade_steps(model, options)
        for how in ("interrupted", "submitted"):
            assert attnflow.load(f"{name}-{how}", db).status().pending
            run = attnflow.run(corpus, db, name=f"{name}-{how}", model=MODELS / model, **options)
            assert run.status().state == "done"
            assert_finished_alike(release, run, name, db)


def test_workers_finish_what_a_release_submitted(release, postgres, tmp_path):
    restore(release, db := postgres.new_database())
    with Cluster(tmp_path, db) as cluster:
        cluster.start_worker("gpu")
        cluster.start(sys.executable, "-m", "attnflow", "worker", "cpu", "--concurrency", 1)
        for name in unfinished_runs(release):
            (run := attnflow.load(f"{name}-submitted", db, cluster.redis.url)).wait(240)
            assert_finished_alike(release, run, name, db)
        if release == "format-3":
            (run := attnflow.load("pairs", db, cluster.redis.url)).wait(240)
            assert len(run.to_pandas("counterfactuals")) == run.status().done


def test_a_released_migration_is_never_edited(release):
    folder = Path(attnflow.__file__).parent / "db/migrations/versions"
    (script,) = folder.glob(f"{release.removeprefix('format-'):0>4}_*.py")
    assert hashlib.sha256(script.read_bytes()).hexdigest()[:16] == MIGRATIONS[release]
