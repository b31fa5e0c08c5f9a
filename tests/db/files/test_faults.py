"""Whatever goes wrong while results are written or filed, no row is partial, doubled or lost."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from pyarrow.parquet import ParquetFile

import attnflow
from attnflow.core import timers
from attnflow.db.database import Database
from attnflow.db.files import filing, location, merging, query
from attnflow.db.files import folder as folders
from attnflow.db.files.folder import Folder
from attnflow.db.files.location import folder_of
from attnflow.errors import DatabaseUnavailableError
from attnflow.workers.kinds import flows
from support.corpora import sentences
from support.files import assert_holds_exactly, assert_same_views, files_in
from support.results import execute

CORPUS = sentences(9)
VIEWS = ("sentences", "head_flows", "token_flows", "word_summary")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def reference(tiny, tmp_path_factory):
    db = tmp_path_factory.mktemp("reference") / "plain.db"
    attnflow.run(CORPUS, db, name="r", model=tiny, batch_tokens=40)
    return db


@pytest.fixture
def launch(tiny):
    return lambda db=None: attnflow.run(
        CORPUS, db, name="r", files="flows", model=tiny, batch_tokens=40
    )


@pytest.fixture
def unfiled(launch, monkeypatch):
    """Gives a run whose batches are all finished and still in parts, and what filing takes."""

    def make(db=None):
        with monkeypatch.context() as patch:
            patch.setattr(filing, "claim", lambda *_, **__: [])
            run = launch(db)
        return run, (run._database, folder_of(run._database), run._spec)

    return make


def assert_whole_so_far():
    """Each sentence that is done has each head once, and no other sentence has any."""
    counts = attnflow.sql(
        """SELECT state, coalesce(n / n_tokens, 0) FROM sentences LEFT JOIN (
            SELECT sentence, count(*) AS n FROM token_flows GROUP BY 1) USING (sentence)"""
    )
    assert {*zip(*counts.to_pydict().values(), strict=True)} <= {("done", 16), ("pending", 0)}


def assert_ends_well(run, reference):
    assert_holds_exactly("flows", run)
    assert not files_in("flows/_incoming")
    assert_same_views(run._database.backend.address, reference, "r", VIEWS)


def on_call(number, action, function):
    """`function`, with `action` just before its call of that number."""
    calls = iter(range(10**9))

    def wrapped(*given, **named):
        if next(calls) == number:
            action()
        return function(*given, **named)

    return wrapped


def die():
    raise Killed


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (Folder, "make_durable", 1),  # A part is half written,
        (flows, "write", 3),  # or written and not recorded.
        (filing, "open_writer", 2),  # Some Parquet is written,
        (Folder, "move", 3),  # or in its place and not recorded,
        (filing, "add_sums", 1),
        (Folder, "remove", 0),  # or recorded while its parts are still there.
        (merging, "open_writer", 1),
        (merging, "record_file", 1),
        (filing, "_end", 0),
    ],
)
def test_a_kill_at_any_step(owner, name, number, launch, reference, small_files, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        if name != "remove":  # A killed process cleans nothing up.
            patch.setattr(Folder, "remove", lambda *_: None)
        patch.setattr(owner, name, on_call(number, die, getattr(owner, name)))
        launch()
    assert attnflow.load("r").status().state != "done"
    assert_whole_so_far()
    assert_ends_well(launch(), reference)


@pytest.mark.parametrize("number", [0, 5])
def test_a_full_disk_stops_the_run_and_blames_no_sentence(
    number, launch, reference, small_files, monkeypatch
):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(attnflow.FilesError, match="No space left"):
        patch.setattr(folders, "_sum", on_call(number, fill, folders._sum))
        launch()
    assert_whole_so_far()
    assert_ends_well(launch(), reference)


def test_nothing_written_below_a_lost_mount_counts(launch, reference, monkeypatch):
    def unmount():
        Path("flows").rename("mounted")
        Path("flows/_incoming").mkdir(parents=True)

    with monkeypatch.context() as patch, pytest.raises(attnflow.FilesError, match="Mount"):
        patch.setattr(flows, "on_cpu", on_call(6, unmount, flows.on_cpu))
        launch()
    for read in (lambda: attnflow.sql("SELECT * FROM head_flows"), attnflow.load("r").delete):
        with pytest.raises(attnflow.FilesError, match="Mount"):
            read()
    Path("flows").rename("below"), Path("mounted").rename("flows")
    assert_ends_well(launch(), reference)


@pytest.mark.parametrize("step", ["_write", "open_writer"])
def test_a_late_worker_changes_nothing(db, step, unfiled, reference, monkeypatch):
    run, asked = unfiled(db)
    claimed = filing.claim(asked[0], asked[2])
    assert not filing.claim(asked[0], asked[2])
    overtake = lambda: filing.catch_up(*asked, eager=True)  # noqa: E731
    monkeypatch.setattr(filing, step, on_call(0, overtake, getattr(filing, step)))
    filing.file_batches(*asked, claimed)
    assert_ends_well(run, reference)


@pytest.mark.parametrize("committed", [False, True])
def test_a_commit_whose_reply_is_lost_is_tried_again(committed, unfiled, reference, monkeypatch):
    run, asked = unfiled()
    claimed, transact = filing.claim(asked[0], asked[2]), Database.transact

    def lose_connection():
        raise DatabaseUnavailableError("The connection was lost.")

    def twice(database, action, *given, **named):
        transact(database, action, *given, **named)
        return transact(database, action, *given, **named)

    with monkeypatch.context() as patch:
        if committed:
            patch.setattr(Database, "transact", twice)
        else:
            patch.setattr(filing, "add_sums", on_call(0, lose_connection, filing.add_sums))
        filing.file_batches(*asked, claimed)
    run.retry()
    assert_ends_well(run, reference)


def test_a_query_that_is_overtaken_by_filing_starts_again(unfiled, reference, monkeypatch):
    run, _ = unfiled()
    monkeypatch.setattr(query, "with_results", on_call(0, run.retry, query.with_results))
    assert_same_views("attnflow.db", reference, "r", ["head_flows"])
    assert run.status().state == "done"


def test_appends_leave_one_file_for_each_view(tiny, reference):
    for start in range(0, 9, 3):
        some = CORPUS[start : start + 3]
        run = attnflow.run(some, name="r", files="flows", model=tiny, append=True)
    assert {len(files_in(view)) for view in Path("flows/r").iterdir()} == {1}
    (merged,) = map(ParquetFile, files_in("flows/r/token_flows"))
    levels = [merged.read_row_group(n)["level"].unique() for n in range(merged.num_row_groups)]
    assert [each.to_pylist() for each in levels] == [[0], [1], [2], [3]]
    assert_holds_exactly("flows", run)
    assert_same_views(None, reference, "r", VIEWS[1:])
    assert run.analyze(7).text == CORPUS[7]


@pytest.fixture
def unmerged(launch, small_files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(filing, "merge_small_files", lambda *_: None)
        run = launch()
    assert len(files_in("flows/r/head_flows")) > 1
    return run, lambda: merging.merge_small_files(
        run._database, folder_of(run._database), run._spec
    )


@pytest.mark.parametrize("step", [(merging, "_write"), (Folder, "make_durable")])
def test_a_late_merge_changes_nothing(step, unmerged, reference, monkeypatch):
    run, merge = unmerged
    monkeypatch.setattr(*step, on_call(0, merge, getattr(*step)))
    merge()
    assert_ends_well(run, reference)


def test_a_query_that_is_overtaken_by_merging_starts_again(unmerged, monkeypatch):
    monkeypatch.setattr(query, "streamed", on_call(0, unmerged[1], query.streamed))
    assert attnflow.sql("SELECT count(max_flow) FROM head_flows")[0].to_pylist() == [9 * 4]
    assert len(files_in("flows/r/head_flows")) == 1


def test_damage_is_not_merged_into_a_whole_file(unmerged, caplog):
    path = files_in("flows/r/head_flows")[0]
    path.write_bytes(path.read_bytes().replace(b"max_flow", b"min_flow"))
    unmerged[1]()
    assert f"{path.name} is damaged" in caplog.text and path in files_in("flows/r/head_flows")
    with pytest.raises(attnflow.FilesError, match=f"{path.name} is damaged"):
        unmerged[0].to_pandas("head_flows")


def test_of_two_exports_into_one_folder_the_loser_removes_nothing(reference, monkeypatch):
    run, choose = attnflow.load("r", reference), location.choose
    winner = partial(run.export, "winner.db", files="flows")
    monkeypatch.setattr(location, "choose", on_call(0, winner, choose))
    with pytest.raises(attnflow.FilesError, match="already holds something"):
        run.export("loser.db", files="flows")
    assert_ends_well(attnflow.load("r", "winner.db"), reference)
    assert not Path("loser.db").exists()


def test_filing_that_failed_is_soon_tried_again(unfiled, reference, monkeypatch):
    run, asked = unfiled()

    def fill_up():
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(filing, "open_writer", on_call(0, fill_up, filing.open_writer))
    with pytest.raises(attnflow.FilesError, match="No space"):
        filing.catch_up(*asked, eager=False)
    execute("attnflow.db", f"UPDATE attnflow_parts SET claimed_at = claimed_at - {timers.BEAT + 1}")
    filing.catch_up(*asked, eager=False)
    assert_ends_well(run, reference)


def test_eager_filing_does_not_follow_live_workers(unfiled, monkeypatch):
    _, asked = unfiled()
    waiting = [[2], [1]]  # Too small to be due.

    def another_sentence_finishes(*_):
        execute("attnflow.db", "UPDATE attnflow_runs SET done = done + 1")

    monkeypatch.setattr(filing, "claim", lambda *_, eager: waiting.pop() if eager else [])
    monkeypatch.setattr(filing, "file_batches", another_sentence_finishes)
    filing.catch_up(*asked, eager=True)
    assert waiting == [[2]]


def test_a_run_is_not_done_while_a_stray_cannot_be_removed(unfiled, reference):
    run, _ = unfiled()
    (stray := Path("flows/r/token_flows/1-0-0123456789abcdef.parquet")).mkdir(parents=True)
    with pytest.raises(attnflow.FilesError, match="Cannot write"):
        run.retry()
    assert run.status().state == "running"
    stray.rmdir(), stray.touch(), run.retry()
    assert_ends_well(run, reference)


def test_a_folder_that_an_interrupted_run_marked_hides_no_later_run(launch, tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("attnflow.api.launch.create_run", lambda *_, **__: die())
        launch()
    attnflow.run(["Hi"], model=tiny)
    with pytest.raises(attnflow.FilesError, match="holds its results itself"):
        launch()


def test_a_damaged_part_is_named_and_then_computed_again(unfiled, launch, reference):
    run, asked = unfiled()
    victim, other = files_in("flows/_incoming")[:2]
    victim.write_bytes(victim.read_bytes().replace(b"max_flow", b"min_flow"))
    for read in (run.to_pandas, lambda: filing.catch_up(*asked, eager=True)):
        with pytest.raises(attnflow.FilesError, match=victim.name):
            read()
    other.unlink()
    assert_ends_well(launch(), reference)
    run.delete()
    assert files_in("flows") == [Path("flows/_attnflow")]


def test_a_backup_of_the_database_cannot_change_the_folder(launch):
    launch()
    shutil.copy("attnflow.db", "backup.db")
    for change in (attnflow.load("r", "backup.db").delete, lambda: launch("backup.db")):
        with pytest.raises(attnflow.FilesError, match="is a copy of"):
            change()
    Path("attnflow.db").unlink()
    assert_holds_exactly("flows", launch("backup.db"))


@pytest.mark.parametrize("filed_between", [False, True])
def test_a_sentence_that_failed_has_no_rows_until_it_is_retried(
    filed_between, launch, reference, monkeypatch
):
    def failing(run, batch, head, tensor, solve=flows.on_cpu):
        results = solve(run, batch, head, tensor)
        results.failures |= {4: "no proof"} if head == 2 and 4 in batch.sentences else {}
        return results

    with monkeypatch.context() as patch:
        patch.setattr(flows, "on_cpu", failing)
        if not filed_between:
            patch.setattr(filing, "claim", lambda *_, **__: [])
        run = launch()
        assert sorted({*run.to_pandas("token_flows").sentence}) == [0, 1, 2, 3, 5, 6, 7, 8]
        assert run.to_pandas("sentences").error[4] == "no proof"
        assert run.retry() == 1
    assert_ends_well(launch(), reference)
