"""The stages of a local run work side by side, and the run says which of them is the slowest."""

import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import psutil
import pytest
from numba.core.compiler_lock import global_compiler_lock

import attnflow
from attnflow.core.options.settings import Settings
from attnflow.core.stages import Stage
from attnflow.db.runs import RunSpec
from attnflow.flow import compiling
from attnflow.producer import ingest
from attnflow.version import MATHS_VERSION
from attnflow.workers.kinds import flows
from attnflow.workers.local import solver_process, solvers, tasks
from attnflow.workers.local.clock import Clock
from attnflow.workers.local.solver_process import SolverProcess
from support.corpora import sentences
from support.results import assert_same_rows, assert_summarised, count_done
from support.servers import wait_until


def solver_processes(parent=None):
    children = (parent or psutil.Process()).children()
    return [c for c in children if c.status() != "zombie" and "LokyProcess" in str(c.cmdline())]


@pytest.fixture
def in_processes(monkeypatch):
    """Every task goes to a solver process. Gives the list of those processes."""
    used, own, perform = [], solvers.Solvers._own_process, SolverProcess.perform
    monkeypatch.setenv(solvers.VARIABLE, "1")
    monkeypatch.setattr(solvers.Solvers, "_own_process", lambda s: wait_until(lambda: own(s), 120))
    monkeypatch.setattr(SolverProcess, "perform", lambda p, *a: used.append(p) or perform(p, *a))
    return used


def test_results_are_stored_while_the_corpus_is_still_arriving(db, tiny, monkeypatch):
    monkeypatch.setattr(ingest, "_WINDOW_RECORDS", 101)
    corpus = sentences(120)

    def stream():
        yield from corpus[:110]
        wait_until(lambda: count_done(db))
        yield from corpus[110:]

    run = attnflow.run(stream(), db, model=tiny, name="stream", heads=0)
    assert_same_rows(run, attnflow.run(corpus, "whole.db", model=tiny, heads=0))


def test_one_batch_of_one_head_keeps_several_solvers_busy(tiny, monkeypatch):
    abreast, solve, met = Barrier(3), flows.on_cpu, []

    def meeting(*arguments):
        if not met:
            met.append(abreast.wait(60))
        return solve(*arguments)

    whole = attnflow.run(sentences(30), "whole.db", model=tiny, heads="mean")
    monkeypatch.setattr(solvers, "usable_cores", lambda: 3)
    monkeypatch.setattr(tasks, "_TASK_EDGES", 5000)
    monkeypatch.setattr(flows, "on_cpu", meeting)
    run = attnflow.run(sentences(30), model=tiny, heads="mean", batch_tokens=99_999)
    assert sorted(met) == [0, 1, 2]
    assert_same_rows(run, whole)
    assert_summarised(run)


@pytest.mark.parametrize("heads", ["each", "joint", "1,3"])
@pytest.mark.parametrize("edges", [1, 20_000])
def test_a_batch_gives_the_same_rows_however_it_is_divided(writer, monkeypatch, heads, edges):
    options = {"model": writer, "preset": "explain", "heads": heads, "answer": "Dogs bark"}
    alone = attnflow.run(sentences(8), "alone.db", batch_tokens=1, **options)
    monkeypatch.setattr(tasks, "_TASK_EDGES", edges)
    assert_same_rows(attnflow.run(sentences(8), **options), alone)


@pytest.mark.slow
def test_solver_processes_store_what_threads_do(db, reviewer, request):
    options = {"model": reviewer, "preset": "explain", "heads": "joint", "store": "edges"}
    expected = attnflow.run(sentences(40), "threads.db", **options)
    used = request.getfixturevalue("in_processes")
    run = attnflow.run(sentences(40), db, batch_tokens=150, **options)
    assert len(used) > 2 and not solver_processes()
    assert_same_rows(run, expected)
    assert_summarised(run)


@pytest.mark.slow
def test_a_solver_process_that_dies_costs_no_sentence(tiny, in_processes, monkeypatch):
    perform = SolverProcess.perform

    def dying_once(process, *arguments):
        if not in_processes:
            solver_processes()[0].kill()
        return perform(process, *arguments)

    monkeypatch.setattr(SolverProcess, "perform", dying_once)
    status = attnflow.run(sentences(9), model=tiny).status()
    assert (status.done, len(set(in_processes))) == (9, 2)


@pytest.mark.slow
def test_a_solver_process_that_dies_within_a_message_is_noticed(tiny, monkeypatch):
    def half_an_answer(*arguments):
        def send(connection, data):
            os.write(connection.fileno(), b"\0\0\1\0 and no more")
            os._exit(1)

        Connection.send_bytes = send

    monkeypatch.setattr(solver_process, "perform", half_an_answer)
    process = SolverProcess(RunSpec(1, "run", Settings(tiny), 3, 4, MATHS_VERSION), None)
    try:
        with pytest.raises(attnflow.SolverError, match="died"):
            process.perform(None, None)
    finally:
        process.close()


@pytest.mark.parametrize(
    ("cores", "chosen", "expected"),
    [(2, "", False), (3, "", True), (8, "0", False), (1, "2", True)],
)
def test_processes_are_chosen_by_the_cores_and_threads_stand_in_if_none_starts(
    tiny, monkeypatch, caplog, cores, chosen, expected
):
    def refuse(*arguments):
        raise OSError

    monkeypatch.setenv(solvers.VARIABLE, chosen)
    monkeypatch.setattr(solvers, "usable_cores", lambda: cores)
    monkeypatch.setattr(solvers, "SolverProcess", refuse)
    assert attnflow.run(sentences(3), model=tiny, heads=0).status().done == 3
    assert ("could not start" in caplog.text) == expected


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_unguarded_script_starts_solvers_and_its_end_leaves_nothing_behind(tiny, ending):
    Path("script.py").write_text(
        "import attnflow, itertools, signal\n"
        "from attnflow.workers.local.solver_process import SolverProcess\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "open('started', 'a').write('once')\n"
        "perform = SolverProcess.perform\n"
        "SolverProcess.perform = lambda *given: open('used', 'w').close() or perform(*given)\n"
        "texts = (f'Sentence number {n}' for n in itertools.count())\n"
        f"attnflow.run(texts, model={tiny!r}, name='endless')"
    )
    variables = os.environ | {solvers.VARIABLE: "2"}
    with Path("errors").open("w") as errors:
        script = psutil.Popen(
            [sys.executable, "script.py"], env=variables, stderr=errors, start_new_session=True
        )
    try:
        children = wait_until(lambda: Path("used").exists() and script.children(), 180)
        regions = [region for each in (script, *children) for region in each.memory_maps()]
        index = str(Path("attnflow.db-shm").resolve())  # SQLite's. This folder may be in /dev/shm.
        shared = [each for each in regions if "/dev/shm" in each.path and each.path != index]
        assert all("/sem." in region.path for region in shared)  # A page each, and no tensors.
        if ending == signal.SIGINT:  # A terminal sends it to the whole group.
            os.killpg(script.pid, ending)
        else:
            script.kill()
        script.wait(60)
    finally:
        with suppress(psutil.NoSuchProcess):
            script.kill()
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert Path("started").read_text() == "once"
    assert not list(Path("/dev/shm").glob(f"sem.loky-{script.pid}-*"))
    assert "LokyProcess" not in Path("errors").read_text()
    if ending == signal.SIGINT:
        assert Path("errors").read_text().endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    ("stage", "function", "advice"),
    [("model", "attend", "GPU"), ("solver", "on_cpu", "cores"), ("database", "write", "disk")],
)
def test_a_run_names_its_slowest_stage(tiny, monkeypatch, cli, stage, function, advice):
    attnflow.run(sentences(1), model=tiny, heads=0)
    usual = getattr(flows, function)
    monkeypatch.setattr(flows, function, lambda *given: time.sleep(0.15) or usual(*given))
    run = attnflow.run(sentences(16), model=tiny, heads=0, batch_tokens=1)
    assert run.status().limited_by.stage == stage
    (line,) = [each for each in cli("status", run.name).out.splitlines() if "Limited" in each]
    assert f"Limited by the {stage}" in line and advice in line


def test_compiling_is_charged_to_no_stage(monkeypatch):
    now = [1e9]
    monkeypatch.setattr(compiling, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(compiling._pauses, "_seconds", 0.0)
    clock = Clock()
    with clock.charging(Stage.MODEL):
        now[0] += 2
    with clock.charging(Stage.SOLVER):
        now[0] += 1
        with global_compiler_lock:
            now[0] += 60
    assert clock.take_limit() == Stage.MODEL


def test_a_slow_corpus_is_named_too(tiny, monkeypatch):
    monkeypatch.setattr(ingest, "_WINDOW_RECORDS", 50)
    stream = (time.sleep(0.008) or text for text in sentences(300, longest=3))
    run = attnflow.run(stream, model=tiny, heads=0, name="slow")
    assert run.status().limited_by.stage == "reading"


def test_a_bad_number_of_processes_is_refused(tiny, monkeypatch):
    monkeypatch.setenv(solvers.VARIABLE, "many")
    with pytest.raises(attnflow.SettingsError, match="number of processes"):
        attnflow.run(sentences(1), model=tiny)
