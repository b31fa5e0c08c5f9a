"""Reading and writing a run's results while something else happens to the run or the output."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product
from pathlib import Path
from threading import Barrier

import pandas as pd
import pyarrow.parquet
import pytest

import attnflow
from attnflow.api import export
from attnflow.db.database import Database
from attnflow.db.read import extract, frames
from attnflow.helpers.atomic import replacing
from attnflow.workers.kinds import flows
from support.models import TEXTS

CORPUS = [{"text": text, "half": n % 2} for n, text in enumerate(TEXTS)]


@pytest.fixture
def out():
    Path("out").mkdir()
    return Path("out")


# One command for each way of reading the database.
READERS = [
    "export mine -o out/a.csv",
    "export mine -o out/a.parquet --view token_flows",
    "export mine -o out/a.db",
    "report mine -o out/a.html",
    "compare other mine --json",
    "compare mine --by half",
    "show --run mine --sentence 1 --head 0 --json",
]
# These read in the same ways, and write something else.
OTHER_FORMS = [
    "export mine -o out/a.jsonl --view token_flows",
    "export mine -o out/a.parquet",
    "export mine -o out/a --view token_flows",
    "compare mine other -o out/a.html",
    "to_pandas",
]


@pytest.mark.parametrize(
    ("db", "command"),
    [*product(["sqlite", "postgres"], READERS), *product(["sqlite"], OTHER_FORMS)],
    indirect=["db"],
)
@pytest.mark.slow
def test_a_run_that_is_deleted_at_any_moment_gives_an_error_and_no_result(
    cli, db, tiny, out, monkeypatch, command
):
    monkeypatch.setattr(frames, "_SENTENCES_AT_ONCE", 3)
    options = {"model": tiny, "store": "edges", "heads": "0"}
    if "other" in command:
        attnflow.run(CORPUS, db, name="other", **options)

    def attempt(moment):
        """Delete the run just before the reading with that number. Also counts the readings."""
        run, readings = attnflow.run(CORPUS, db, name="mine", **options), count()

        def deleting_before(read):
            def reading(*arguments, **keywords):
                if next(readings) == moment:
                    run.delete()
                return read(*arguments, **keywords)

            return reading

        with monkeypatch.context() as patch:
            for name in ("read", "query"):
                patch.setattr(Database, name, deleting_before(getattr(Database, name)))
            if command != "to_pandas":
                return cli(*command.split(), "--db", db), next(readings)
            try:
                return (0, run.to_pandas("token_flows").to_csv(), ""), next(readings)
            except attnflow.RunStoppedError as error:
                return (1, "", str(error)), next(readings)

    (status, _, _), n_readings = attempt(None)
    assert status == 0
    shutil.rmtree(out), out.mkdir()
    loading = 0 if command == "to_pandas" else 2 + 2 * ("other" in command)
    last = n_readings - 1 - command.startswith("compare other")  # That ends by checking `other`.
    for moment in [*range(loading, last, 1 + n_readings // 6), last]:
        (status, printed, err), _ = attempt(moment)
        assert (status, printed, [*out.iterdir()]) == (1, "", []), moment
        assert "The run mine was deleted" in err


def test_a_deleted_run_is_not_taken_for_a_new_one_of_its_name(db, tiny):
    old = attnflow.run(TEXTS, db, model=tiny, name="mine")
    old.delete()
    attnflow.run(TEXTS[:2], db, model=tiny, name="mine")
    for view in ("runs", "head_summary", "token_flows"):
        with pytest.raises(attnflow.RunStoppedError, match="mine was deleted"):
            old.to_pandas(view)


@pytest.mark.parametrize(
    ("name", "module", "writer"), [("a.db", extract, "_copy_run"), ("a", export, "write_folder")]
)
def test_of_two_exports_to_one_new_name_exactly_one_wins(
    tiny, out, monkeypatch, name, module, writer
):
    runs = [attnflow.run(TEXTS, model=tiny, name=each) for each in ("one", "two")]
    both_written, write = Barrier(2, timeout=60), getattr(module, writer)
    monkeypatch.setattr(module, writer, lambda *given: (write(*given), both_written.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        exports = {run.name: pool.submit(run.export, out / name) for run in runs}
    (winner,) = (run for run, each in exports.items() if not each.exception())
    (error,) = filter(None, (each.exception() for each in exports.values()))
    assert isinstance(error, attnflow.SettingsError) and "already exists" in str(error)
    assert [*out.iterdir()] == [out / name]
    if name == "a.db":
        assert [run.name for run in attnflow.list_runs(out / name)] == [winner]
    else:
        assert {*pd.read_parquet(out / name).run} == {winner}


# The command gets the signal when its draft is written, and not yet in its place.
SIGNALLED = """
import os, pathlib, signal
from attnflow.cli import main
signal.signal(signal.SIGHUP, signal.{})
replace = pathlib.Path.replace
def signalled(draft, target):
    if draft.parent.name.startswith(".attnflow-"):
        os.kill(os.getpid(), signal.{})
    return replace(draft, target)
pathlib.Path.replace = signalled
main()
"""


@pytest.mark.parametrize(
    ("command", "stop"),
    [
        ("export mine -o out/a.csv", signal.SIGTERM),
        ("export mine -o out/a.db", signal.SIGHUP),
        ("export mine -o out/a", signal.SIGTERM),
        ("report mine -o out/a.html", signal.SIGHUP),
        ("compare mine --by half -o out/a.html", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_command_that_is_terminated_leaves_nothing_behind(tiny, out, command, stop):
    attnflow.run(CORPUS, model=tiny, name="mine")
    program = [sys.executable, "-c", SIGNALLED.format("SIG_DFL", stop.name), *command.split()]
    ended = subprocess.run(program, capture_output=True, text=True)
    assert (ended.returncode, [*out.iterdir()], "Traceback" in ended.stderr) == (-stop, [], False)


def test_an_export_under_nohup_goes_on(tiny, out):
    attnflow.run(CORPUS, model=tiny, name="mine")
    program = [sys.executable, "-c", SIGNALLED.format("SIG_IGN", "SIGHUP")]
    subprocess.run([*program, "export", "mine", "-o", "out/a.csv"], check=True)
    assert len(pd.read_csv(out / "a.csv")) == 24


def test_a_python_caller_keeps_its_own_handling_of_signals():
    heard = []
    usual = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with replacing("a.txt") as draft:
            os.kill(os.getpid(), signal.SIGTERM)
            draft.write_text("whole")
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, usual), signal.signal(signal.SIGHUP, hangup)
    assert (heard, Path("a.txt").read_text()) == ([signal.SIGTERM], "whole")


def test_an_export_of_an_unfinished_run_says_so_and_records_it(cli, db, tiny, monkeypatch, caplog):
    options, solve = {"model": tiny, "name": "half", "batch_tokens": 1}, flows.attend

    def stop_at_the_longest(model, run, batch):
        if 2 in batch.sentences:
            raise KeyboardInterrupt
        return solve(model, run, batch)

    def recorded(path):
        return json.loads(pyarrow.parquet.read_schema(path).metadata[b"attnflow"])["status"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flows, "attend", stop_at_the_longest)
        attnflow.run([*TEXTS, ""], db, **options)
    run = attnflow.load("half", db)
    done = run.status().done
    counts = {"total": 7, "done": done, "failed": 1, "pending": 6 - done}
    said = f"half is not finished: of its 7 sentences, {done} done, 1 failed and {6 - done} pending"
    for name in ("a.parquet", "a", "a.csv", "a.jsonl", "a.db"):
        status, _, err = cli("export", "half", "-o", name, "--db", db)
        assert (status, said in err) == (0, True), err
    with caplog.at_level(logging.WARNING):
        assert run.to_pandas().attrs["attnflow"]["status"] == {"state": "running"} | counts
    assert said in caplog.text
    for path in ("a.parquet", next(Path("a").rglob("*.parquet"))):
        assert recorded(path) == {"state": "running"} | counts

    attnflow.run([*TEXTS, ""], db, **options)
    err = cli("export", "half", "-o", "a.parquet", "--db", db).err
    assert "not finished" not in err and "1 of the 7 sentences of half failed" in err
    assert recorded("a.parquet") == counts | {"state": "done", "done": 6, "pending": 0}
