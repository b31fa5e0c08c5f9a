import contextlib
import functools
import gc
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from support import programs
from support.models import TEMPLATE, save_model, unsettle
from support.programs import find_program
from support.servers import PostgresServer

# Tests run side by side; threads within each would only fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A solver process would not see what a test has patched.
os.environ["ATTNFLOW_SOLVER_PROCESSES"] = "0"
# A lost worker or message is noticed sooner. Much less, and a busy machine would lose live ones.
os.environ["ATTNFLOW_LEASE_SECONDS"] = "8"
# As in the command line: each full collection walks through all of torch and Numba.
gc.set_threshold(100_000)

# A file's tests share one process, so a long file that began late would end the run alone. The
# tests of workers often wait, and leave their core to those that compute.
FIRST = (
    "tests/db/files/",
    "tests/patching/",
    "tests/release/test_databases.py",
    "tests/spans/test_runs.py",
    "tests/stand_in/",
    "tests/test_combinations.py",
    "tests/workers/",
)
# What these tests patch plays no part in loading a model, and leaves no trace in a loaded one.
PATCH_NO_MODEL = (
    "tests/answers/test_runs.py",
    "tests/answers/test_sent_steps.py",
    "tests/api/",
    "tests/comparison/",
    "tests/db/",
    "tests/explorer/",
    "tests/figures/",
    "tests/producer/",
    "tests/spans/test_runs.py",
    "tests/workers/local/",
)


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip slow tests, servers, browsers and downloads"
    )


def _keep_files_in_memory(config):
    """The tests create and delete thousands of databases, and would wait for the disk each time."""
    memory = Path("/dev/shm")
    if "TMPDIR" in os.environ or not os.access(memory, os.W_OK):
        return
    has_room = shutil.disk_usage(memory).free > 8 << 30
    runs_programs = not os.statvfs(memory).f_flag & getattr(os, "ST_NOEXEC", 0)
    if has_room and runs_programs:
        folder = tempfile.mkdtemp(prefix="attnflow-tests-", dir=memory)
        Path(folder).chmod(0o711)  # PostgreSQL may run as another user.
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_configure(config):
    _keep_files_in_memory(config)
    if config.getoption("quick"):
        programs.before_use = lambda name: pytest.skip(f"needs {name}")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


def pytest_collection_finish():
    """Freeing a model's memory collects garbage, and need not walk through all that is imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.config.getoption("quick") and {"download", "slow"} & {*item.keywords}:
        pytest.skip("not quick")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def closed_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, tmp_path_factory, closed_port):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for name in [name for name in os.environ if name.startswith("ATTNFLOW_")]:
            if name == "ATTNFLOW_LEASE_SECONDS":
                continue
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
        # No test may reach a Redis on the default port, which could be the developer's own.
        patch.setenv("ATTNFLOW_BROKER", f"redis://127.0.0.1:{closed_port}")
        yield


@pytest.fixture(scope="session")
def _shared_models():
    # Not at the top: NumPy and attnflow read the variables above when they are imported.
    from support.shared_models import SharedModels

    return SharedModels()


@pytest.fixture(autouse=True)
def _models_stay_loaded(request, _shared_models):
    """Loading a tiny model takes longer than running it, so tests share the loaded ones.

    Some load their own: those in `tests/attention`, which test the loading, and those whose
    `monkeypatch` could change a model for good.
    """
    test = request.node.nodeid
    patches = "monkeypatch" in request.fixturenames and not test.startswith(PATCH_NO_MODEL)
    loads_its_own = patches or test.startswith("tests/attention/")
    with contextlib.nullcontext() if loads_its_own else _shared_models.in_use():
        yield


@pytest.fixture(scope="session")
def _database_template(tmp_path_factory):
    from support.database_template import DatabaseTemplate

    return DatabaseTemplate(tmp_path_factory.mktemp("template"))


@pytest.fixture(autouse=True)
def _new_databases_are_copies(request, _database_template):
    """Except in the tests of databases and of releases, which migrate each of theirs."""
    migrates = request.node.nodeid.startswith(("tests/db/", "tests/release/"))
    with contextlib.nullcontext() if migrates else _database_template.in_use():
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def folder(family, task="AutoModel"):
        return save_model(tmp_path_factory.mktemp(family), family, task=task)

    return folder


@pytest.fixture(scope="session")
def tiny(model_of):
    """A BERT of 3 layers and 4 heads."""
    return model_of("bert")


@pytest.fixture(scope="session")
def reviewer(tmp_path_factory):
    """A BERT classifier with biases."""
    labels, task = {0: "bad", 1: "so-so", 2: "good"}, "AutoModelForSequenceClassification"
    return save_model(tmp_path_factory.mktemp("bert"), task=task, id2label=labels, edit=unsettle)


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """A Llama with its head. It has no biases."""
    folder = tmp_path_factory.mktemp("llama")
    return save_model(folder, "llama", task="AutoModelForCausalLM", edit=unsettle)


@pytest.fixture(scope="session")
def chatter(writer, tmp_path_factory):
    """That Llama, with a chat template."""
    folder = shutil.copytree(writer, tmp_path_factory.mktemp("chat") / "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    """A T5 of 3 layers and 2 blocks."""
    folder, task = tmp_path_factory.mktemp("t5"), "AutoModelForSeq2SeqLM"
    sizes = {"num_decoder_layers": 2, "decoder_start_token_id": 1}
    return save_model(folder, "t5", task=task, edit=unsettle, **sizes)


@pytest.fixture(scope="session")
def postgres():
    # Autovacuum would visit each of hundreds of finished tests' databases once a minute.
    server = PostgresServer(autovacuum=False)
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """The address of an empty database of each kind."""
    if request.param == "sqlite":
        yield str(tmp_path / "flows.db")
    else:
        server = request.getfixturevalue("postgres")
        address = server.new_database()
        yield address
        server.drop_database(address)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""
    import logging

    from attnflow.cli import main

    def run(*arguments):
        capsys.readouterr()
        logger = logging.getLogger("attnflow")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["attnflow", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a model that reads images, by its name."""
    from support.images import IMAGE_MODELS, save_image_model, save_vision_language

    @functools.cache
    def folder(name):
        save = save_image_model if name in IMAGE_MODELS else save_vision_language
        return save(tmp_path_factory.mktemp(name), name)

    return folder
