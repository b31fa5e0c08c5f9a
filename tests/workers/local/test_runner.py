import signal
import subprocess
import sys
import time
from functools import partial
from threading import Thread

import pytest

import attnflow
from attnflow.core.halt import check_halt
from attnflow.figures.terminal.progress import Progress
from attnflow.figures.terminal.status import pace
from attnflow.producer import ingest
from attnflow.workers.kinds import flows
from support.cluster import Cluster
from support.corpora import sentences, write_corpus
from support.models import TEXTS
from support.results import assert_same_rows, count_done, execute, select
from support.servers import PostgresServer, wait_until


@pytest.mark.slow
def test_a_run_resumes_after_ctrl_c_and_kill_with_nothing_lost_or_doubled(db, tiny, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt", sentences(900, longest=10))
    command = [
        sys.executable,
        "-m",
        "attnflow",
        "run",
        corpus,
        "--db",
        db,
        "--model",
        tiny,
        "--batch-tokens",
        "30",
    ]
    done = 0
    for stop, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        process = subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda before=done: count_done(db) > before, 180)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
        done = count_done(db)
        assert done < 900
        assert select(db, "SELECT count(*) FROM head_flows") == [(4 * done,)]
    assert_same_rows(
        attnflow.run(corpus, db, model=tiny), attnflow.run(corpus, "reference.db", model=tiny)
    )
    assert select(db, "SELECT state, done FROM runs") == [("done", 900)]


def test_the_same_call_again_redoes_nothing(db, tiny, monkeypatch):
    first = attnflow.run(TEXTS, db, model=tiny)
    monkeypatch.delattr(flows, "attend")
    again = attnflow.run(iter(TEXTS), db, model=tiny, preset="heads", heads="each")
    assert (again.name, again.status()) == (first.name, first.status())
    assert attnflow.load(first.name, db).status().done == len(TEXTS)


def test_other_settings_or_another_corpus_make_another_run(tiny):
    runs = [
        attnflow.run(TEXTS, model=tiny),
        attnflow.run(TEXTS[1:], model=tiny),
        attnflow.run(TEXTS, model=tiny, residual=0.5),
    ]
    assert len({run.name for run in runs}) == 3


@pytest.mark.parametrize(
    ("corpus", "options", "message"),
    [
        (TEXTS, {"residual": 0.5}, "--residual 0.0, not 0.5"),
        (TEXTS, {"store": "heads"}, "--store tokens, not heads"),
        ([*TEXTS[:4], "Other", TEXTS[5]], {}, "sentence 4 is 'Birds sing.', not 'Other'"),
        (TEXTS[:4], {}, "6 sentences, and this one 4"),
        ([*TEXTS, "More"], {}, "6 sentences, and this one"),
    ],
)
def test_a_reused_name_is_refused_with_the_difference(tiny, corpus, options, message):
    run = attnflow.run(TEXTS, model=tiny, name="mine")
    before = run.status()
    with pytest.raises(attnflow.RunConflictError, match=message):
        attnflow.run(corpus, model=tiny, name="mine", **options)
    assert run.status() == before


def test_a_run_of_other_mathematics_is_left_alone(tiny):
    attnflow.run(TEXTS, model=tiny, name="mine")
    execute("attnflow.db", "UPDATE attnflow_runs SET maths_version = 0")
    with pytest.raises(attnflow.RunConflictError, match=r"use: attnflow.run.*name='mine-again'"):
        attnflow.run(TEXTS, model=tiny, name="mine")
    execute("attnflow.db", "UPDATE attnflow_runs SET maths_version = 99")
    with pytest.raises(attnflow.RunConflictError, match="a newer attnflow; upgrade"):
        attnflow.run(TEXTS, model=tiny, name="mine")


def test_reading_that_was_interrupted_goes_on_where_it_stopped(db, tiny, monkeypatch):
    corpus, add = sentences(50), ingest.store.add_sentences

    def interrupted(database, run, part, start, *rest):
        if start >= 14:
            raise KeyboardInterrupt
        return add(database, run, part, start, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ingest, "_WINDOW_RECORDS", 7)
        patch.setattr(ingest.store, "add_sentences", interrupted)
        attnflow.run(corpus, db, model=tiny)
    assert select(db, "SELECT state, total FROM runs") == [("reading", 14)]
    assert_same_rows(
        attnflow.run(corpus, db, model=tiny), attnflow.run(corpus, "reference.db", model=tiny)
    )


def test_two_processes_on_one_run_never_double_a_row(db, tiny, monkeypatch):
    corpus, attend = sentences(60), flows.attend

    def overtaken(*arguments):
        monkeypatch.setattr(flows, "attend", attend)
        attnflow.run(corpus, db, model=tiny)
        return attend(*arguments)

    monkeypatch.setattr(flows, "attend", overtaken)
    run = attnflow.run(corpus, db, model=tiny, batch_tokens=100)
    assert (run.status().done, len(run.to_pandas())) == (60, 240)


@pytest.mark.parametrize("error", [MemoryError(), ZeroDivisionError("a bug")])
def test_a_sentence_that_breaks_the_solver_fails_alone_on_its_third_try(
    db, tiny, monkeypatch, error
):
    solve, alone = flows.on_cpu, []

    def breaking(run, batch, head, tensor):
        if 4 in batch.sentences:
            alone.append(len(batch) == 1)
            raise error
        return solve(run, batch, head, tensor)

    with monkeypatch.context() as patch:
        patch.setattr(flows, "on_cpu", breaking)
        run = attnflow.run(TEXTS, db, model=tiny, heads=0)
    (failure,) = run.status().failures
    assert (failure.sentence, run.status().done, alone) == (4, 5, [False, True, True, True])
    assert ("out of memory" if type(error) is MemoryError else "a bug") in failure.error
    assert run.retry() == 1
    assert attnflow.run(TEXTS, db, model=tiny, heads=0).status().done == 6


def after_windows(monkeypatch, count, action):
    """Do something once, when so many windows of 7 sentences are stored."""
    add, done = ingest.store.add_sentences, []

    def adding(*arguments):
        stored = add(*arguments)
        done.append(stored)
        if len(done) == count:
            action()
        return stored

    monkeypatch.setattr(ingest, "_WINDOW_RECORDS", 7)
    monkeypatch.setattr(ingest.store, "add_sentences", adding)


@pytest.mark.parametrize("windows", [1, 3, 8])
@pytest.mark.parametrize("launch", ["run", "submit"])
def test_a_cancel_while_reading_holds_until_the_command_is_given_again(
    tmp_path, tiny, monkeypatch, launch, windows
):
    with Cluster(tmp_path, "attnflow.db") as cluster:
        monkeypatch.setenv("ATTNFLOW_BROKER", cluster.redis.url)
        start = partial(getattr(attnflow, launch), sentences(50), model=tiny, name="mine")
        after_windows(monkeypatch, windows, lambda: attnflow.load("mine").cancel())
        with pytest.raises(attnflow.RunStoppedError, match="cancelled"):
            start()
        ((state, total, done),) = select(None, "SELECT state, total, done FROM runs")
        assert (state, total) == ("cancelled", min(7 * windows, 50))
        assert done <= 7 * (windows - 1) * (launch == "run")  # Nothing begins after the cancel.
        status = start().status()
        assert (status.state, status.total) == ("done" if launch == "run" else "running", 50)


@pytest.mark.slow
def test_cancel_halts_the_solves_under_way_and_progress_counts_heads(tiny, monkeypatch):
    solve, shown = flows.on_cpu, []

    def slow(run, batch, head, tensor):
        while head == 3:
            check_halt(), time.sleep(0.05)
        return solve(run, batch, head, tensor)

    def watching(self, status):
        shown.append(pace(status))
        if status.heads_solved == 6:
            attnflow.load("mine").cancel()

    monkeypatch.setattr(flows, "on_cpu", slow), monkeypatch.setattr(Progress, "solving", watching)
    with pytest.raises(attnflow.RunStoppedError, match="cancelled"):
        attnflow.run(TEXTS[:2], model=tiny, name="mine")
    assert shown[-1] == "0 of 2 sentences, 6 networks solved in the rest"


@pytest.mark.parametrize("when", ["reading", "solving"])
def test_a_run_outlasts_a_restart_of_postgres(tiny, monkeypatch, caplog, when):
    server, attend, corpus = PostgresServer(), flows.attend, sentences(50)

    def restart():
        server.stop()
        Thread(
            target=lambda: (wait_until(lambda: "Trying again" in caplog.text), server.start())
        ).start()

    def attending(*arguments):
        monkeypatch.setattr(flows, "attend", attend), restart()
        return attend(*arguments)

    if when == "reading":
        after_windows(monkeypatch, 2, restart)
    else:
        monkeypatch.setattr(flows, "attend", attending)
    try:
        run = attnflow.run(iter(corpus), server.new_database(), model=tiny, name="mine")
        assert "Trying again" in caplog.text
        assert_same_rows(run, attnflow.run(corpus, "reference.db", model=tiny))
    finally:
        server.remove()


def test_a_conflict_names_switches_as_they_are_typed(model_of):
    options = {"corpus": ["Hi"], "model": model_of("gpt2"), "name": "mine", "drop": "none"}
    attnflow.run(**options, start_token=False)
    with pytest.raises(attnflow.RunConflictError, match=r"has --no-start-token\. Use its"):
        attnflow.run(**options)
