"""A database that a release wrote opens whole, and no run in it mixes two mathematics."""

import hashlib
import re
import shlex
import sys
from pathlib import Path

import pytest

import attnflow
from support.cluster import Cluster
from support.files import assert_same_views
from support.releases import (
    FORMATS,
    MODELS,
    VIEWS,
    assert_shows,
    restore,
    unfinished_runs,
    with_upgrade_steps,
)
from support.results import assert_same_rows

CONTINUED = "format-3"  # The earliest release with any runs of today's mathematics.
UNCORRECTED = {(CONTINUED, "decoder")}
MIGRATIONS = {
    "format-1": "b3180d6b50905739",
    "format-2": "7ead171530429e08",
    "format-3": "614590fd4b69b51a",
}
EXPERIMENTS = ("knockouts", "counterfactuals", "patches", "token_patches")


def unfinished(release, *, corrected):
    runs = unfinished_runs(release).items()
    return {name: run for name, run in runs if ((release, name) not in UNCORRECTED) == corrected}


def assert_finished_alike(run, name, db):
    views = [view for view in VIEWS[CONTINUED] if view not in ("runs", *EXPERIMENTS)]
    assert_same_rows(run, attnflow.load(name, db), views)


@pytest.mark.parametrize("release", FORMATS)
@pytest.mark.slow
def test_every_view_shows_the_same_rows_before_and_after_a_writer_opens_it(release, db):
    released_rows = restore(release, db)
    assert_shows(db, released_rows)
    assert attnflow.load("treebank", db).retry() == 0
    assert_shows(db, released_rows)


@pytest.mark.parametrize("release", FORMATS)
@pytest.mark.slow
def test_a_released_run_moves_into_files_whole(release):
    restore(release, "old.db")
    attnflow.load("reviews", "old.db").export("new.db", files="flows")
    assert "word_scores" in assert_same_views("new.db", "old.db", "reviews")


@pytest.mark.slow
def test_the_command_that_began_a_run_of_the_same_mathematics_finishes_it(db):
    restore(CONTINUED, db)
    for name, (corpus, model, options) in unfinished(CONTINUED, corrected=False).items():
        options = with_upgrade_steps(model, options)
        for how in ("interrupted", "submitted"):
            assert attnflow.load(f"{name}-{how}", db).status().pending
            run = attnflow.run(corpus, db, name=f"{name}-{how}", model=MODELS / model, **options)
            assert run.status().state == "done"
            assert_finished_alike(run, name, db)


def test_workers_finish_what_a_release_of_the_same_mathematics_submitted(postgres, tmp_path):
    restore(CONTINUED, db := postgres.new_database())
    with Cluster(tmp_path, db) as cluster:
        cluster.start_worker("gpu")
        cluster.start(sys.executable, "-m", "attnflow", "worker", "cpu", "--concurrency", 1)
        for name in unfinished(CONTINUED, corrected=False):
            (run := attnflow.load(f"{name}-submitted", db, cluster.redis.url)).wait(240)
            assert_finished_alike(run, name, db)
        (run := attnflow.load("pairs", db, cluster.redis.url)).wait(240)
        assert len(run.to_pandas("counterfactuals")) == run.status().done


@pytest.mark.parametrize("release", FORMATS)
@pytest.mark.slow
def test_a_run_of_other_mathematics_is_refused_and_stays_whole(release, db):
    released_rows = restore(release, db)
    for name, (corpus, model, options) in unfinished(release, corrected=True).items():
        for old in (f"{name}-interrupted", f"{name}-submitted"):
            run, again = attnflow.load(old, db), f"attnflow run .* --name {old}-again$"
            assert re.search(again, run.status().waiting_for[0])
            for go_on in (run.retry, run.wait):
                with pytest.raises(attnflow.RunConflictError, match=again):
                    go_on()
        command = {"name": old, "model": MODELS / model, **options}
        with pytest.raises(attnflow.RunConflictError, match=f"attnflow.run.*name='{old}-again'"):
            attnflow.run(corpus, db, **command)
        with pytest.raises(attnflow.RunConflictError, match=again):
            attnflow.run(corpus, db, append=True, **command)
    assert_shows(db, released_rows)


@pytest.mark.slow
def test_a_decoders_run_is_repeated_with_its_own_positions_and_target(cli):
    restore("format-1", "attnflow.db")
    Path("CORPUS").write_text("Dogs bark!\n")
    old = attnflow.load("next-word-interrupted")
    assert cli(*shlex.split(cli("wait", old.name).err.split("to: attnflow ")[1])).status == 0
    assert attnflow.load("next-word-interrupted-again").settings == old.settings


@pytest.mark.slow
def test_a_sentence_is_computed_again_only_if_that_gives_its_stored_scores(cli):
    restore("format-2", "attnflow.db")
    shown = cli("show", "--run", "each-head", "--sentence", 0)
    assert shown.status == 1 and "differ from those that are stored" in shown.err
    assert cli("show", "--run", "treebank", "--sentence", 0).status == 0
    assert "--answer-field FIELD" in cli("retry", "translations-interrupted").err


@pytest.mark.slow
def test_the_commands_in_a_refusal_repeat_the_run(cli):
    restore("format-2", "attnflow.db")
    Path("CORPUS").write_text("Dogs bark!\n")
    old = attnflow.load("each-head-interrupted")
    stored = cli("retry", old.name).err.split("to: attnflow ")[1]
    typed = cli("run", "CORPUS", "--model", MODELS / "bert", "--name", "reviews", "--heads", 1)
    for command in (stored, typed.err.split("use: attnflow ")[1]):
        assert cli(*shlex.split(command)).status == 0
    repeated = attnflow.load("each-head-interrupted-again")
    assert repeated.settings == old.settings and repeated.status().done == 1
    assert attnflow.load("reviews-again").settings["heads"] == (1,)


@pytest.mark.parametrize("release", FORMATS)
def test_a_released_migration_is_never_edited(release):
    folder = Path(attnflow.__file__).parent / "db/migrations/versions"
    (script,) = folder.glob(f"{release.removeprefix('format-'):0>4}_*.py")
    assert hashlib.sha256(script.read_bytes()).hexdigest()[:16] == MIGRATIONS[release]
